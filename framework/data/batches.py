"""Deals rows out to steps and micro-batches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from framework.data.rows import Row
from framework.model.batch import IGNORE, Limits, MicroBatch
from framework.sizes import round_up


@dataclass(frozen=True)
class Step:
    batches: list[MicroBatch]
    tokens: int  # without padding
    pairs: int  # the sum of the rows' squared lengths, which attention costs


@dataclass(frozen=True)
class Batching:
    batch_size: int
    micro_batch_size: int
    length: int  # of the longest row
    multiple: int = 1  # lengths are padded to one, so that compiled kernels see few shapes

    @property
    def limits(self) -> Limits:
        rows = min(self.micro_batch_size, self.batch_size)
        return Limits(math.ceil(self.batch_size / rows), rows, self.length)

    def steps(self, rows: Sequence[Row], count: int, seed: int | None = None) -> Iterator[Step]:
        """The first `count` rows of one epoch after another. With a seed, each epoch has its own shuffle."""
        taken: list[Row] = []
        for position in range(count):
            epoch, at = divmod(position, len(rows))
            if at == 0:
                order = (
                    np.arange(len(rows))
                    if seed is None
                    else np.random.default_rng([seed, epoch]).permutation(len(rows))
                )
            taken.append(rows[order[at]])
            if len(taken) == self.batch_size or position == count - 1:
                yield self._step(taken)
                taken = []

    def _step(self, rows: list[Row]) -> Step:
        # Rows of like length go together, which saves padding and leaves the gradient as it is.
        rows = sorted((row for row in rows if row.has_targets), key=lambda row: -len(row.input_ids))
        size = self.micro_batch_size
        batches = [self._padded(rows[start : start + size]) for start in range(0, len(rows), size)]
        lengths = [len(row.input_ids) for row in rows]
        return Step(batches, sum(lengths), sum(length**2 for length in lengths))

    def _padded(self, rows: list[Row]) -> MicroBatch:
        length = min(round_up(len(rows[0].input_ids), self.multiple), self.length)
        input_ids, labels = np.zeros((len(rows), length), np.int64), np.full((len(rows), length), IGNORE, np.int64)
        for at, row in enumerate(rows):
            input_ids[at, : len(row.input_ids)] = row.input_ids
            labels[at, : len(row.labels)] = row.labels
        return MicroBatch(torch.from_numpy(input_ids), torch.from_numpy(labels))
