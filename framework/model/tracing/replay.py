"""Makes a `forward` that changes Python state behave as if it ran once, though the chain runs it several times.

    a block          forward: recorded                               recomputation: replayed
    stem and head    side arguments: recorded    stem: corrected     head: resumed    stem's backward: replayed

A recorded call keeps its changes. A replayed call starts from the state that the recorded one found, and its changes
are undone. The head's call runs the stem again from that state, and keeps what it changes after the blocks. Both it
and the recorded call have zeros for the stem's weights, so the values that stay are those of the stem's own call.

Only modules with code of the user's own are watched, so any other model pays nothing.
"""

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from framework.model.tracing.custom import custom_code, custom_hooks, is_custom
from framework.model.tracing.snapshot import Saved, Scope, Snapshot, restore, scope_of
from framework.model.tracing.standins import Side, StandIn
from framework.model.tracing.structure import layer_holding
from framework.ops.torch_private import own_buffers, unsaved_buffers


@dataclass
class Effects:
    """What the calls of one step have done on one rank."""

    refusals: list[str] = field(default_factory=list)
    written: set[str] = field(default_factory=set)  # the names of all state that changed
    by_blocks: set[str] = field(default_factory=set)  # those that a block changed
    read: set[str] = field(default_factory=set)  # the blocks' attributes that were read outside them
    counters: dict[str, Any] = field(default_factory=dict)  # their values for after the step, by label
    graphs: set[str] = field(default_factory=set)  # a summary of each graph of the loss


@dataclass
class Recording:
    """The Python state that one call found, and what the call changed in it."""

    before: Snapshot
    changes: list[Saved] = field(default_factory=list)
    corrected: list[Saved] = field(default_factory=list)  # the same places after the stem's own call
    logs: list[Saved] = field(default_factory=list)  # the lists that it appended to


def scopes_of(model: nn.Module, blocks: Sequence[str], loss: Any, stock: Callable[[str], bool]) -> dict[int, Scope]:
    """Returns the scope of each layer that has the user's code. Layer 0 stands for the head and the loss too.

    `stock` says which of such a layer's other modules belong in it, since that code may change their attributes.
    """
    members: dict[int, dict[str, nn.Module]] = {}
    for name, module in model.named_modules():
        members.setdefault(layer_holding(blocks, name), {})[name] = module
    scopes = {}
    for layer, modules in members.items():
        code = {name: custom_code(module) for name, module in modules.items()}
        custom = {name: module for name, module in modules.items() if code[name] or is_custom(type(module))}
        others = {name: module for name, module in modules.items() if stock(name) and not _keeps_caches(module)}
        functions = [function for found in code.values() for function in found]
        for module in custom.values():
            functions += [value for value in vars(module).values() if inspect.isfunction(value)]
        if layer == 0 and is_custom(loss):
            functions.append(loss)
        if custom or functions:
            scopes[layer] = scope_of(custom | others, functions)
    return scopes


