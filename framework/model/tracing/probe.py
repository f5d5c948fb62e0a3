"""Finds how a model divides into a stem, blocks and a head, by running it once on absent weights."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from framework.errors import HeadraceError, first_line
from framework.model.tensors import aliases, substituted
from framework.model.tracing.standins import Absent, Reached, Side, Unread, call_model, call_real_block, standing_in
from framework.ops.device import generator, own_random_state, seed_all
from framework.ops.torch_private import VERSION, own_buffers, own_children, tree_leaves, version_of

_ROWS, _LENGTH = 2, 5
_PLAIN = (Tensor, bool, int, float, str, torch.dtype, torch.device, type(None), Unread)
_NO_CACHE = (
    "Training needs no cache of keys and values, so call the model with use_cache=False, and pass it no cache. "
    "Prefix tuning works through one, so use LoRA in its place"
)


@dataclass(frozen=True)
class Trial:
    """One small call of a model."""

    run: Callable[[], Tensor]
    device: torch.device
    tokens: tuple[int, ...] = ()  # what the shape of every hidden state must begin with

    @staticmethod
    def on_tokens(model: Any) -> "Trial":
        """Returns a call of a language model on a few tokens, on the CPU."""
        tokens = torch.ones(_ROWS, _LENGTH, dtype=torch.int64)
        return Trial(lambda: call_model(model, tokens).logits, tokens.device, (_ROWS, _LENGTH))


@dataclass(frozen=True)
class Boundary:
    """The hidden state between two layers."""

    features: tuple[int, ...]  # the trial's shape, without its tokens
    dtype: torch.dtype


@dataclass(frozen=True)
class Traits:
    """How a block behaves."""

    extras: int | None  # how many values it returns after the hidden state; None if it returns that bare
    random: bool
    overwrites_input: bool
    uses_all_parameters: bool


@dataclass(frozen=True)
class Structure:
    """What the probe found out about a model."""

    blocks: tuple[str, ...]  # their names
    # The layers that use each parameter. One outside the blocks that the trial never reaches is left out.
    users: dict[str, tuple[int, ...]]
    inputs: dict[int, Boundary]  # of every layer but the stem
    traits: tuple[Traits, ...]
    result: tuple[int, ...]  # the shape of the trial's result
    gathered: frozenset[str]  # tables of the stem that are only looked up
    in_head: frozenset[str]  # modules with buffers that only the head calls


class NotAChain(Exception):
    """The model cannot be run one layer at a time. The message says why."""


def probe(model: Any, trial: Trial, blocks: Sequence[str]) -> Structure:
    """Runs the trial with the named blocks as the chain's, and returns its structure or refuses the model."""
    with _refusing(model, trial):
        return _Probe(model, trial, tuple(blocks)).run()


