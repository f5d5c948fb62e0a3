"""Shuffles rows, groups them into optimizer steps, and pads each step's rows into micro-batches."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from framework.data.batching.groups import Groups, Member
from framework.data.batching.mixing import Mix, passes_over
from framework.data.images.inputs import ImageInputs
from framework.data.rows import Row, Rows
from framework.model.batch import IGNORE, Limits, MicroBatch, Sequences
from framework.objectives.config import TEXT
from framework.sizes import round_up

Document = Row | Member
# What `batch_size` counts: rows, groups, or packed rows. The last two are lists of documents.
Dealt = Sequence[Row] | Sequence[list[Row]] | Sequence[list[Member]]


def unpacked(rows: Rows, first: int = 0) -> Dealt:
    """Returns rows as they are dealt out without packing: one at a time, or in their groups."""
    return rows if rows.kind == TEXT else Groups(rows, first)


def rows_to_see_all(rows: Dealt | Mix) -> int:
    """Counts the rows that a run takes until it has seen each. A mix may need more than an epoch for that."""
    return rows.rows_to_see_all if isinstance(rows, Mix) else len(rows)


@dataclass(frozen=True)
class Step:
    """The micro-batches of one optimizer step, and its size for the metrics."""

    batches: list[MicroBatch]
    tokens: int  # without padding
    pairs: int  # the sum of the documents' squared lengths, which attention's cost is proportional to


@dataclass(frozen=True)
class Batching:
    """The sizes by which a job's rows are cut into steps and micro-batches."""

    batch_size: int
    micro_batch_size: int
    length: int  # of the longest row
    multiple: int = 1  # lengths are padded to a multiple of this, so that compiled kernels see few shapes
    documents: int | None = None  # the most in a row, if rows are packed
    longest: int | None = None  # the length of the longest document, if rows are packed
    group_size: int = 1  # how many rows each one that the sizes count takes: 2 for pairs, unless they are packed
    images: ImageInputs | None = field(default=None, repr=False, compare=False)  # if the data has any
    most_images: MicroBatch | None = field(default=None, repr=False, compare=False)  # for `Limits.with_images`

    @property
    def rows(self) -> int:
        """The most rows in a step."""
        return self.batch_size * self.group_size

    @property
    def limits(self) -> Limits:
        """The largest step that these sizes allow, which memory is planned for."""
        size = min(self.micro_batch_size, self.batch_size)
        # A row's padding goes to attention as documents too.
        documents = self.documents and self.documents + 1
        sizes = math.ceil(self.batch_size / size), size * self.group_size, self.length, documents, self.longest
        return Limits(*sizes, with_images=self.most_images)

    def with_images(self, images: ImageInputs, heaviest: Sequence[Document]) -> "Batching":
        """Returns a batching that adds rows' images. `heaviest` is the dealt row whose images are the most work."""
        alone = replace(self, batch_size=1, micro_batch_size=1)
        (rows,) = alone._micro_batches([heaviest])
        return replace(self, images=images, most_images=images.added_to(alone._padded(rows), rows))

    def steps(
        self, rows: Dealt | Mix, count: int, seed: int | None = None, start: int = 0, share: tuple[int, int] = (0, 1)
    ) -> Iterator[Step]:
        """Yields the steps that cover rows `start` up to `count`, which are numbered on through all epochs.

        With a seed, each epoch has its own shuffle. A resumed run passes the number of rows so far as `start`.
        A group counts as one row. `share` is this rank's replica and the number of replicas: only the micro-batches
        that it runs get their images.
        """
        dealt = map(self._micro_batches, self._taken(rows, count, seed, start))
        if self.images is None:
            return (_step(each, list(map(self._padded, each))) for each in dealt)
        late, early = itertools.tee(dealt)
        padded = ([(self._padded(own), own) for own in each] for each in early)
        replica, replicas = share
        return map(_step, late, self.images.ahead(padded, slice(replica, None, replicas)))

    def _taken(self, rows: Dealt | Mix, count: int, seed: int | None, start: int) -> Iterator[list[Sequence[Document]]]:
        """Yields what each step takes."""
        rows = unpacked(rows) if isinstance(rows, Rows) else rows
        if isinstance(rows, Mix):
            drawn = rows.drawn(seed, start)
        else:
            drawn = passes_over(rows, None if seed is None else [seed], start)
        taken: list[Sequence[Document]] = []
        for number, row in zip(range(start, count), drawn, strict=False):
            if not isinstance(row, list):
                row = [row] if row.has_targets else []  # an empty one still counts towards the step
            taken.append(row)
            if len(taken) == self.batch_size or number == count - 1:
                yield taken
                taken = []

    def _micro_batches(self, taken: list[Sequence[Document]]) -> list[list[Sequence[Document]]]:
        """Returns the rows of each of a step's micro-batches."""
        # A group's sequences each get a row, unless they are packed.
        groups = [[each] if self.documents else [[document] for document in each] for each in taken if each]
        assert all(len(group) == self.group_size for group in groups), "group_size must be that of the rows"
        # Rows of like length go together, which saves padding and leaves the gradient as it is.
        groups.sort(key=lambda group: max(map(_length, group)), reverse=True)
        rows: list[Sequence[Document]] = [row for group in groups for row in group]
        size = self.micro_batch_size * self.group_size
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _padded(self, rows: list[Sequence[Document]]) -> MicroBatch:
        """Pads rows on the right into one micro-batch."""
        shape = len(rows), min(round_up(max(map(_length, rows)), self.multiple), self.length)
        if self.documents and self.multiple > 1:
            # Packed rows are nearly full, so one shape costs little, and a short last step then compiles nothing.
            divides_evenly = self.batch_size % self.limits.rows == 0
            shape = (self.limits.rows if divides_evenly else len(rows)), self.length
        input_ids = np.zeros(shape, np.int64)
        labels = np.full(shape, IGNORE, np.int64)
        positions = np.zeros(shape, int)
        empty_rows = shape[0] - len(rows)
        lengths = np.array([_length(row) for row in rows] + [0] * empty_rows)
        for at, row in enumerate(rows):
            start = 0
            for ids, targets, *_ in row:
                input_ids[at, start : start + len(ids)] = ids
                labels[at, start : start + len(ids)] = targets
                if start:
                    labels[at, start] = IGNORE  # or the document before it would have to predict it
                positions[at, start : start + len(ids)] = np.arange(len(ids))
                start += len(ids)
        past = np.arange(shape[1]) - lengths[:, None]  # how far each token lies past its row's end
        is_real = past < 0
        # Padding is numbered like further documents, of which none is longer than the longest real one.
        positions = np.where(is_real, positions, past % (self.longest or self.length))
        packed = torch.from_numpy(positions) if self.documents else None
        tokens = torch.tensor(input_ids), torch.tensor(labels), torch.tensor(is_real)
        return MicroBatch(*tokens, packed, self.longest, sequences=_sequences(rows, is_real))


def _step(rows: list[list[Sequence[Document]]], batches: list[MicroBatch]) -> Step:
    lengths = [len(document.input_ids) for own in rows for row in own for document in row]
    return Step(batches, sum(lengths), sum(length**2 for length in lengths))


def _sequences(rows: list[Sequence[Document]], is_real: np.ndarray) -> Sequences | None:
    """Tells the objective where a micro-batch's sequences are, if its rows are of a kind that has them."""
    members = [document for row in rows for document in row if isinstance(document, Member)]
    if not members:
        return None
    of_token = np.full(is_real.shape, -1, np.int64)
    of_token[is_real] = np.arange(len(members)).repeat([len(member.input_ids) for member in members])
    numbers = torch.tensor([member.number for member in members])
    labels = None if members[0].label is None else torch.tensor([member.label for member in members])
    return Sequences(torch.from_numpy(of_token), numbers, labels)


def _length(row: Sequence[Document]) -> int:
    return sum(len(document.input_ids) for document in row)
