"""Where each parameter lies in its bundle's flat buffers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from framework.sizes import round_up

ALIGNMENT = 64  # in elements. Compiled kernels and tensor cores want aligned addresses


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    start: int

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    @property
    def with_gap(self) -> slice:
        return slice(self.start, round_up(self.stop, ALIGNMENT))

    @property
    def decays(self) -> bool:
        return len(self.shape) >= 2


@dataclass(frozen=True)
class Layout:
    """The gaps between entries hold zeros, so a norm or an update may run over them."""

    dtype: torch.dtype
    trainable: bool
    entries: tuple[Entry, ...]

    @staticmethod
    def of(parameters: Mapping[str, Tensor]) -> "Layout":
        """The parameters must agree in dtype and trainability. Those that decay come first, to be updated at once."""
        entries: list[Entry] = []
        for name in sorted(parameters, key=lambda name: parameters[name].ndim < 2):
            start = round_up(entries[-1].stop, ALIGNMENT) if entries else 0
            entries.append(Entry(name, tuple(parameters[name].shape), start))
        first = parameters[entries[0].name]
        return Layout(first.dtype, first.requires_grad, tuple(entries))

    @property
    def count(self) -> int:
        return round_up(self.entries[-1].stop, ALIGNMENT)

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {entry.name: flat[entry.start : entry.stop].view(entry.shape) for entry in self.entries}