class _Probe:
    """One run of a trial, with `block` standing in for each block to observe it."""

    def __init__(self, model: Any, trial: Trial, names: tuple[str, ...]) -> None:
        self.model = model
        self.trial = trial
        self.names = names
        self.autocast = torch.is_autocast_enabled(trial.device.type)
        self.blocks = [model.get_submodule(name) for name in names]
        self.home = functools.partial(layer_holding, names)
        self.aliases = aliases(model)
        self.absent = _absent(model, trial)
        self.users: dict[str, list[int]] = {name: [] for name in self.absent}
        self.inputs: dict[int, Boundary] = {}
        self.traits: list[Traits] = []
        self.cuts: list[Tensor] = []  # each block's output, as a leaf, which shows who depends on it
        self.passed_on: Tensor | None = None
        self.extras: list[Tensor] = []

    def run(self) -> Structure:
        with self.noting_calls() as calls:
            result = _trial_run(self.model, self.trial, self.absent, self.blocks, self.block)
        if len(self.traits) != len(self.blocks):
            raise NotAChain(f"it calls {len(self.traits)} of its {len(self.blocks)} blocks")
        head = len(self.blocks) + 1
        self.note_users(head)
        head_weights = {id(weight) for name, weight in self.absent.items() if head in self.users[name]}
        if _sources(result) - head_weights != {id(self.cuts[-1])}:
            raise NotAChain("its result depends on more than the last block's output")
        users = {}
        for name, layers in self.users.items():
            if layers:
                users[name] = tuple(layers)
            elif home := self.home(name):  # other tokens may use the rest of a block, such as its other experts
                users[name] = (home,)
        gathered = frozenset(
            name for name, zeros in self.absent.items() if zeros.only_gathered and self.users[name] == [0]
        )
        in_head = frozenset(name for name, stages in calls.items() if stages == {len(self.blocks)})
        return Structure(self.names, users, self.inputs, tuple(self.traits), tuple(result.shape), gathered, in_head)

    @contextlib.contextmanager
    def noting_calls(self) -> Iterator[dict[str, set[int]]]:
        """Notes, for each module outside the blocks that has buffers, how many blocks had run at each of its calls."""
        calls: dict[str, set[int]] = {}
        with contextlib.ExitStack() as hooks:
            for name, module in self.model.named_modules():
                if own_buffers(module) and not self.home(name):
                    stages = calls[name] = set()
                    hook = module.register_forward_pre_hook(lambda *_, stages=stages: stages.add(len(self.traits)))
                    hooks.enter_context(hook)
            yield calls

    def block(self, index: int, hidden: Tensor, side: Side) -> Any:
        """Runs a block, checks that it is called as a link of a chain, and notes its traits."""
        if index != len(self.traits):
            raise NotAChain(f"it calls block {index} out of turn")
        if index == 0:
            self.note_users(0)
            self.inputs[1] = self.boundary(hidden)
        elif hidden is not self.passed_on or version_of(hidden) or any(weight.used for weight in self.absent.values()):
            raise NotAChain(f"it computes between blocks {index - 1} and {index}")
        if not torch.is_grad_enabled() or torch.is_autocast_enabled(self.trial.device.type) != self.autocast:
            raise NotAChain(f"it calls block {index} under no_grad or autocast. Freeze it, or choose a precision")
        self.check_side(index, side)

        block = self.blocks[index]
        block_input = hidden.detach().requires_grad_().clone()
        side_before = _snapshot(side)
        random_state = generator(self.trial.device).get_state()
        result = call_real_block(block, block_input, side)
        if _snapshot(side) != side_before:
            raise NotAChain(f"block {index} changes its side arguments")
        output, extras = (result, None) if isinstance(result, Tensor) else (result[0], list(result[1:]))
        self.extras += [leaf for leaf in tree_leaves(extras) if isinstance(leaf, Tensor)]
        self.note_users(index + 1)
        self.inputs[index + 2] = self.boundary(output)
        random = not torch.equal(random_state, generator(self.trial.device).get_state())
        uses_all = {id(weight) for weight in block.parameters()} <= _sources(output)
        traits = Traits(
            extras=None if extras is None else len(extras),
            random=random,
            overwrites_input=version_of(block_input) > 0,
            uses_all_parameters=uses_all,
        )
        self.traits.append(traits)

        self.cuts.append(output.detach().requires_grad_())
        self.passed_on = self.cuts[-1].clone()
        return self.passed_on if extras is None else (self.passed_on, *extras)

    def check_side(self, index: int, side: Side) -> None:
        """Refuses side arguments that a rank could not make from the inputs alone."""
        for name, value in [*enumerate(side.args, start=1), *side.kwargs.items()]:
            for leaf in tree_leaves(value):
                if isinstance(leaf, Cache):
                    raise NotAChain(f"block {index} takes a {type(leaf).__name__}, which carries state. {_NO_CACHE}")
                if not isinstance(leaf, _PLAIN):
                    raise NotAChain(f"block {index} takes a {type(leaf).__name__} ({name}), which may carry state")
                if isinstance(leaf, Tensor) and (leaf.requires_grad or any(leaf is extra for extra in self.extras)):
                    raise NotAChain(f"argument {name} of block {index} comes from weights or from another block")

    def note_users(self, layer: int) -> None:
        """Notes this layer as a user of each weight that was used since the last call."""
        for name, weight in self.absent.items():
            if weight.used:
                weight.used = False
                self.users[name].append(layer)
                homes = {self.home(alias) for alias in self.aliases[name]}
                home = layer if 0 < layer <= len(self.blocks) else 0  # the stem and the head share theirs
                if home not in homes:
                    raise NotAChain(f"{name} is used outside the layer that holds it")

    def boundary(self, hidden: Any) -> Boundary:
        tokens = self.trial.tokens
        if not isinstance(hidden, Tensor) or not hidden.is_floating_point():
            raise NotAChain(f"a block takes or gives {getattr(hidden, 'dtype', type(hidden).__name__)}, and not floats")
        if hidden.shape[: len(tokens)] != tokens:
            raise NotAChain(
                f"for {tokens[0]} rows of {tokens[1]} tokens its hidden state has shape {list(hidden.shape)}"
            )
        return Boundary(tuple(hidden.shape[len(tokens) :]), hidden.dtype)


