"""Where each parameter lies in its bundle's flat buffers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from framework.plan.passes.matrices import deal
from framework.plan.profile import ALIGNMENT, shard_length
from framework.sizes import round_up


@dataclass(frozen=True)
class Entry:
    """Where one parameter, or a shard's part of it, lies in a flat buffer, in elements."""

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
        """The elements of the flattened parameter that this entry holds."""
        return slice(self.skipped, self.skipped + self.stop - self.start)

    @property
    def with_gap(self) -> slice:
        """The span, with the padding up to the next entry."""
        return slice(self.start, round_up(self.stop, ALIGNMENT))

    @property
    def decays(self) -> bool:
        """Whether weight decay applies by default: to matrices, and not to biases or norms."""
        return len(self.shape) >= 2


@dataclass(frozen=True)
class Layout:
    """The places of a bundle's parameters in a flat buffer, or in one shard of it.

    The gaps between entries hold zeros, so a norm or an update may run over them.
    """

    dtype: torch.dtype
    trainable: bool
    entries: tuple[Entry, ...]
    count: int  # of elements, with the gaps
    first: int = 0  # where a shard starts in the whole

    @staticmethod
    def of(parameters: Mapping[str, Tensor]) -> "Layout":
        """Lays out parameters that agree in dtype and trainability.

        Those that decay come first, so that one call can update them all.
        """
        entries: list[Entry] = []
        for name in sorted(parameters, key=lambda name: parameters[name].ndim < 2):
            start = round_up(entries[-1].stop, ALIGNMENT) if entries else 0
            entries.append(Entry(name, tuple(parameters[name].shape), start, start + parameters[name].numel()))
        first = parameters[entries[0].name]
        return Layout(first.dtype, first.requires_grad, tuple(entries), round_up(entries[-1].stop, ALIGNMENT))

    def uncut(self, shards: int) -> "Layout":
        """Returns the parameters laid out so that each lies within one of `shards` equal shards.

        All shards are as long as the fullest, and the rest of the others is never read.
        """
        sizes = [round_up(entry.stop - entry.start, ALIGNMENT) for entry in self.entries]
        hands = deal(sizes, shards)
        length = max(sum(sizes[index] for index in hand) for hand in hands)
        entries = list(self.entries)
        for shard, hand in enumerate(hands):
            start = shard * length
            for index in hand:
                entry = entries[index]
                entries[index] = replace(entry, start=start, stop=start + entry.stop - entry.start)
                start += sizes[index]
        return replace(self, entries=tuple(entries), count=shards * length)

    def shard(self, index: int, shards: int) -> "Layout":
        """Returns the layout of one of several equal shards. It may hold a part of a parameter, or nothing."""
        length = shard_length(self.count, shards)
        low = index * length
        entries = []
        for entry in self.entries:
            overlaps = entry.start < low + length and entry.stop > low
            if overlaps or shards == 1:
                start, stop = max(entry.start - low, 0), min(entry.stop - low, length)
                entries.append(Entry(entry.name, entry.shape, start, stop, skipped=max(low - entry.start, 0)))
        return Layout(self.dtype, self.trainable, tuple(entries), length, low)

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Returns each parameter as a view of a whole bundle's flat buffer."""
        return {entry.name: flat[entry.start : entry.stop].view(entry.shape) for entry in self.entries}
