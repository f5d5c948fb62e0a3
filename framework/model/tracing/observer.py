"""Watches the probe's trial: which weights each layer uses, how each block behaves, and what passes between them."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from framework.errors import warn_once
from framework.model.tensors import aliases
from framework.model.tracing.graph import sources
from framework.model.tracing.standins import Absent, Side, call_real_block, hidden_state
from framework.model.tracing.structure import Boundary, NotAChain, Pattern, Structure, Traits, layer_holding
from framework.model.wiring.arguments import WatchedDict, by_argument, leaves, mapped, tensors_among, with_arguments
from framework.model.wiring.audit import Audit
from framework.model.wiring.head import joined_boundary
from framework.model.wiring.packing import Spec
from framework.model.wiring.steps import LayerStep, Wiring, output_name
from framework.model.wiring.tracers import TrialTracer
from framework.ops.device import generator
from framework.ops.torch_private import VERSION, own_buffers, tree_leaves, version_of

_PLAIN = (Tensor, bool, int, float, str, torch.dtype, torch.device, type(None))
# A Python value that a block returns gets one of these types, by which it is known if a later block is given it.
_MARKS = {kind: type("FromBlock", (kind,), {}) for kind in (int, float, str)}
_NO_CACHE = (
    "Training needs no cache of keys and values, so call the model with use_cache=False, and pass it no cache. "
    "Prefix tuning works through one, so use LoRA in its place"
)
_FEW_WEIGHTS = 1 << 20
_CARRIES_WEIGHTS = (
    "The model uses {:,} parameters between its blocks, or hands them to blocks. They travel with each micro-batch, "
    "which is slower and takes more memory than if the blocks held them."
)
_ONLY_THE_LAST = "its result depends on more than the last block's output"


class Observer:
    """One run of a trial on `absent` weights, with `block` standing in for each of the `modules`."""

    def __init__(
        self,
        model: Any,
        names: tuple[str, ...],
        absent: Mapping[str, Absent],
        device: torch.device,
        tokens: tuple[int, ...],
    ) -> None:
        self.modules: list[nn.Module] = [model.get_submodule(name) for name in names]
        self._model = model
        self._names = names
        self._absent = absent
        self._device = device
        self._tokens = tokens
        self._autocast = torch.is_autocast_enabled(device.type)
        self._home = functools.partial(layer_holding, names)
        self._aliases = aliases(model)
        self._users: dict[str, set[int]] = {name: set() for name in absent}
        self._order: list[int] = []  # each block of the chain, as an index of `modules`
        self._traits: list[Traits] = []
        self._cuts: list[Tensor] = []  # what the blocks gave, as leaves, which show who depends on it
        self._behind: dict[int, set[int]] = {}  # the leaves that each of those was computed from, by its identity
        self._last_hidden = 0  # the identity of the last block's hidden state among those
        self._shared: list[Any] = []  # the dicts that were empty when a block was first given them
        self._calls: dict[str, set[int]] = {}
        self._random_state: Tensor | None = None  # of the CPU, after the last block
        self._draws_between = False
        self._audit = Audit()
        self._tracer = TrialTracer(self._run_block, self._traits, self._audit)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes, for each module outside the blocks that has buffers, how many blocks had run at each of its calls."""
        with contextlib.ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if own_buffers(module) and not self._home(name):
                    stages = self._calls[name] = set()
                    hook = module.register_forward_pre_hook(lambda *_, stages=stages: stages.add(len(self._traits)))
                    hooks.enter_context(hook)
            with self._audit.following(), self._tracer.following():
                yield

    def block(self, module: int, hidden: Tensor, side: Side) -> Any:
        """Gives a call its place in the chain, after any blocks that it has skipped, and traces it."""
        if module in self._order:
            self._require_repeatable(module)
        self._skip_to(module)
        self._order.append(module)
        self._draws_between |= self._random_state is not None and not self._random_state.equal(torch.get_rng_state())
        result = self._tracer.block(len(self._traits), hidden, side)
        self._random_state = torch.get_rng_state()
        return result

    def structure(self, result: Tensor) -> Structure:
        """Returns what the trial has shown, given its result."""
        if self._tracer.faults:
            raise NotAChain(self._tracer.faults[0])
        called = len(self._traits)
        self._skip_to(len(self.modules))
        if self._draws_between and len(self._tracer.steps) < len(self._traits):
            raise NotAChain("it skips blocks at random. Turn layer dropout off in its config")
        count, head = len(self._traits), len(self._traits) + 1
        steps = self._tracer.all_steps(count)
        self._note_users(head, home=0)
        read = self._read_by_head(result, steps)
        wiring = Wiring.of(steps, self._tracer.specs, list(read))

        inputs = {head: joined_boundary(list(read.values()))}
        for index, step in reversed(list(enumerate(wiring.steps))):
            inputs[index + 1] = self._boundary(step.inputs[0]) if step.inputs else inputs[index + 2]
        is_plain = self._is_plain(wiring, [*inputs.values(), *read.values()])
        if self._audit.edited_arguments:
            raise NotAChain(self._audit.edited_arguments[0])
        pattern = None if is_plain else self._pattern(wiring, read, result)
        traits = [replace(own, hands_on=len(wiring.steps[at].outputs) > 1) for at, own in enumerate(self._traits)]
        users = {}
        for name, layers in self._users.items():
            # Other tokens may use the rest of a block, such as its other experts.
            own_block = {at + 1 for at, module in enumerate(self._order) if module + 1 == self._home(name)}
            if layers or own_block:
                users[name] = tuple(sorted(layers | own_block if len(own_block) > 1 else layers or own_block))
        gathered = frozenset(
            name for name, zeros in self._absent.items() if zeros.only_gathered and self._users[name] == {0}
        )
        in_head = frozenset(name for name, stages in self._calls.items() if stages == {called})
        blocks = tuple(self._names[module] for module in self._order)
        overwritten = frozenset(name for name, zeros in self._absent.items() if zeros.overwritten)
        shape = tuple(result.shape)
        return Structure(blocks, users, inputs, tuple(traits), shape, gathered, in_head, overwritten, pattern)

    def _skip_to(self, module: int) -> None:
        for skipped in range(max(self._order, default=-1) + 1, module):
            self._order.append(skipped)
            self._traits.append(Traits())

    def _require_repeatable(self, module: int) -> None:
        """Refuses to make a block a layer again, unless it is a language model's and has no state to keep."""
        block = self.modules[module]
        has_buffers = (
            block.state_dict(keep_vars=True).keys() - dict(block.named_parameters(remove_duplicate=False)).keys()
        )
        if not self._tokens or not self._traits[self._order.index(module)].shapes:
            raise NotAChain(f"it calls block {module} out of turn")
        if has_buffers:
            raise NotAChain(f"it calls block {module} several times, and that has a buffer, {min(has_buffers)}")

    def _run_block(self, index: int, hidden: Tensor, side: Side) -> tuple[Any, list[Any]]:
        """Runs a block, and notes its traits. What it gives is cut off from its graph."""
        module = self._order[index]
        if self.modules.index(self.modules[module]) != module:
            raise NotAChain(f"it lists block {module} twice")
        if not torch.is_grad_enabled() or torch.is_autocast_enabled(self._device.type) != self._autocast:
            raise NotAChain(f"it calls block {index} under no_grad or autocast. Freeze it, or choose a precision")
        _require_floats(hidden)
        watched = self._watched(index, side)
        # A weight that is handed to a block is the stem's, and the block gets its value.
        own = mapped(with_arguments(side, watched), lambda leaf: leaf.clone() if isinstance(leaf, Absent) else leaf)
        self._note_users(0, home=0)
        block = self.modules[module]
        start = hidden.detach().requires_grad_()
        block_input = start.clone()
        entries = [dict(shared.data) for shared in watched.values()]
        before = _snapshot((own, entries))
        random_state = generator(self._device).get_state()
        result = call_real_block(block, block_input, own)
        if _snapshot((own, entries)) != before:
            raise NotAChain(f"block {index} changes its side arguments")
        self._note_users(index + 1, home=module + 1)

        output = hidden_state(result)
        _require_floats(output)
        result = result if isinstance(result, Tensor) else tuple(result)
        written = {(argument, key): shared.data[key] for argument, shared in watched.items() for key in shared.written}
        given = leaves((result, list(written.values())))
        traits = Traits(
            extras=None if isinstance(result, Tensor) else len(result) - 1,
            random=not torch.equal(random_state, generator(self._device).get_state()),
            overwrites_input=version_of(block_input) > 0,
            clamps=tuple(name for name, weight in block.named_parameters() if getattr(weight, "overwritten", False)),
            uses_all_parameters={id(weight) for weight in block.parameters()} <= sources(output),
            shared=tuple(watched),
            reads=tuple((argument, key) for argument, shared in watched.items() for key in shared.read),
            writes=tuple(written),
            shapes=tuple(tuple(leaf.shape) for leaf in given if isinstance(leaf, Tensor)),
            keeps_shape=Spec.of(output) == Spec.of(hidden),
        )
        if others := [type(leaf).__name__ for leaf in given if not isinstance(leaf, Tensor | None)]:
            self._audit.faults.append(f"block {index} gives a Python {others[0]}, and only tensors can be handed on")
        self._traits.append(traits)
        first = len(self._cuts)
        cut = mapped((result, list(written.values())), self._cut)
        self._last_hidden = id(self._cuts[first])
        pairs = [pair for pair in zip(given, leaves(cut), strict=True) if isinstance(pair[0], Tensor)]
        for (tensor, _), leaf in zip(pairs, self._cuts[first:], strict=True):
            behind = sources(tensor)
            self._behind[id(leaf)] = behind - {id(start)} | sources(hidden) if id(start) in behind else behind
        pairs += [(block_input, hidden), *((tensor, tensor) for tensor in tensors_among(side))]
        self._audit.note_copies(pairs, hidden if traits.overwrites_input else None)
        self._audit.note_results(cut)
        return cut

    def _cut(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return next((mark(leaf) for kind, mark in _MARKS.items() if isinstance(leaf, kind)), leaf)
        self._cuts.append(leaf.detach().requires_grad_(leaf.is_floating_point()))
        return self._cuts[-1].clone(memory_format=torch.contiguous_format)

    def _watched(self, index: int, side: Side) -> dict[Any, WatchedDict]:
        """Returns copies of the dicts that the block shares with others. Refuses any other argument that has state."""
        watched = {}
        for name, value in by_argument(side).items():
            if isinstance(value, MutableMapping) and (not value or any(value is known for known in self._shared)):
                self._shared.append(value)
                watched[name] = WatchedDict(value)
                continue
            for leaf in tree_leaves(value):
                if isinstance(leaf, Cache):
                    raise NotAChain(f"block {index} takes a {type(leaf).__name__}, which carries state. {_NO_CACHE}")
                if type(leaf) in _MARKS.values():
                    raise NotAChain(f"block {index} takes a Python value ({name}) from another. Make that a tensor")
                if not isinstance(leaf, _PLAIN):
                    raise NotAChain(f"block {index} takes a {type(leaf).__name__} ({name}), which may carry state")
        return watched

    def _note_users(self, layer: int, home: int) -> None:
        """Notes this layer as a user of each weight that was used since the last call. `home` must hold those."""
        for name, weight in self._absent.items():
            if weight.used:
                weight.used = False
                self._users[name].add(layer)
                if home not in {self._home(alias) for alias in self._aliases[name]}:
                    raise NotAChain(f"{name} is used outside the layer that holds it")

    def _read_by_head(self, result: Tensor, steps: list[LayerStep]) -> dict[str, Boundary]:
        """Finds the values that the result is computed from, beside the head's weights."""
        tracer, last = self._tracer, max(self._tracer.steps)
        hidden, in_stem, in_head = output_name(last), self._used_by(0), self._used_by(len(steps) + 1)
        operations = tracer.steps[last].giving([tracer.name_of(result) or ""]).glue
        names = LayerStep(glue=operations).read
        of_tokens = {name for name in names if self._tokens and self._axis(name) is not None}
        handed = {name for step in steps for name in step.read}
        read = [name for name in names if name not in tracer.values or name in handed & of_tokens]
        if sources(result) - in_head == {self._last_hidden} and set(read) <= {hidden}:
            return {hidden: self._boundary(hidden)}
        # Only a language model's head takes several values, since it is known to treat each token alone.
        if not self._tokens or hidden not in read or any(operation.fault for operation in operations):
            raise NotAChain(_ONLY_THE_LAST)
        for name in set(names) - set(read):
            weights = sources(tracer.values[name])
            if weights - in_head or (name in of_tokens and weights & in_stem):
                raise NotAChain(_ONLY_THE_LAST)
        return {name: self._boundary(name) for name in read}

    def _used_by(self, layer: int) -> set[int]:
        return {id(weight) for name, weight in self._absent.items() if layer in self._users[name]}

    def _is_plain(self, wiring: Wiring, boundaries: list[Boundary]) -> bool:
        """Whether each block is called once, and on nothing but what the one before it returns first."""
        if len(self._order) > len(self.modules) or any(boundary.axis for boundary in boundaries):
            return False
        alone = all(len(packing.specs) == 1 for packing in wiring.packings.values())
        direct = all(step.side and not step.glue and len(step.inputs) == 1 for step in wiring.steps)
        unmarked = all(len(step.constants) == len(leaves(step.side)) for step in wiring.steps)
        return alone and direct and unmarked and not any(own.reads or own.clamps for own in self._traits)

    def _require_repeatable_work(self, wiring: Wiring) -> None:
        """Refuses what a layer could not repeat by itself."""
        if faults := self._tracer.looks + self._audit.faults:
            raise NotAChain(faults[0])
        cuts = set(map(id, self._cuts))
        for name in wiring.packings[1].specs:
            if self._tracer.sources[name] & cuts or name in self._tracer.untraced:
                raise NotAChain(f"{name} comes from a block in a way that could not be traced")
        carried = [self._tracer.values[name] for name in wiring.packings[1].specs]
        if (count := sum(value.numel() for value in carried if isinstance(value, Absent))) > _FEW_WEIGHTS:
            warn_once(_CARRIES_WEIGHTS.format(count))
        stored = self._model.state_dict(keep_vars=True).keys()
        for name, stages in self._calls.items():
            has_state = any(f"{name}.{key}" in stored for key in own_buffers(self._model.get_submodule(name)))
            if has_state and any(0 < stage <= wiring.last for stage in stages):
                raise NotAChain(f"it calls {name}, which has buffers, between blocks. Move that into a block")
        for index, step in enumerate(wiring.steps):
            later = [*wiring.packings[index + 2].specs, *(name for glue in step.glue for name in glue.inputs)]
            if self._traits[index].overwrites_input and step.inputs[0] in later:
                raise NotAChain(f"block {index} overwrites its input, which is used again")

    def _pattern(self, wiring: Wiring, head: dict[str, Boundary], result: Tensor) -> Pattern:
        """Returns what later traces need to know."""
        self._require_repeatable_work(wiring)
        glue = [(index, operation) for index, step in enumerate(wiring.steps) for operation in step.glue]
        extras = {name for step in wiring.steps for position, name in step.outputs.items() if position}
        reads_extras = any(not extras.isdisjoint(operation.inputs) for _, operation in glue)
        kinds = frozenset((index, getattr(operation.function, "__name__", "")) for index, operation in glue)
        undifferentiated = self._undifferentiated(wiring, sources(result))
        return Pattern(frozenset(self._tracer.carried), kinds, reads_extras, wiring.last, head, undifferentiated)

    def _undifferentiated(self, wiring: Wiring, reached: set[int]) -> frozenset[str]:
        """Finds the values with a source that no gradient reaches, given the leaves of the result's graph."""
        of = self._tracer.sources
        reached = reached.union(*(of[name] for name in wiring.packings[len(wiring.steps) + 1].specs))
        for cut in reversed(self._cuts):
            if id(cut) in reached:
                reached |= self._behind[id(cut)]
        names = [name for step in wiring.steps for name in (*step.read, *step.made)]
        return frozenset(name for name in names if not of[name] <= reached)

    def _axis(self, name: str) -> int | None:
        """Finds where a value's shape has the trial's rows, followed by its tokens."""
        shape, tokens = self._tracer.specs[name].shape, self._tokens
        return next((at for at in range(len(shape) + 1) if shape[at : at + len(tokens)] == tokens), None)

    def _boundary(self, name: str) -> Boundary:
        (shape, dtype), tokens, axis = self._tracer.specs[name], self._tokens, self._axis(name)
        if axis is None:
            raise NotAChain(f"for {tokens[0]} rows of {tokens[1]} tokens its hidden state has shape {list(shape)}")
        if not dtype.is_floating_point:
            raise NotAChain(f"its head reads {name}, which is {dtype}, and not floats")
        return Boundary(shape[:axis] + shape[axis + len(tokens) :], dtype, axis)


def _require_floats(hidden: Any) -> None:
    if not isinstance(hidden, Tensor) or not hidden.is_floating_point():
        raise NotAChain(f"a block takes or gives {getattr(hidden, 'dtype', type(hidden).__name__)}, and not floats")


def _snapshot(value: Any) -> list[tuple[int, int]]:
    return [(id(leaf), getattr(leaf, VERSION, 0)) for leaf in tree_leaves(value)]