def device_markers(model: nn.Module, structure: Structure, device: torch.device) -> dict[str, Tensor]:
    """Returns stand-ins for the parameters outside the chain by which a model tells which device it is on.

    transformers' `model.device` is that of the first parameter. That may be a vision tower's, which is never loaded.
    """
    markers: dict[str, Tensor] = {}
    in_chain = {id(model.get_parameter(name)) for name in structure.users}
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            name, first = next(module.named_parameters(prefix=path), ("", None))
            if first is not None and id(first) not in in_chain:
                markers[name] = Absent.like(first, device)
    return markers


def blocks_in(model: nn.Module, path: str) -> list[str]:
    """Returns the full names of the blocks in the container at `path`."""
    return [f"{path}.{key}".removeprefix(".") for key in own_children(model.get_submodule(path))]


def blocks_path(model: Any, trial: Trial | None = None) -> str:
    """Finds the model's blocks, and returns the name of their list.

    That is the largest `ModuleList` that the trial passes through. Another tower may have a larger one.
    """
    trial = trial or Trial.on_tokens(model)
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    outermost = [name for name in lists if not any(name.startswith(f"{other}.") for other in lists)]
    outermost.sort(key=lambda name: -sum(weight.numel() for weight in lists[name].parameters()))

    def stop(index: int, hidden: Tensor, side: Side) -> None:
        raise Reached

    with _refusing(model, trial):
        for name in outermost:
            try:
                _trial_run(model, trial, _absent(model, trial), list(lists[name]), stop)
            except Reached:
                return name
        raise NotAChain("it has no list of blocks")


@contextlib.contextmanager
def _refusing(model: Any, trial: Trial) -> Iterator[None]:
    """Runs a trial with gradients and a random state of its own, and turns any error into a refusal of the model."""
    try:
        with torch.enable_grad(), own_random_state(trial.device):
            yield
    except Exception as error:
        cause = error if isinstance(error, NotAChain) else f"a trial run failed: {first_line(error)}"
        raise HeadraceError(f"{type(model).__name__} cannot be trained as a chain of layers: {cause}") from error


def dry_run(
    model: Any,
    trial: Trial,
    blocks: Sequence[nn.Module] = (),
    stand_in: Any = None,
    values: Mapping[str, float] | None = None,
    seed: int = 0,
) -> Tensor:
    """Returns the trial's result with zeros for weights, or with the `values` given for them. It changes nothing."""
    filled = values or {}
    weights = {
        name: Absent.like(weight, trial.device, value=filled.get(name, 0)) for name, weight in model.named_parameters()
    }
    with _refusing(model, trial), torch.no_grad():
        seed_all(trial.device, seed)
        return _trial_run(model, trial, weights, blocks, stand_in)


def _absent(model: Any, trial: Trial) -> dict[str, Absent]:
    return {name: Absent.like(weight, trial.device, requires_grad=True) for name, weight in model.named_parameters()}


def _trial_run(
    model: Any, trial: Trial, weights: Mapping[str, Tensor], blocks: Sequence[nn.Module], stand_in: Any
) -> Tensor:
    """Runs the trial with these weights, copies of the buffers, and a stand-in for the blocks."""
    buffers = {name: buffer.to(trial.device, copy=True) for name, buffer in model.named_buffers()}
    tensors = {**weights, **buffers}
    everything = {alias: tensors[name] for name, group in aliases(model).items() for alias in group}
    with substituted(model, everything), standing_in(blocks, stand_in):
        return trial.run()


def layer_holding(blocks: Sequence[str], name: str) -> int:
    """Returns the layer of the block that holds a tensor or module. What is outside the blocks counts as layer 0."""
    return next((layer for layer, block in enumerate(blocks, start=1) if f"{name}.".startswith(f"{block}.")), 0)


def _snapshot(side: Side) -> list[tuple[int, int]]:
    return [(id(leaf), getattr(leaf, VERSION, 0)) for leaf in tree_leaves(side)]


def _sources(tensor: Tensor) -> set[int]:
    """The identities of the leaves that `tensor` was computed from."""
    seen: set[Any] = set()
    stack: list[Any] = [tensor.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}
