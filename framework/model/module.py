"""The chain of any module with a list of blocks, under the user's own loss."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from framework.errors import HeadraceError, require
from framework.model.batch import Feed, Limits
from framework.model.chain import Chain
from framework.model.tensors import Substitution, substituted
from framework.model.tracing.graph import leaves_and_summary
from framework.model.tracing.masks import attends_outside, without_masks
from framework.model.tracing.probe import Trial
from framework.model.tracing.standins import Absent, Side, call_real_block, hidden_state
from framework.model.tracing.terms import CrossEntropies
from framework.ops.device import generator, own_random_state, seed_all
from framework.ops.torch_private import gradient_hooks, tree_leaves, tree_map_only

LossFunction = Callable[[Any, Any], Tensor]  # of the model's output and the labels; a mean over the targets

_ONLY_THE_LAST = (
    "A loss can use only the last block's output and the weights of the head. Pass an auxiliary term on within the "
    "hidden state, and give a penalty on weights to the optimizer as weight_decay."
)


@dataclass(frozen=True)
class ModuleBatch:
    """A batch for any module, or a part of one."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Any
    targets: float = 0  # how many terms its loss is the mean of
    by_rows: bool = True  # whether every tensor's first dimension counts rows. If not, it cannot be cut

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs, self.labels)) if isinstance(leaf, Tensor)]

    @property
    def size(self) -> int:
        """The number of rows. If the tensors disagree, it is that of the tokens, or else of the labels."""
        leaves = tree_leaves((self.kwargs.get("input_ids"), self.labels, self.args, self.kwargs))
        return next(len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim)

    def checked(self) -> "ModuleBatch":
        """Returns the batch with `by_rows` as its tensors show it."""
        return replace(self, by_rows=len({len(tensor) for tensor in self.tensors if tensor.ndim}) == 1)

    def taken(self, which: slice | list[int]) -> "ModuleBatch":
        """Selects some of the rows. A batch that cannot be cut stays whole."""
        return self.mapped(lambda tensor: tensor[which] if tensor.ndim else tensor) if self.by_rows else self

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "ModuleBatch":
        """Returns a batch with `change` applied to every tensor."""
        args, kwargs, labels = tree_map_only(Tensor, change, (self.args, self.kwargs, self.labels))
        return replace(self, args=args, kwargs=kwargs, labels=labels)


@dataclass
class ModuleFeed(Feed):
    """The feed of any module: its rows on the device, and the seed and shapes that its calls share."""

    rows: ModuleBatch
    seed: int | None = None
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # of each layer's input


@dataclass(frozen=True)
class Task:
    """How a module is called and scored."""

    model: nn.Module
    loss: LossFunction
    dtype: torch.dtype | None = None  # of floating inputs, if they are to be converted
    counts: bool = False  # whether the loss's own cross-entropy overrules a micro-batch's `targets`
    observer: Callable[[Any, ModuleBatch], None] | None = None  # is shown the output, and then there is no loss
    configs: Sequence[PreTrainedConfig] = ()  # within the model, from `configs_in`

    def output(self, rows: ModuleBatch) -> Any:
        """Calls the model on copies of the inputs, since the stem runs several times and may write to them."""

        def copy(tensor: Tensor) -> Tensor:
            dtype = self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype
            return tensor.to(dtype, copy=True)

        args, kwargs = tree_map_only(Tensor, copy, (rows.args, rows.kwargs))
        with _without_caches(self.configs):
            return self.model(*args, **kwargs)

    def mean(self, rows: ModuleBatch) -> Tensor:
        """Calls the model and returns its loss. With an observer, it shows that the output and returns zero."""
        output = self.output(rows)
        if self.dtype in (torch.bfloat16, torch.float16):
            output = tree_map_only(Tensor, lambda t: t.float() if t.dtype == self.dtype else t, output)
        if self.observer:
            self.observer(output, rows)
            return torch.zeros(())
        loss = self.loss(output, rows.labels)
        require(isinstance(loss, Tensor) and loss.numel() == 1, "the loss must be a tensor of one number")
        return loss.reshape(())

    def counted(self, rows: ModuleBatch) -> tuple[Tensor, Tensor | float]:
        """Returns the loss, and how many terms it is the mean of. A loss may leave out more than the labels show."""
        if not self.counts or self.observer:
            return self.mean(rows), rows.targets
        with CrossEntropies() as calls:
            mean = self.mean(rows)
        if calls.only and calls.only.is_mean:
            return mean, calls.only.terms()
        return mean, rows.targets

    def trial(self, rows: ModuleBatch, device: torch.device) -> Trial:
        """Returns a call of the model and its loss on these rows, for the probe."""
        on_device = rows.mapped(lambda tensor: tensor.to(device))
        return Trial(lambda: self.mean(on_device), device)


