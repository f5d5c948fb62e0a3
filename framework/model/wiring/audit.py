"""Watches the probe's trial for dependencies that neither names nor gradients show: those through memory or numbers.

Layers work on copies, so an edit in place reaches no other tensor. And every rank but the stem's has zeros for its
weights, so only a tensor that travels can depend on them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from framework.model.tracing.standins import Absent, Side
from framework.model.wiring.tracer import DESCRIBING, read_by
from framework.ops.torch_private import has_storage, tree_leaves, version_of

_DATA = Tensor.data.__get__  # type: ignore[attr-defined, unused-ignore]
_ASKING = DESCRIBING - {"__get__"} | {"untyped_storage"}  # for what a tensor is, and not for its values
_TO_NUMBERS = frozenset({"item", "tolist", "numpy", "__float__"})


class Audit(TorchFunctionMode):
    """Follows the memory of tensors outside the blocks. Its `faults` say why a wired chain would be wrong."""

    def __init__(self) -> None:
        super().__init__()
        self.faults: list[str] = []
        self._edits: set[str] = set()  # the faults in which a block's argument is overwritten
        self._new_faults: list[str] = []  # these count once another block is called, since they may be the head's
        self._last = -1
        self._is_in_block = False
        # These are keyed by storage.
        self._origins = WeakIdKeyDictionary()  # the last block that had a part in it, or -1 for the stem's weights
        self._twins = WeakIdKeyDictionary()  # what plain PyTorch would overwrite along with it
        self._stale = WeakIdKeyDictionary()  # why it no longer holds what it would in plain PyTorch
        self._readers = WeakIdKeyDictionary()  # a block that is given it later, and as it is by then

    @property
    def edited_arguments(self) -> list[str]:
        """The faults that make a plain chain wrong too, since all side arguments are made before any block runs."""
        return [fault for fault in self.faults if fault in self._edits]

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Wraps the model's call. Compiled functions outside the blocks run eagerly, so that they can be followed."""
        with torch.compiler.set_stance("force_eager"), self:
            yield

    @contextlib.contextmanager
    def in_block(self, index: int, hidden: Tensor, side: Side) -> Iterator[None]:
        """Takes note of a block's call, whose own operations are not followed."""
        self._is_in_block = True
        try:
            self._read((hidden, side))
            self.faults += self._new_faults
            self._new_faults, self._last = [], index
            with torch.compiler.set_stance("default"):
                yield
        finally:
            self._is_in_block = False

    def note_constants(self, constants: list[Any]) -> None:
        """Takes note of the running block's arguments that every rank makes for itself."""
        for memory in _memories(constants):
            self._readers[memory] = self._last
            if memory in self._origins:
                self.faults.append(
                    f"an argument of block {self._last} comes from the stem's weights, or from an earlier block's "
                    "output, but has no gradient. Pass what it is computed from, and compute it in the block"
                )

    def note_copies(self, pairs: list[tuple[Tensor, Tensor]], overwritten: Tensor | None) -> None:
        """Takes note of what a block took and gave: each tensor as the block saw it, and as the model's `forward` does.

        `overwritten` is the model's tensor that the block's copy stood for, if the block changed that.
        """
        for memory in _memories(overwritten):
            for other in (memory, *self._twins.get(memory, ())):
                self._stale[other] = f"block {self._last} overwrites its input, which is used again"
        groups: dict[int, list[Any]] = {}
        for inner, outer in pairs:
            for memory, copy in zip(_memories(inner), _memories(outer), strict=False):
                groups.setdefault(id(memory), []).extend([copy, *self._twins.get(copy, ())])
        for group in groups.values():
            for memory in group:
                if others := {id(other): other for other in group if other is not memory}:
                    self._twins[memory] = list(others.values())

    def note_results(self, results: Any) -> None:
        for memory in _memories(results):
            self._origins[memory] = self._last

    def is_from_block(self, tensor: Tensor) -> bool:
        return any(self._origins.get(memory, -1) >= 0 for memory in _memories(tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, getattr(func, "__name__", "")
        if self._is_in_block or kind in _ASKING:
            return func(*args, **kwargs)
        operands = [leaf for leaf in tree_leaves(read_by(kind, Side(args, kwargs))) if isinstance(leaf, Tensor)]
        versions = [_version(tensor) for tensor in operands]
        result = func(*args, **kwargs)
        written = [tensor for tensor, version in zip(operands, versions, strict=True) if _version(tensor) != version]
        made = _memories((result, written))
        if kind == "__get__" and not made:
            return result

        self._read(operands)
        origins = [self._origins[memory] for memory in _memories(operands) if memory in self._origins]
        origins += [-1 for tensor in operands if isinstance(tensor, Absent)]
        if origins:
            self._note_origin(kind, max(origins), made, operands, written)
        for memory in _memories(written):
            self._note_write(kind, memory)
        if func == _DATA and self._last >= 0:  # which has a version of its own
            self._twins.update({memory: [memory, *self._twins.get(memory, ())] for memory in made})
        return result

    def _note_origin(self, kind: str, origin: int, made: list[Any], read: list[Tensor], written: list[Tensor]) -> None:
        unchanged = set(map(id, _memories(read))) - set(map(id, _memories(written)))
        self._origins.update({memory: origin for memory in made if id(memory) not in unchanged})
        if made or origin >= 0:  # the tracer refuses looks at blocks' results
            return
        # The stem itself runs on real weights, and so may branch on them. But a number may reach a block.
        if self._last >= 0 or (kind in _TO_NUMBERS and read[0].is_floating_point()):
            self._new_faults.append(f"it calls {kind} on a value from its weights. Keep that a tensor")

    def _note_write(self, kind: str, memory: Any) -> None:
        edit = f"after block {self._last} it overwrites ({kind})"
        for other in self._twins.get(memory, ()):
            self._stale[other] = f"{edit} memory that another tensor shares, which is used again"
        if memory in self._readers:
            self._new_faults.append(f"{edit} an argument of block {self._readers[memory]}")
            self._edits.add(self._new_faults[-1])

    def _read(self, value: Any) -> None:
        self._new_faults += [self._stale[memory] for memory in _memories(value) if memory in self._stale]


def _memories(value: Any) -> list[Any]:
    return [leaf.untyped_storage() for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and has_storage(leaf)]


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)
