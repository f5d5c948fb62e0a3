"""Tokenised rows, and their format on disk: one file of tokens, and an index with an entry for each row."""

import bisect
import hashlib
import itertools
import operator
import struct
from collections.abc import Sequence
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np

from framework.objectives.config import CLASSES, PAIRS, TEXT, VERDICTS

IGNORE = -100  # as in framework.model.batch, which would bring torch into every worker

# A row's labels follow its ids among the tokens, unless they are the same. `label` is its verdict or class.
ENTRY = np.dtype(
    [("start", "<i8"), ("hash", "<u8"), ("length", "<i4"), ("targets", "<i4"), ("has_labels", "?"), ("label", "<i2")]
)
TOKEN = np.dtype("<i4")
_ENTRY = struct.Struct("<q8sii?h")  # the same layout as ENTRY


class Row(NamedTuple):
    """One sequence of token ids, with a label for each. A label of `IGNORE` is left out of the loss."""

    input_ids: np.ndarray
    labels: np.ndarray  # unshifted

    @property
    def has_targets(self) -> bool:
        """Whether the row adds to the loss. Its first label never does, since no token comes before it."""
        return bool((self.labels[1:] != IGNORE).any())


class Rows(Sequence[Row]):
    """A sequence of rows over an index and its tokens. A row's tokens are read only when it is asked for.

    Of pairs, row 2k is the chosen sequence and row 2k + 1 the rejected one.
    """

    def __init__(self, index: np.ndarray, tokens: "np.ndarray | _JoinedTokens", kind: str = TEXT) -> None:
        self._index, self._tokens, self.kind = index, tokens, kind
        self.group_size = 2 if kind == PAIRS else 1  # how many neighbouring rows belong together
        self.unit = "pairs" if kind == PAIRS else "rows"  # what messages call the groups
        self.lengths = index["length"].astype(np.int64)
        self.targets = index["targets"]  # how many each row has
        self.labels = index["label"] if kind in (VERDICTS, CLASSES) else None  # each row's verdict or class

    @staticmethod
    def empty(kind: str = TEXT) -> "Rows":
        return Rows(np.empty(0, ENTRY), np.empty(0, TOKEN), kind)

    @staticmethod
    def joined(parts: Sequence["Rows"], kind: str) -> "Rows":
        """Returns the rows of all the parts, in order. Their tokens stay where they are."""
        if len(parts) < 2:
            return parts[0] if parts else Rows.empty(kind)
        tokens = _JoinedTokens([part._tokens for part in parts])
        index = np.concatenate([part._index for part in parts])
        index["start"] += np.repeat(tokens.starts[:-1], [len(part) for part in parts])
        return Rows(index, tokens, kind)

    @cached_property
    def learned(self) -> np.ndarray:
        """Whether each row adds to the loss. That takes a class, or targets in every row of its group."""
        has_terms = self.lengths > 0 if self.kind == CLASSES else self.targets > 0
        return has_terms.reshape(-1, self.group_size).all(1).repeat(self.group_size)

    @cached_property
    def digest(self) -> str:
        """A hash of the rows and their order, by which ranks and resumed runs compare their data."""
        labels = b"" if self.labels is None else self.labels.tobytes()
        return hashlib.blake2b(self._index["hash"].tobytes() + labels).hexdigest()

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return Rows(self._index[at], self._tokens, self.kind)
        start, _, length, _, has_labels, _ = self._index[operator.index(at)].item()
        labels = start + length * has_labels
        return Row(self._tokens[start : start + length].copy(), self._tokens[labels : labels + length].copy())

    def relabelled(self, numbers: Sequence[int]) -> "Rows":
        """Returns these rows with `numbers[n]` in place of each verdict or class n."""
        index = self._index.copy()
        index["label"] = np.array(numbers)[index["label"]]
        return Rows(index, self._tokens, self.kind)

    def split(self, count: int) -> tuple["Rows", "Rows"]:
        """Holds out `count` groups that are learned, and returns the remaining rows and theirs."""
        size = self.group_size
        candidates = np.flatnonzero(self.learned[::size])
        # They are chosen by the hash of their tokens, so that equal groups stay together.
        hashes = self._group_hashes()
        by_hash = np.argsort(hashes[candidates], kind="stable")
        is_held = np.zeros(len(hashes), bool)
        is_held[candidates[by_hash[:count]]] = True
        is_held = is_held.repeat(size)
        return Rows(self._index[~is_held], self._tokens, self.kind), Rows(self._index[is_held], self._tokens, self.kind)

    def without(self, others: Sequence["Rows"]) -> "Rows":
        """Returns these rows, less each group that has the same tokens as one of the others'."""
        is_copy = np.isin(self._group_hashes(), np.concatenate([other._group_hashes() for other in others]))
        return Rows(self._index[~is_copy.repeat(self.group_size)], self._tokens, self.kind) if is_copy.any() else self

    def _group_hashes(self) -> np.ndarray:
        return self._index["hash"].reshape(-1, self.group_size).sum(1, dtype=np.uint64)


class _JoinedTokens:
    """Several memory-mapped files of tokens, read as if they were one. A slice must lie within one of them."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts, self.starts = parts, list(itertools.accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, span: slice) -> np.ndarray:
        part = bisect.bisect_right(self.starts, span.start, hi=len(self._parts)) - 1
        return self._parts[part][span.start - self.starts[part] : span.stop - self.starts[part]]


class RowWriter:
    """Appends rows to the two files that `Rows` reads."""

    def __init__(self, index: IO[bytes], tokens: IO[bytes]) -> None:
        self._index, self._tokens, self._start = index, tokens, 0

    def add(self, row: Row, label: int = 0) -> None:
        ids, labels = (part.astype(TOKEN, copy=False).tobytes() for part in row)
        stored = ids if ids == labels else ids + labels
        hashed = hashlib.sha256(ids + labels).digest()[:8]
        targets = np.count_nonzero(row.labels[1:] != IGNORE)
        self._index.write(_ENTRY.pack(self._start, hashed, len(row.input_ids), targets, ids != labels, label))
        self._tokens.write(stored)
        self._start += len(stored) // TOKEN.itemsize
