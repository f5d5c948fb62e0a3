"""The chain of any module with a list of blocks, under the user's own loss."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from framework.errors import require
from framework.model.batch import Feed, Limits
from framework.model.blocks import differentiate
from framework.model.chain import Accumulate, Chain
from framework.model.probe import Trial
from framework.model.standins import Absent, Side, hidden_state, in_person, masks_unread
from framework.model.tensors import substituted
from framework.ops.device import generator, own_random_state, seed_all

LossFunction = Callable[[Any, Any], Tensor]  # of the model's output and the labels; a mean over the targets


@dataclass(frozen=True)
class Rows:
    """A batch or a part of one. Every tensor's first dimension counts its rows."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Any
    targets: float = 0  # how many terms its loss is the mean of

    @property
    def tensors(self) -> list[Tensor]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs, self.labels)) if isinstance(leaf, Tensor)]

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        args, kwargs, labels = tree_map_only(Tensor, change, (self.args, self.kwargs, self.labels))
        return Rows(args, kwargs, labels, self.targets)


@dataclass
class ModuleFeed(Feed):
    rows: Rows
    seed: int | None = None
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # of each layer's input


@dataclass(frozen=True)
class Task:
    """How a module is called and scored."""

    model: nn.Module
    loss: LossFunction
    dtype: torch.dtype | None = None  # of floating inputs, if they are to be converted

    def output(self, rows: Rows) -> Any:
        """On copies, since the stem runs several times, and may write to its inputs."""

        def copy(tensor: Tensor) -> Tensor:
            return tensor.to(self.dtype if self.dtype and tensor.is_floating_point() else tensor.dtype, copy=True)

        args, kwargs = tree_map_only(Tensor, copy, (rows.args, rows.kwargs))
        return self.model(*args, **kwargs)

    def mean(self, rows: Rows) -> Tensor:
        output = self.output(rows)
        if self.dtype == torch.bfloat16:
            output = tree_map_only(Tensor, lambda t: t.float() if t.dtype == self.dtype else t, output)
        loss = self.loss(output, rows.labels)
        require(isinstance(loss, Tensor) and loss.numel() == 1, "the loss must be a tensor of one number")
        return loss.reshape(())

    def trial(self, rows: Rows, device: torch.device) -> Trial:
        there = rows.mapped(lambda tensor: tensor.to(device))
        return Trial(lambda: self.mean(there), device)


class ModuleChain(Chain[Rows, ModuleFeed]):
    def __init__(self, task: Task, trial: Trial, blocks: Sequence[str], largest: Rows, compiled: bool) -> None:
        super().__init__(task.model, trial.device, compiled, trial, blocks)
        self.move_buffers([0])  # shapes come from running the stem
        self.task = task
        self._largest = largest
        self._keeps_shape = len({boundary.features for boundary in self.structure.inputs.values()}) == 1
        self._shapes: dict[tuple[int, torch.Size], torch.Size] = {}

    @property
    def facts(self) -> object:
        return repr(self.model), [tensor.shape for tensor in self._largest.tensors]

    @contextlib.contextmanager
    def scored_by(self, loss: LossFunction) -> Iterator[None]:
        own, self.task = self.task, replace(self.task, loss=loss)
        try:
            yield
        finally:
            self.task = own

    def feed(self, batch: Rows) -> ModuleFeed:
        return ModuleFeed(batch.mapped(lambda tensor: tensor.to(self.device)))

    def largest(self, limits: Limits) -> ModuleFeed:
        return self.feed(replace(self._largest, targets=1))

    def require_within(self, batches: Sequence[Rows], limits: Limits) -> None:
        most = [list(tensor.shape) for tensor in self._largest.tensors]
        for shapes in ([list(tensor.shape) for tensor in batch.tensors] for batch in batches):
            alike = list(map(len, shapes)) == list(map(len, most))
            require(
                alike and all(a <= b for pair in zip(shapes, most, strict=True) for a, b in zip(*pair, strict=True)),
                f"A micro-batch has tensors of shapes {shapes}, but memory is planned for the example's {most}. "
                "Give the largest batch as the example.",
            )

    def shape(self, feed: ModuleFeed, layer: int) -> tuple[int, ...]:
        self.sides(feed)
        return feed.shapes[layer]

    def loss(self, feed: ModuleFeed, hidden: Tensor) -> Tensor:
        if not feed.rows.targets:  # and so no mean
            return hidden.new_zeros((), dtype=torch.float64)
        absent = self._absent_in_head | self._buffer_copies(0)

        def skip(index: int, given: Tensor, side: Side) -> Any:
            last = index == len(self.blocks) - 1
            return self.as_result(index, hidden.clone() if last else self._zeros(feed, index + 2))

        with substituted(self.model, absent), masks_unread(), self._standing_in(skip):
            return self._call(feed).to(self.device, torch.float64) * feed.rows.targets

    @torch.enable_grad()
    def loss_and_gradient(
        self, feed: ModuleFeed, hidden: Tensor, scale: Tensor, gradient: Tensor, accumulate: Accumulate
    ) -> Tensor:
        loss = self.loss(feed, leaf := hidden.detach().requires_grad_())
        if loss.requires_grad:
            result, gradients = differentiate([loss], [scale.double()], leaf, self.trained_by(self.head))
            gradient.copy_(result)
            accumulate(gradients)
        else:
            gradient.zero_()
        return loss.detach()

    def _call(self, feed: ModuleFeed) -> Tensor:
        """Every call draws alike, since noise from before the blocks may reach their side arguments or the loss."""
        if feed.seed is None:
            feed.seed = generator(self.device).initial_seed()
        seed_all(self.device, feed.seed)
        return self.task.mean(feed.rows)

    def _in_place_of(self, feed: ModuleFeed, index: int, hidden: Tensor, side: Side) -> Tensor:
        if not self._keeps_shape and (index, hidden.shape) not in self._shapes:
            self._shapes[index, hidden.shape] = self._tried(self.blocks[index], hidden, side).shape
        feed.shapes[index + 1] = hidden.shape
        feed.shapes[index + 2] = self._shapes.get((index, hidden.shape), hidden.shape)
        return self._zeros(feed, index + 2)

    def _tried(self, block: nn.Module, hidden: Tensor, side: Side) -> Tensor:
        """A block's output with zeros for weights, which every rank can find."""
        weights = block.named_parameters(remove_duplicate=False)
        tensors: dict[str, Tensor] = {name: Absent.like(weight, self.device) for name, weight in weights}
        tensors |= {name: kept.to(self.device, copy=True) for name, kept in block.named_buffers(remove_duplicate=False)}
        with substituted(block, tensors), own_random_state(self.device):
            return hidden_state(in_person(block, hidden.contiguous().clone(), side))

    def _zeros(self, feed: ModuleFeed, layer: int) -> Tensor:
        zero = torch.zeros((), dtype=self.structure.inputs[layer].dtype, device=self.device)
        return zero.expand(feed.shapes[layer])
