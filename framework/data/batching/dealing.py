"""Turns a corpus into what `train.batch_size` counts: its rows, their groups or packed rows, mixed by their weights."""

import bisect
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from framework.data.batching.mixing import Mix
from framework.data.batching.packing import Packed, pack
from framework.data.batching.steps import Batching, Dealt, unpacked
from framework.data.corpus import Corpus
from framework.data.images.inputs import ImageInputs
from framework.data.rows import Rows
from framework.data.sections import SourceSection

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Deal:
    """A job's rows as `Batching.steps` takes them. A sequence's number is its place in the corpus."""

    rows: Dealt | Mix  # to train on. Its length is that of an epoch
    held_out: Dealt
    held_out_by_source: dict[str, Dealt]  # the same rows
    shape: Batching


def deal(
    corpus: Corpus, shape: Batching, packed_to: int | None, seed: int | None, images: ImageInputs | None = None
) -> Deal:
    """Deals out a corpus, whose unpacked rows have `shape`. To pack them, give data.seq_len as `packed_to`.

    `seed` shuffles the training documents before they are packed. A corpus with images needs `images`.
    """
    size = corpus.train.group_size
    length = packed_to and packed_to * size  # so that any group fits in one row
    packed: list[Packed] = []
    heaviest: list[tuple[float, Any]] = []  # of each part, the most image work in one of its rows, and that row

    def dealt(rows: Rows, section: SourceSection | None, seed: int | None = None) -> Dealt:
        own, first = (section.of(rows), section.start) if section else (rows, 0)
        part = pack(own, length, seed, first) if length else unpacked(own, first)
        if isinstance(part, Packed):
            packed.append(part)
            if rows is corpus.train and len(own):  # a plan may have no data
                log.info("%s%s", f"{section.name}: " if section else "", part.description)
        if images and len(part):
            heaviest.append(_heaviest(own, part))
        return part

    rows: Dealt | Mix
    if corpus.shares:
        sections = corpus.train_sections
        sources = [dealt(corpus.train, section, seed) for section in sections]
        # Weights are shares of the documents, so a source whose packed rows hold many needs fewer of those.
        passes = [section.passes(corpus.train) for section in sections]
        rows = Mix(sources, [len(source) * times for source, times in zip(sources, passes, strict=True)])
    else:
        rows = dealt(corpus.train, None, seed)
    by_source = {section.name: dealt(corpus.held_out, section) for section in corpus.held_out_sections}
    if length:
        documents = max(size, *(each.most_documents for each in packed))
        shape = replace(shape, length=length, documents=documents, longest=shape.length, group_size=1)
    if images:
        shape = shape.with_images(images, max(heaviest, key=lambda pair: pair[0])[1])
    return Deal(rows, _Chained(list(by_source.values())), by_source, shape)


def _heaviest(rows: Rows, dealt: Dealt) -> tuple[float, Any]:
    """Returns the most image work in a dealt row, and the documents of that row."""
    work = (rows.image_work * rows.learned).reshape(-1, rows.group_size).sum(1)
    work = dealt.sums(work) if isinstance(dealt, Packed) else work
    row = dealt[int(work.argmax())]
    return float(work.max()), row if isinstance(row, list) else [row]


class _Chained(Sequence[Any]):
    """The rows of several sequences, one sequence after the other."""

    def __init__(self, parts: list[Dealt]) -> None:
        self._parts, self._starts = parts, list(itertools.accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, at: Any) -> Any:
        at = range(len(self))[at]
        part = bisect.bisect_right(self._starts, at) - 1
        return self._parts[part][at - self._starts[part]]
