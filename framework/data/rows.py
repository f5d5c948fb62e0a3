"""Tokenised rows, and their format on disk: one file of tokens, and an index with an entry for each row."""

import bisect
import hashlib
import itertools
import json
import operator
import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import IO, Any, NamedTuple

import numpy as np

from framework.objectives.config import CLASSES, PAIRS, TEXT, VERDICTS

IGNORE = -100  # as in framework.model.batch, which would bring torch into every worker

# A row's labels follow its ids among the tokens, unless they are the same. `label` is its verdict or class.
# A row with images goes on with a record of them, which takes the room of `record` tokens.
ENTRY = np.dtype(
    [
        *(("start", "<i8"), ("hash", "<u8"), ("length", "<i4"), ("targets", "<i4"), ("has_labels", "?")),
        *(("label", "<i2"), ("record", "<i4"), ("image_work", "<f4")),
    ]
)
TOKEN = np.dtype("<i4")
_ENTRY = struct.Struct("<q8sii?hif")  # the same layout as ENTRY


class Row(NamedTuple):
    """One sequence of token ids, with a label for each. A label of `IGNORE` is left out of the loss."""

    input_ids: np.ndarray
    labels: np.ndarray  # unshifted

    @property
    def has_targets(self) -> bool:
        """Whether the row adds to the loss. Its first label never does, since no token comes before it."""
        return bool((self.labels[1:] != IGNORE).any())


class StoredImage(NamedTuple):
    """What a row keeps of an image: where it is, and how to tell that it has not changed."""

    path: str | None
    content: bytes | memoryview  # the file's bytes, if it has no path
    digest: str  # of the file's bytes
    stamp: list[int]  # the file's size and times
    width: int
    height: int
    start: int = 0  # of its tokens in the row
    stop: int = 0


class RowImages(NamedTuple):
    """A row's images, and the text that the model's processor takes with them."""

    text: str  # with one token for each image
    images: tuple[StoredImage, ...]
    work: int  # how many values the processor makes of them
    where: str = ""  # the row's file and line

    def packed(self) -> bytes:
        """Returns a line of JSON, and then the embedded images."""
        images = [image._replace(content=b"") for image in self.images]
        sizes = [len(image.content) for image in self.images]
        line = json.dumps([self._replace(images=tuple(images)), sizes], default=lambda content: "").encode()
        return b"".join([struct.pack("<i", len(line)), line, *(image.content for image in self.images)])

    @staticmethod
    def unpacked(record: np.ndarray) -> "RowImages":
        """Reads what `packed` gave. Embedded images stay on disk until they are used."""
        rest = record[1:].view(np.uint8).data
        (text, images, work, where), sizes = json.loads(bytes(rest[: record[0]]))
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=int(record[0])))
        stored = (StoredImage(*each)._replace(content=rest[a:b]) for each, (a, b) in zip(images, edges, strict=True))
        return RowImages(text, tuple(stored), work, where)


class ImageRow(Row):
    """A row that has images."""

    images: RowImages

    @staticmethod
    def of(input_ids: np.ndarray, labels: np.ndarray, images: RowImages | None) -> Row:
        """Returns a row with these images, or a plain one if there are none."""
        if images is None:
            return Row(input_ids, labels)
        row = ImageRow(input_ids, labels)
        row.images = images
        return row


def images_of(document: Any) -> RowImages | None:
    """Returns the images of a row or of a group's member, or None if it has none."""
    return getattr(document, "images", None)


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
        self.image_work = index["image_work"]  # each row's `RowImages.work`, or 0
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
        start, _, length, _, has_labels, _, record, _ = self._index[operator.index(at)].item()
        labels = start + length * has_labels
        end = labels + length
        images = RowImages.unpacked(self._tokens[end : end + record]) if record else None
        return ImageRow.of(self._tokens[start : start + length].copy(), self._tokens[labels:end].copy(), images)

    def images(self) -> Iterator[StoredImage]:
        """Yields the images of all the rows."""
        for at in np.flatnonzero(self._index["record"]):
            yield from self[at].images.images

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

    def add(self, row: Row, label: int = 0, where: str = "") -> None:
        ids, labels = (part.astype(TOKEN, copy=False).tobytes() for part in row)
        stored = ids if ids == labels else ids + labels
        record, digests, work = b"", "", 0
        if images := images_of(row):
            record = images._replace(where=where).packed()
            record += bytes(-len(record) % TOKEN.itemsize)
            digests, work = "".join(image.digest for image in images.images), images.work
        hashed = hashlib.sha256(ids + labels + digests.encode()).digest()[:8]
        targets = np.count_nonzero(row.labels[1:] != IGNORE)
        of_text = self._start, hashed, len(row.input_ids), targets, ids != labels, label
        self._index.write(_ENTRY.pack(*of_text, len(record) // TOKEN.itemsize, work))
        self._tokens.write(stored + record)
        self._start += len(stored + record) // TOKEN.itemsize
