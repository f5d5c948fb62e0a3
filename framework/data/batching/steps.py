"""Deals rows out to steps and micro-batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from framework.data.rows import Row
from framework.model.batch import IGNORE, Limits, MicroBatch
from framework.sizes import round_up

Dealt = Sequence[Row] | Sequence[list[Row]]  # a packed row is a list of documents


@dataclass(frozen=True)
class Step:
    batches: list[MicroBatch]
    tokens: int  # without padding
    pairs: int  # the sum of the documents' squared lengths, which attention costs


@dataclass(frozen=True)
class Batching:
    batch_size: int
    micro_batch_size: int
    length: int  # of the longest row
    multiple: int = 1  # lengths are padded to one, so that compiled kernels see few shapes
    documents: int | None = None  # the most in a row, if rows are packed
    longest: int | None = None  # of those

    @property
    def limits(self) -> Limits:
        rows = min(self.micro_batch_size, self.batch_size)
        # A row's padding goes to attention as documents too.
        documents = self.documents and self.documents + 1
        return Limits(math.ceil(self.batch_size / rows), rows, self.length, documents, self.longest)

    def steps(self, rows: Dealt, count: int, seed: int | None = None, start: int = 0) -> Iterator[Step]:
        """Rows `start` to `count` of one epoch after another. With a seed, each epoch has its own shuffle."""
        taken: list[list[Row]] = []
        for number in range(start, count):
            epoch, at = divmod(number, len(rows))
            if at == 0 or number == start:
                order = np.arange(len(rows))
                if seed is not None:
                    order = np.random.default_rng([seed, epoch]).permutation(len(rows))
            row = rows[order[at]]
            if not isinstance(row, list):
                row = [row] if row.has_targets else []  # an empty one still counts towards the step
            taken.append(row)
            if len(taken) == self.batch_size or number == count - 1:
                yield self._step(taken)
                taken = []

    def _step(self, rows: list[list[Row]]) -> Step:
        # Rows of like length go together, which saves padding and leaves the gradient as it is.
        rows, size = sorted(filter(None, rows), key=lambda row: -_length(row)), self.micro_batch_size
        batches = [self._padded(rows[start : start + size]) for start in range(0, len(rows), size)]
        lengths = [len(document.input_ids) for row in rows for document in row]
        return Step(batches, sum(lengths), sum(length**2 for length in lengths))

    def _padded(self, rows: list[list[Row]]) -> MicroBatch:
        shape = len(rows), min(round_up(_length(rows[0]), self.multiple), self.length)
        if self.documents and self.multiple > 1:
            # Packed rows are nearly full, so one shape costs little, and a short last step then compiles nothing.
            shape = self.limits.rows if self.batch_size % self.limits.rows == 0 else len(rows), self.length
        input_ids, labels, positions = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64), np.zeros(shape, int)
        lengths = np.array([*map(_length, rows), *[0] * (shape[0] - len(rows))])
        for at, row in enumerate(rows):
            start = 0
            for ids, targets in row:
                input_ids[at, start : start + len(ids)] = ids
                labels[at, start : start + len(ids)] = targets
                if start:
                    labels[at, start] = IGNORE  # or the document before it would have to predict it
                positions[at, start : start + len(ids)] = np.arange(len(ids))
                start += len(ids)
        past = np.arange(shape[1]) - lengths[:, None]
        positions = np.where(past < 0, positions, past % (self.longest or self.length))
        packed = torch.from_numpy(positions) if self.documents else None
        return MicroBatch(torch.tensor(input_ids), torch.tensor(labels), torch.tensor(past < 0), packed, self.longest)


def _length(row: list[Row]) -> int:
    return sum(len(document.input_ids) for document in row)
