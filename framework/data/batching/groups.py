"""Deals out the sequences that an objective scores as wholes, in groups that are never parted.

A group is a chosen and a rejected sequence, or one sequence with its verdict or class.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from framework.data.rows import RowImages, Rows, images_of


class Member(NamedTuple):
    """A sequence of a group: its row, and what `Sequences` tells the objective about it."""

    input_ids: np.ndarray
    labels: np.ndarray
    number: int  # among the rows of its data set
    label: int | None  # its verdict or class
    images: RowImages | None = None


class Groups(Sequence[list[Member]]):
    """The groups of some rows. One that adds nothing to the loss is given as an empty list."""

    def __init__(self, rows: Rows, first: int = 0) -> None:
        """`first` is the number of the first row, where these are a part of a data set."""
        self._rows, self._first, self.size = rows, first, rows.group_size
        self.lengths = rows.lengths.reshape(-1, self.size).sum(1)
        self.learned = rows.learned[:: self.size]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, at: Any) -> Any:
        numbers = range(len(self._rows))[at * self.size :][: self.size]
        return [self._member(number) for number in numbers] if self.learned[at] else []

    def _member(self, number: int) -> Member:
        row, labels = self._rows[number], self._rows.labels
        label = None if labels is None else int(labels[number])
        return Member(row.input_ids, row.labels, self._first + number, label, images_of(row))
