"""Tokenised rows, and their format on disk: one file of tokens, and an index with an entry for each row."""

import hashlib
import operator
import struct
from collections.abc import Sequence
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np

IGNORE = -100  # as in framework.model.batch, which would bring torch into every worker

# A row's labels follow its ids among the tokens, unless they are the same.
ENTRY = np.dtype([("start", "<i8"), ("hash", "<u8"), ("length", "<i4"), ("targets", "<i4"), ("has_labels", "?")])
TOKEN = np.dtype("<i4")
_ENTRY = struct.Struct("<q8sii?")  # the same layout as ENTRY


class Row(NamedTuple):
    """One sequence of token ids, with a label for each. A label of `IGNORE` is left out of the loss."""

    input_ids: np.ndarray
    labels: np.ndarray  # unshifted

    @property
    def has_targets(self) -> bool:
        """Whether the row adds to the loss. Its first label never does, since no token comes before it."""
        return bool((self.labels[1:] != IGNORE).any())


class Rows(Sequence[Row]):
    """A sequence of rows over an index and its tokens. A row's tokens are read only when it is asked for."""

    def __init__(self, index: np.ndarray, tokens: np.ndarray) -> None:
        self._index, self._tokens = index, tokens
        self.lengths = index["length"].astype(np.int64)
        self.targets = index["targets"]  # how many each row has
        self.learned = self.targets > 0  # whether each row has any

    @staticmethod
    def empty() -> "Rows":
        return Rows(np.empty(0, ENTRY), np.empty(0, TOKEN))

    @cached_property
    def digest(self) -> str:
        """A hash of the rows and their order, by which ranks and resumed runs compare their data."""
        return hashlib.blake2b(self._index["hash"].tobytes()).hexdigest()

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return Rows(self._index[at], self._tokens)
        start, _, length, _, has_labels = self._index[operator.index(at)].item()
        labels = start + length * has_labels
        return Row(self._tokens[start : start + length].copy(), self._tokens[labels : labels + length].copy())

    def split(self, count: int) -> tuple["Rows", "Rows"]:
        """Holds out `count` rows that have targets, and returns the remaining rows and those."""
        candidates = np.flatnonzero(self.learned)
        chosen = np.zeros(len(self), bool)
        # They are chosen by the hash of their content, so that equal rows stay together.
        by_hash = np.argsort(self._index["hash"][candidates], kind="stable")
        chosen[candidates[by_hash[:count]]] = True
        return Rows(self._index[~chosen], self._tokens), Rows(self._index[chosen], self._tokens)


class RowWriter:
    """Appends rows to the two files that `Rows` reads."""

    def __init__(self, index: IO[bytes], tokens: IO[bytes]) -> None:
        self._index, self._tokens, self._start = index, tokens, 0

    def add(self, row: Row) -> None:
        ids, labels = (part.astype(TOKEN, copy=False).tobytes() for part in row)
        stored = ids if ids == labels else ids + labels
        hashed = hashlib.sha256(ids + labels).digest()[:8]
        targets = np.count_nonzero(row.labels[1:] != IGNORE)
        self._index.write(_ENTRY.pack(self._start, hashed, len(row.input_ids), targets, ids != labels))
        self._tokens.write(stored)
        self._start += len(stored) // TOKEN.itemsize
