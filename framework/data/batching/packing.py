"""Sequence packing: puts several whole documents in each row, so that little of it is padding."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from framework.data.batching.groups import Groups, Member
from framework.data.rows import Row, Rows
from framework.objectives.config import TEXT

_OPEN_ROWS = 256  # more of them fill rows a little better, and move documents further from their order


class Packed(Sequence[list[Row]]):
    """Packed rows, each a list of documents. They stay the same in every epoch.

    Packing is by best fit: each document goes to the open row in which it leaves the least space.
    """

    def __init__(
        self, rows: Sequence[Row] | Sequence[Member] | Groups, lengths: np.ndarray, order: np.ndarray, length: int
    ) -> None:
        """Packs the documents whose indexes are in `order` into rows of at most `length` tokens.

        A group is packed as one document is, so its sequences stay neighbours.
        """
        group_size = rows.size if isinstance(rows, Groups) else 1
        homes = np.empty(len(order), np.int64)  # the row that each document goes to
        count = 0  # of rows
        spaces: list[tuple[int, int]] = []  # what is left of each open row, and its number
        for at, size in enumerate(map(int, lengths[order])):
            best = bisect.bisect_left(spaces, (size, 0))
            space, home = spaces.pop(best) if best < len(spaces) else (length, count)  # or open a new row
            homes[at], count = home, max(count, home + 1)
            bisect.insort(spaces, (space - size, home))
            del spaces[:-_OPEN_ROWS]  # closes the fullest
        sizes = np.bincount(homes, minlength=count)
        self._rows = rows
        self._documents = order[np.argsort(homes, kind="stable")]
        self._starts = np.concatenate([[0], sizes.cumsum()])
        full = lengths[order].sum() / max(count * length, 1)
        unit = "pairs" if group_size == 2 else "documents"
        self.description = f"Packed {len(order):,} {unit} into {count:,} rows of {length:,} tokens, {full:.1%} full"
        self.most_documents = int(sizes.max(initial=0)) * group_size

    def __len__(self) -> int:
        return len(self._starts) - 1

    def sums(self, values: np.ndarray) -> np.ndarray:
        """Adds up, for each packed row, a value that each document or group has."""
        return np.add.reduceat(values[self._documents], self._starts[:-1]) if len(self) else values[:0]

    def __getitem__(self, index: Any) -> Any:
        start, stop = self._starts[index], self._starts[index + 1]
        packed: list[Any] = [self._rows[int(document)] for document in self._documents[start:stop]]
        return [member for group in packed for member in group] if isinstance(self._rows, Groups) else packed


def pack(rows: Rows, length: int, seed: int | None = None, first: int = 0) -> Packed:
    """Packs the documents that are learned into rows of at most `length` tokens. A seed shuffles them first.

    For pairs, `length` must have room for both sides of any one. `first` is as for `Groups`.
    """
    whole = rows if rows.kind == TEXT else Groups(rows, first)
    order = np.flatnonzero(whole.learned)
    if seed is not None:
        order = np.random.default_rng(seed).permutation(order)
    return Packed(whole, whole.lengths, order, length)
