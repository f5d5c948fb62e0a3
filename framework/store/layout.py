"""Where each parameter lies in its bundle's flat buffers."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from framework.plan.profile import ALIGNMENT, shard_length
from framework.sizes import round_up


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]  # of the whole parameter
    start: int
    stop: int
    skipped: int = 0  # the elements that lie in earlier shards

    @property
    def span(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def in_whole(self) -> slice:
        """Of the flattened parameter."""
        return slice(self.skipped, self.skipped + self.stop - self.start)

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
    count: int
    first: int = 0  # where a shard starts in the whole

    @staticmethod
    def of(parameters: Mapping[str, Tensor]) -> "Layout":
        """The parameters must agree in dtype and trainability. Those that decay come first, to be updated at once."""
        entries: list[Entry] = []
        for name in sorted(parameters, key=lambda name: parameters[name].ndim < 2):
            start = round_up(entries[-1].stop, ALIGNMENT) if entries else 0
            entries.append(Entry(name, tuple(parameters[name].shape), start, start + parameters[name].numel()))
        first = parameters[entries[0].name]
        return Layout(first.dtype, first.requires_grad, tuple(entries), round_up(entries[-1].stop, ALIGNMENT))

    def shard(self, index: int, shards: int) -> "Layout":
        """One of several equal lengths of the buffers. It may hold a part of a parameter, or nothing."""
        length = shard_length(self.count, shards)
        low = index * length
        entries = (
            Entry(e.name, e.shape, max(e.start - low, 0), min(e.stop - low, length), max(low - e.start, 0))
            for e in self.entries
            if shards == 1 or (e.start < low + length and e.stop > low)
        )
        return Layout(self.dtype, self.trainable, tuple(entries), length, low)

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Of a whole bundle."""
        return {entry.name: flat[entry.start : entry.stop].view(entry.shape) for entry in self.entries}