class ModuleChain(Chain[ModuleBatch, ModuleFeed]):
    """The chain that the `Trainer` runs. Its head is the module's whole `forward` and the loss, past stand-ins."""

    def __init__(self, task: Task, trial: Trial, blocks: Sequence[str], largest: ModuleBatch, compiled: bool) -> None:
        super().__init__(task.model, trial.device, compiled, trial, blocks)
        self.move_buffers([0])  # shapes come from running the stem
        self.task = task
        if attends_outside(self.model, self.blocks):
            self._masking_configs = []
        self._largest = largest
        self._keeps_shape = len({boundary.features for boundary in self.structure.inputs.values()}) == 1
        self._shapes: dict[tuple[int, torch.Size], torch.Size] = {}
        # The probe saw one call. These stand-ins show a later call that uses what the probe did not see it use.
        weights = dict(self.model.named_parameters(remove_duplicate=False))
        self._elsewhere = {
            name: Absent.like(weight, self.device) for name, weight in weights.items() if name not in self._absent
        }
        self._without_blocks = Substitution(self.model, self._elsewhere)
        self._head_only = {
            name: zeros for name, zeros in self._absent.items() if 0 not in self.structure.users[self._first_name[name]]
        }
        self._stem_in_head = {
            name: Absent.like(zeros, self.device, requires_grad=True) for name, zeros in self._absent_in_head.items()
        }

    @property
    def facts(self) -> object:
        return repr(self.model), [tensor.shape for tensor in self._largest.tensors]

    @contextlib.contextmanager
    def observed_by(self, observer: Callable[[Any, ModuleBatch], None]) -> Iterator[None]:
        """Shows `observer` the model's output and the micro-batch for a while, in place of taking the loss."""
        original = self.task
        self.task = replace(original, observer=observer)
        try:
            yield
        finally:
            self.task = original

    @property
    def planned_for(self) -> ModuleBatch:
        return self._largest

    def plan_for(self, largest: ModuleBatch) -> None:
        """Sets the largest micro-batch, which memory is planned for."""
        self._largest = largest

    def graphs_of(self, rows: ModuleBatch) -> set[str]:
        """Returns a summary of the loss's autograd graph, from a call with zeros for the head's weights and input."""
        feed = self.feed(replace(rows, targets=1))
        weights: dict[str, Tensor] = {}
        for name, first in self._first_name.items():
            if self.head in self.structure.users.get(first, ()):
                weight = self.parameters[first]
                zeros = torch.zeros((), dtype=weight.dtype, device=self.device).expand(weight.shape)
                weights[name] = weights.setdefault(first, zeros.requires_grad_(weight.requires_grad))
        self.sides(feed)
        with (
            torch.enable_grad(),
            substituted(self.model, weights | self._buffer_copies(self.head)),
            contextlib.suppress(HeadraceError),  # the first step refuses it
        ):
            shape, dtype = self.input_spec(feed, self.head)
            self.mean_loss(feed, torch.zeros(shape, dtype=dtype, device=self.device, requires_grad=True))
        return self.replay.take_effects().graphs

    def sides(self, feed: ModuleFeed) -> list[Side]:
        """Returns each block's side arguments, and has the step refused if they use a block's or the head's weights."""
        if feed.sides is not None:
            return feed.sides
        with self._without_blocks.applied(), self._unused(self._elsewhere | self._head_only):
            return super().sides(feed)

    def feed(self, batch: ModuleBatch) -> ModuleFeed:
        return ModuleFeed(batch.mapped(lambda tensor: tensor.to(self.device)))

    def largest(self, limits: Limits) -> ModuleFeed:
        return self.feed(replace(self._largest, targets=1))

    def require_within(self, batches: Sequence[ModuleBatch], limits: Limits) -> None:
        most = [list(tensor.shape) for tensor in self._largest.tensors]
        for batch in batches:
            shapes = [list(tensor.shape) for tensor in batch.tensors]
            require(
                _fit_within(shapes, most),
                f"A micro-batch has tensors of shapes {shapes}, but memory is planned for {most}",
            )

    def shape(self, feed: ModuleFeed, layer: int) -> tuple[int, ...]:
        self.sides(feed)
        return feed.shapes[layer]

    def mean_loss(self, feed: ModuleFeed, hidden: Tensor) -> tuple[Tensor, Tensor | float]:
        """Runs the head and the task's loss on the last block's output. Returns the mean, and its number of terms."""
        with self._unchanged(self.head):
            mean, terms = self._mean_loss(feed, hidden)
        if torch.is_grad_enabled():
            self._require_own_graph(mean, hidden)
        return mean, terms

    def _mean_loss(self, feed: ModuleFeed, hidden: Tensor) -> tuple[Tensor, Tensor | float]:
        """Runs the whole `forward`, with `hidden` as the last block's output."""
        with_grad = torch.is_grad_enabled()
        with_autocast = torch.is_autocast_enabled(self.device.type)
        passed_on: list[Tensor] = []

        def skip(index: int, given: Tensor, side: Side) -> Any:
            before_blocks.close()  # the loss may call another model that shares the config
            if passed_on and (given is not passed_on[-1] or gradient_hooks(given)):
                raise HeadraceError(f"The model has begun to compute between blocks {index - 1} and {index}.")
            same_modes = torch.is_grad_enabled() and torch.is_autocast_enabled(self.device.type) == with_autocast
            if with_grad and not same_modes:
                raise HeadraceError(f"The model has begun to call block {index} under no_grad or autocast.")
            if self.traced:
                result = self.traced.passing(self.wiring(feed), index, given, side)
                if index < self.wiring(feed).last:
                    return result
            elif _needs_gradient(side.args) or _needs_gradient(side.kwargs.values()):
                raise HeadraceError(f"An argument of block {index} has begun to come from weights or another block.")
            elif index < len(self.blocks) - 1:
                passed_on.append(self._zeros(feed, index + 2).requires_grad_(with_grad))
                return self.as_result(index, passed_on[-1])
            catch_up()
            checks.enter_context(self._unused(self._stem_in_head))
            return self.as_result(index, hidden.clone())

        with (
            substituted(self.model, self._stem_in_head | self._buffer_copies(0)),
            self._without_blocks.applied(),
            self.replay.resuming(feed.recordings.get(0)) as catch_up,
            contextlib.ExitStack() as checks,
            contextlib.ExitStack() as before_blocks,
            self._standing_in(skip),
        ):
            before_blocks.enter_context(without_masks(self._masking_configs))
            checks.enter_context(self._unused(self._elsewhere))
            self._seed(feed)
            return self.task.counted(feed.rows)

    @contextlib.contextmanager
    def _unused(self, weights: Mapping[str, Absent]) -> Iterator[None]:
        """Has the step refused if the code inside the `with` uses any of these weights."""
        for zeros in weights.values():
            zeros.used = False
        yield
        used = [name for name, zeros in weights.items() if zeros.used]
        for name in used:
            if self._first_name[name] in self.parameters:
                self.refuse(f"{name} is used outside the layer that holds it. {_ONLY_THE_LAST}")
            else:
                self.refuse(f"The model uses {name}, which the example did not reach. Give an example that does.")

    def _require_own_graph(self, loss: Tensor, hidden: Tensor) -> None:
        """Refuses a loss that depends on more than `hidden` and the head's weights, since other gradients are lost."""
        leaves, summary = leaves_and_summary(loss)
        self.replay.effects.graphs.add(summary)
        names = [name for bundle in self.bundles if self.head in bundle.layers for name in bundle.layout.names]
        allowed = {id(hidden), *(id(operator.attrgetter(name)(self.model)) for name in names)}
        require(leaves <= allowed, f"The loss has a term from inside a block or from the stem. {_ONLY_THE_LAST}")
        require(
            id(hidden) in leaves or not leaves,
            "The loss has stopped depending on the blocks. To freeze them, call requires_grad_(False) on them.",
        )

    def _call(self, feed: ModuleFeed) -> Tensor:
        self._seed(feed)
        return self.task.mean(feed.rows)

    def _seed(self, feed: ModuleFeed) -> None:
        """Seeds every call on a micro-batch alike, since the stem's noise may reach side arguments or the loss."""
        if feed.seed is None:
            feed.seed = generator(self.device).initial_seed()
        seed_all(self.device, feed.seed)

    def _in_place_of(self, feed: ModuleFeed, index: int, hidden: Tensor, side: Side) -> Tensor:
        if not self._keeps_shape and (index, hidden.shape) not in self._shapes:
            self._shapes[index, hidden.shape] = self._run_on_zeros(index, hidden, side).shape
        feed.shapes[index + 1] = hidden.shape
        feed.shapes[index + 2] = self._shapes.get((index, hidden.shape), hidden.shape)
        return self._zeros(feed, index + 2)

    def _run_on_zeros(self, index: int, hidden: Tensor, side: Side) -> Tensor:
        """Runs a block with zeros for weights, so that every rank can find the shape of its output."""
        block = self.blocks[index]
        weights = block.named_parameters(remove_duplicate=False)
        tensors: dict[str, Tensor] = {name: Absent.like(weight, self.device) for name, weight in weights}
        buffers = block.named_buffers(remove_duplicate=False)
        tensors |= {name: buffer.to(self.device, copy=True) for name, buffer in buffers}
        with substituted(block, tensors), own_random_state(self.device), self.replay.undoing(index + 1):
            return hidden_state(call_real_block(block, hidden.contiguous().clone(), side))

    def _zeros(self, feed: ModuleFeed, layer: int) -> Tensor:
        zero = torch.zeros((), dtype=self.structure.inputs[layer].dtype, device=self.device)
        return zero.expand(feed.shapes[layer])


def configs_in(model: nn.Module) -> list[PreTrainedConfig]:
    """Returns the configs of the transformers models within a module."""
    found = (vars(module).get("config") for module in model.modules())
    return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())


@contextlib.contextmanager
def _without_caches(configs: Sequence[PreTrainedConfig]) -> Iterator[None]:
    """Turns `use_cache` off for one call, also where the user's own `forward` calls the model.

    A cache of keys and values passes from block to block, and training never reads it.
    """
    caching = [config for config in configs if getattr(config, "use_cache", None) is True]
    for config in caching:
        config.use_cache = False
    try:
        yield
    finally:
        for config in caching:
            config.use_cache = True


def _fit_within(shapes: list[list[int]], limits: list[list[int]]) -> bool:
    """Whether each shape has as many dimensions as its limit, and none of them larger."""
    if list(map(len, shapes)) != list(map(len, limits)):
        return False
    return all(all(map(operator.le, shape, limit)) for shape, limit in zip(shapes, limits, strict=True))


def _needs_gradient(values: Iterable[Any]) -> bool:
    return any(
        _needs_gradient(value) if isinstance(value, tuple | list) else getattr(value, "requires_grad", False)
        for value in values
    )
