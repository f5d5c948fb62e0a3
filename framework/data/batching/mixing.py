"""Draws rows from several sources, each at its own share.

    weights 3 and 1:   a a b a | a a b a | a a b a | ...

Each source is an endless stream of passes over its rows, and every pass has its own shuffle. The streams take turns in
a fixed pattern, and not by chance, so the shares hold within a single step. The pattern is the Sainte-Laguë method's:
a source's row k is due at the time (k + 1/2) / share, and rows are taken in the order in which they are due.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

_HALF = Fraction(1, 2)


class Mix:
    """An endless order of several sources' rows. Its length is that of an epoch."""

    def __init__(self, sources: Sequence[Sequence[Any]], per_epoch: Sequence[Fraction]) -> None:
        """`per_epoch` is how many rows an epoch takes from each source, on average."""
        self._sources, total = sources, sum(per_epoch)
        self._shares = [count / total for count in per_epoch]
        self._length = max(round(total), 1)

    def __len__(self) -> int:
        return self._length

    @property
    def rows_to_see_all(self) -> int:
        """How many rows are drawn until each has come at least once."""
        end = max(self._due(at, len(source) - 1) for at, source in enumerate(self._sources))
        return sum(math.floor(end * share + _HALF) for share in self._shares)

    def drawn(self, seed: int | None, start: int) -> Iterator[Any]:
        """Yields the rows from number `start` on. Without a seed, each source keeps its own order."""
        # No source lags further behind its share than this, so only a few turns have to be replayed.
        taken = [max(math.floor((start - len(self._shares)) * share) - 1, 0) for share in self._shares]
        streams = [
            passes_over(source, None if seed is None else [seed, at], count)
            for at, (source, count) in enumerate(zip(self._sources, taken, strict=True))
        ]
        turns = heapq.merge(*(self._turns(at, count) for at, count in enumerate(taken)))
        return itertools.islice((next(streams[at]) for _, at in turns), start - sum(taken), None)

    def _turns(self, source: int, first: int) -> Iterator[tuple[Fraction, int]]:
        return ((self._due(source, row), source) for row in itertools.count(first))

    def _due(self, source: int, row: int) -> Fraction:
        return (row + _HALF) / self._shares[source]


def passes_over(rows: Sequence[Any], seed: list[int] | None, start: int) -> Iterator[Any]:
    """Yields the rows again and again, from number `start` on. With a seed, each pass has its own shuffle."""
    first, at = divmod(start, len(rows))
    for number in itertools.count(first):
        order = np.arange(len(rows)) if seed is None else np.random.default_rng([*seed, number]).permutation(len(rows))
        yield from (rows[index] for index in order[at:])
        at = 0