class Replay:
    """Records what each layer's call changes in Python state, so that repeated calls see and leave the same state."""

    def __init__(self) -> None:
        self.effects = Effects()
        self.lasting = False  # whether recorded changes stay. Those made while profiling must not
        # Numbers that advance once a step, however it is split. Each has a label that is the same on all ranks.
        self.counters: dict[tuple[int, Any], tuple[str, Saved]] = {}
        self.overwritten: set[str] = set()  # tensors that are changed in place
        self.leaking: set[int] = set()  # blocks that leave tensors behind, or have hooks that may
        self.stateful: set[int] = set()  # layers that have changed any state
        self.changed: set[str] = set()  # the names of all that any call has changed
        self.by_blocks: set[str] = set()  # all that blocks are known to change
        self._scopes: dict[int, Scope] = {}
        self._block_modules: dict[int, str] = {}  # the names of the watched ones, by their identity
        self._block_classes: set[type] = set()
        self._shared: set[tuple[int, Any]] = set()  # the places that blocks have changed in this step
        self._marked: list[Tensor] = []
        self._is_followed = False  # whether the running call is a recorded or a replayed one

    def watch(self, scopes: dict[int, Scope]) -> None:
        """Sets the scopes to watch, by layer."""
        self._scopes = scopes
        in_blocks = [(layer, *named) for layer, scope in scopes.items() if layer for named in scope.modules.items()]
        self._block_modules = {id(module): name for _, name, module in in_blocks}
        self._block_classes = {type(module) for _, _, module in in_blocks if is_custom(type(module))}
        self.leaking |= {layer for layer, _, module in in_blocks if custom_hooks(module)}

    def watches(self, module: nn.Module) -> bool:
        """Whether the module's attributes are in a watched scope."""
        return id(module) in self._block_modules or module in self._scopes.get(0, Scope()).modules.values()

    def take_effects(self) -> Effects:
        """Returns what the calls have done since this was last called, and starts afresh for the next step."""
        effects, self.effects = self.effects, Effects()
        for tensor in self._marked:
            tensor.requires_grad_(False)
        self._marked.clear()
        self._shared.clear()
        return effects

    @contextlib.contextmanager
    def recording(self, layer: int) -> Iterator[Recording | None]:
        """Records what the call inside the `with` changes, and undoes that if it fails.

        It yields None for a layer that is not watched.
        """
        if layer not in self._scopes:
            yield None
            return
        recording = Recording(self._snapshot(layer))
        try:
            with self._followed():
                yield recording
        except BaseException:
            restore(self._changes(recording.before))
            raise
        recording.changes = self._kept(layer, self._changes(recording.before))

    @contextlib.contextmanager
    def replaying(self, layer: int, recording: Recording | None) -> Iterator[None]:
        """Runs a call again from the state that the recorded one found, and undoes its changes afterwards."""
        if recording is None or not self.stateful:
            with self._followed():
                yield
            return
        with self.undoing(layer), self._followed():
            restore(self._changes(recording.before))
            yield

    @contextlib.contextmanager
    def correcting(self, recording: Recording | None) -> Iterator[None]:
        """Replays the stem on its real weights. Its values replace those that the recorded call made from zeros."""
        changes = recording.changes if recording else []
        with self.replaying(0, recording):
            yield
            real = [saved.current() for saved in changes]
        for before, after in zip(changes, real, strict=True):
            assert recording is not None
            added = _appended(before, after)
            if added is not None:
                after.holder[len(before.value) : len(after.value)] = added
                recording.logs.append(before)
            elif after.place not in self._shared:
                after.restore()
                recording.corrected.append(after)

    def past_the_stem(self, stand_in: StandIn) -> StandIn:
        """Wraps a stand-in to undo what the stem changes, in a call that runs the stem only to reach the head.

        A recorded or replayed call gets the stand-in back as it is.
        """
        if self._is_followed or 0 not in self._scopes:
            return stand_in
        before = self._snapshot(0)

        def undo_first(index: int, hidden: Tensor, side: Side) -> Any:
            if index == 0:
                restore(self._changes(before))
            return stand_in(index, hidden, side)

        return undo_first

    @contextlib.contextmanager
    def undoing(self, layer: int) -> Iterator[None]:
        """Undoes afterwards what the call inside the `with` changes.

        It is for one that plain PyTorch would not make.
        """
        if layer not in self._scopes:
            yield
            return
        now = self._snapshot(layer)
        read = set(self.effects.read)
        try:
            yield
        finally:
            restore(self._changes(now))
            self.effects.read = read

    @contextlib.contextmanager
    def resuming(self, recording: Recording | None) -> Iterator[Callable[[], None]]:
        """Records the head's call, which runs the stem again from the state that `recording` found.

        It yields a function to call in place of the last block, which brings back what the blocks have changed.
        """
        if recording is None:
            yield lambda: None
            return
        from_zeros: list[Saved] = []

        def catch_up() -> None:
            restore(after_blocks)
            from_zeros[:] = [saved.current() for saved in recording.corrected]

        with self.recording(0):
            kept = self._shared | {saved.place for saved in recording.logs}
            after_blocks = [saved.current() for saved in self._changes(recording.before) if saved.place in kept]
            restore(recording.changes)
            yield catch_up
            for real, made in zip(recording.corrected, from_zeros, strict=False):
                if real.place not in kept:
                    real.restore_over(made)

    @contextlib.contextmanager
    def noting_reads(self) -> Iterator[None]:
        """Notes which attributes of the blocks are read. The user's classes are changed for the while, and no other."""
        plain = {kind: kind.__getattribute__ for kind in self._block_classes}
        with contextlib.ExitStack() as stack:
            for kind, lookup in plain.items():
                if "__getattribute__" in vars(kind):
                    stack.callback(setattr, kind, "__getattribute__", lookup)
                else:
                    stack.callback(delattr, kind, "__getattribute__")
                setattr(kind, "__getattribute__", self._noting(lookup))  # noqa: B010
            yield

    @contextlib.contextmanager
    def _followed(self) -> Iterator[None]:
        outer, self._is_followed = self._is_followed, True
        try:
            yield
        finally:
            self._is_followed = outer

    def _noting(self, lookup: Callable[..., Any]) -> Callable[[nn.Module, str], Any]:
        def read(module: nn.Module, key: str) -> Any:
            if key.startswith("__") or id(module) not in self._block_modules:
                return lookup(module, key)
            name = f"{self._block_modules[id(module)]}.{key}"
            self.effects.read.add(name)
            try:
                return lookup(module, key)
            except AttributeError:
                if name not in self.by_blocks or key in own_buffers(module):
                    raise
                return torch.zeros(())  # the block has not run yet, or runs on another rank

        return read

    def _snapshot(self, layer: int) -> Snapshot:
        return Snapshot(self._scopes[layer], lambda name, tensor: tensor.numel() == 1 or name in self.overwritten)

    def _changes(self, snapshot: Snapshot) -> list[Saved]:
        return snapshot.changes(lambda saved: saved.name in self.overwritten)

    def _kept(self, layer: int, changes: list[Saved]) -> list[Saved]:
        """Notes a recorded call's changes, and undoes those that must not stay. Returns the others."""
        for saved in changes:
            self.stateful.add(layer)
            self._note(layer, saved)
        if layer and layer not in self.leaking:
            self._mark_leaks(layer, [saved for saved in changes if not isinstance(saved.holder, Tensor)])
        undone = [saved for saved in changes if saved.place in self.counters or not self.lasting]
        restore(undone)
        return [saved for saved in changes if saved.place not in self.counters and self.lasting]

    def _note(self, layer: int, saved: Saved) -> None:
        self.effects.written.add(saved.name)
        self.changed.add(saved.name)
        if isinstance(saved.holder, Tensor):
            self.overwritten.add(saved.name)
            if saved.value is None:
                self.effects.refusals.append(
                    f"The model has begun to overwrite {saved.name}, which a recomputation could not repeat. Register "
                    "it as a buffer."
                )
        elif saved.place in self.counters:
            label, _ = self.counters[saved.place]
            self.effects.counters[label] = saved.current().value
        if layer == 0:
            return
        self.effects.by_blocks.add(saved.name)
        self.by_blocks.add(saved.name)
        self._shared.add(saved.place)

    def _mark_leaks(self, layer: int, changes: list[Saved]) -> None:
        """Makes the tensors that a block left behind require a gradient, so that the loss's graph shows any use.

        The block's call made no graph that could show it.
        """
        left = [tensor for saved in changes for tensor in saved.current().tensors if tensor.is_floating_point()]
        self._marked += [tensor.requires_grad_() for tensor in left if not tensor.requires_grad]
        if left:
            self.leaking.add(layer)


@contextlib.contextmanager
def graph_without_activations() -> Iterator[None]:
    """Drops afterwards the activations of graphs made inside. They then only show where their tensors came from."""
    boxes: list[list[Tensor]] = []

    def pack(tensor: Tensor) -> list[Tensor]:
        boxes.append([tensor.detach()])
        return boxes[-1]

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box[0]):
            yield
    finally:
        for box in boxes:
            box.clear()


def _appended(before: Saved, after: Saved) -> list[Any] | None:
    """The new items, if the holder is a list that has only grown."""
    if not isinstance(before.holder, list) or len(after.value) <= len(before.value):
        return None
    same_start = all(map(operator.is_, before.value, after.value))
    return after.value[len(before.value) :] if same_start else None


def _keeps_caches(module: nn.Module) -> bool:
    """Whether a library's module changes its own attributes. The chain or the module itself sees to those."""
    return isinstance(module, nn.RNNBase) or bool(unsaved_buffers(module))
