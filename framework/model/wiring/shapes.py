"""Finds the shapes of what a block gives, on any rank and without its weights."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from framework.model.tensors import caches_restored, named_tensors, substituted
from framework.model.tracing.standins import Absent, Side, as_result, call_real_block
from framework.model.tracing.structure import NotAChain, Traits
from framework.model.wiring.arguments import by_argument, leaves, mapped, narrowed
from framework.model.wiring.packing import Spec
from framework.ops.device import own_random_state

_META = torch.device("meta")
_LARGE = 1 << 20  # bytes


def constants(like: Any, device: torch.device, value: float = 0) -> Any:
    """Copies nested tensors' shapes and dtypes. The floating ones are filled with `value`, and others with zeros."""

    def constant(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if device.type == "cpu" and value == 0 and leaf.nbytes > _LARGE:  # NumPy's zeros cost nothing until written
            return torch.from_numpy(np.zeros(leaf.nbytes, np.uint8)).view(leaf.dtype).view(leaf.shape).detach()
        return torch.full(leaf.shape, value if leaf.is_floating_point() else 0, dtype=leaf.dtype, device=device)

    return mapped(like, constant)


def outline(like: Any) -> Any:
    """Copies nested tensors' shapes and dtypes, and takes no memory."""
    return constants(like, _META)


class Outlines:
    """Stands in for the blocks with constant tensors. It runs one block of a kind, once for each shape of inputs."""

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        traits: Sequence[Traits],
        undoing: Callable[[int], contextlib.AbstractContextManager[None]],
    ) -> None:
        """`undoing` takes back what a call of a layer changes in Python state."""
        self._blocks = blocks
        self._traits = traits
        self._undoing = undoing
        self._kinds = [
            (type(block), own, *(weight.shape for weight in block.parameters()))
            for block, own in zip(blocks, traits, strict=True)
        ]
        self._known: dict[object, Any] = {}

    def of(self, index: int, hidden: Tensor, side: Side, value: float = 0) -> tuple[Any, list[Any]]:
        """Returns the block's result and its writes, with `value` in floating tensors. Call it from a stand-in."""
        traits = self._traits[index]
        if not traits.shapes:
            raise NotAChain(f"it calls block {index}, which it skipped on the example. Give an example that uses it")

        if traits.keeps_shape and not traits.hands_on:
            return constants((as_result(traits.extras, hidden), []), hidden.device, value)
        own = narrowed(side, traits)
        described = [Spec.of(leaf) if isinstance(leaf, Tensor) else repr(leaf) for leaf in leaves((hidden, own))]
        key = self._kinds[index], self._blocks[index].training, *described
        if key not in self._known:
            try:
                self._known[key] = self._run(index, hidden, own, _META)
            except Exception:  # its code reads values, as a loop over experts does, or has no form for `meta`
                self._known[key] = self._run(index, hidden, own, hidden.device)
        return constants(self._known[key], hidden.device, value)

    @torch.no_grad()
    def _run(self, index: int, hidden: Tensor, side: Side, device: torch.device) -> tuple[Any, list[Any]]:
        """Runs the block on a device with zeros for its weights, and returns what it gives as `meta` tensors."""
        block, traits = self._blocks[index], self._traits[index]

        def on(target: torch.device, value: Any) -> Any:
            return mapped(value, lambda leaf: leaf.to(target, copy=True) if isinstance(leaf, Tensor) else leaf)

        tensors: dict[str, Tensor] = {}
        for name, tensor in named_tensors(block, tied_too=True).items():
            if device == _META:
                tensors[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device=_META)
            elif isinstance(tensor, nn.Parameter) or tensor.is_meta:
                tensors[name] = Absent.like(tensor, device)
            else:
                tensors[name] = on(device, tensor)
        own = on(device, side) if device == _META else mapped(side, lambda leaf: leaf)
        with (
            own_random_state(hidden.device),
            self._undoing(index + 1),
            caches_restored(list(block.modules())),
            substituted(block, tensors),
        ):
            result = call_real_block(block, on(device, hidden), own)
        shared = by_argument(own)
        written = [shared[argument][key] for argument, key in traits.writes]
        return outline((result if isinstance(result, Tensor) else tuple(result), written))
