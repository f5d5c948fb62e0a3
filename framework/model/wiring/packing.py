"""Lays a boundary's tensors one after another in bytes, so that they take one slot and one message.

A boundary's gradient has the same layout. The place of an integer tensor then means nothing.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from framework.errors import HeadraceError
from framework.sizes import round_up

ALIGNMENT = 64  # of each tensor, in bytes


class Spec(NamedTuple):
    """A tensor's shape and dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "Spec":
        return Spec(tuple(tensor.shape), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class SlotLayout:
    """The layout of one boundary for one micro-batch. A single tensor stays as it is."""

    def __init__(self, specs: Mapping[str, Spec]) -> None:
        self.specs = dict(specs)
        self._places: dict[str, slice] = {}
        size = 0
        for name, spec in specs.items():
            self._places[name] = slice(size, size + round_up(spec.nbytes, ALIGNMENT))
            size = self._places[name].stop
        self._is_bare = len(specs) == 1
        self.slot = next(iter(specs.values())) if self._is_bare else Spec((size,), torch.uint8)

    def view(self, packed: Tensor, name: str) -> Tensor:
        """Returns one of the tensors, with no copy."""
        if self._is_bare:
            return packed
        spec, start = self.specs[name], self._places[name].start
        return packed[start : start + spec.nbytes].view(spec.dtype).view(spec.shape)

    def views(self, packed: Tensor, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self.view(packed, name) for name in names}

    @torch.no_grad()
    def pack(self, values: Mapping[str, Tensor], rest: "tuple[SlotLayout, Tensor] | None" = None) -> Tensor:
        """Packs the values. Those that only pass through a layer come from `rest`, its boundary on the other side."""
        for name, value in values.items():
            if value.shape != self.specs[name].shape:  # a copy would broadcast
                raise HeadraceError(f"{name} has shape {list(value.shape)}, and not {list(self.specs[name].shape)}")
        if rest and (self._is_bare or rest[0]._is_bare):
            values = {**rest[0].views(rest[1], self.specs.keys() - values.keys()), **values}
        if self._is_bare:
            return next(iter(values.values())).detach()
        device = (rest[1] if rest else next(iter(values.values()))).device
        packed = torch.empty(self.slot.shape, dtype=torch.uint8, device=device)
        for name, value in values.items():
            self.view(packed, name).copy_(value)
        if rest:
            for target, source in self._runs(rest[0], [name for name in self.specs if name not in values]):
                packed[target].copy_(rest[1][source])
        return packed

    def _runs(self, other: "SlotLayout", names: Iterable[str]) -> list[tuple[slice, slice]]:
        """Returns the places of these tensors here and in `other`. Neighbours are joined, so one copy moves them."""
        runs: list[tuple[slice, slice]] = []
        for name in names:
            here, there = self._places[name], other._places[name]
            if runs and (runs[-1][0].stop, runs[-1][1].stop) == (here.start, there.start):
                before_here, before_there = runs.pop()
                here, there = slice(before_here.start, here.stop), slice(before_there.start, there.stop)
            runs.append((here, there))
        return runs
