"""Reads, tokenises and writes a source in one pass, holding only a few batches."""

import contextlib
import itertools
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta

import numpy as np

from framework.console import ProgressBar
from framework.data.config import DataConfig
from framework.data.encoder import Encoder
from framework.data.labels import MAX_CLASSES
from framework.data.reading.files import Seen
from framework.data.reading.formats import has_plain_text, read_examples
from framework.data.reading.shapes import PLAIN, Example, folded
from framework.data.reading.sources import Source
from framework.data.rows import Row, RowWriter, images_of
from framework.data.sequences import Encoded
from framework.data.tally import Note, Tally
from framework.data.workers import Batch, encoded
from framework.distributed.machine import cpu_quota
from framework.errors import HeadraceError, require
from framework.objectives.config import CLASSES, TEXT

_BATCH_CHARACTERS = 1 << 18
_BATCH_ROWS = 1024
_IMAGE_BATCH_ROWS, _IMAGE_BATCH_CHARACTERS = 64, 1 << 26  # which has room for images in base64
_QUIET_SECONDS = 2.0  # work that ends sooner shows no progress


def write_rows(source: Source, config: DataConfig, encoder: Encoder, writer: RowWriter, kind: str = TEXT) -> Tally:
    """Tokenises `source` into `writer`, and returns counts of what was kept, cut and dropped."""
    tally, seq_len = Tally(source.label, kind), encoder.seq_len
    shares = deque([0.0], maxlen=1)  # the latest share of the source that has been read
    labels: set[str] = set()  # fields that have dropped a row
    numbers: dict[str, int] = {}  # of the verdicts or classes, in the order of `tally.labels`

    def count_rows() -> int:
        with _tokenised(source, config, encoder, lambda share: None, Tally(source.label, kind)) as rows:
            return sum(1 for _ in rows)

    # The readers slice other sources, before anything is tokenised.
    is_sliced_here = not source.part.takes_all and has_plain_text(source, config, kind)
    start, stop = source.part.bounds(count_rows) if is_sliced_here else (0, None)
    with _progress() as show, _tokenised(source, config, encoder, shares.append, tally) as rows:
        for example, result in itertools.islice(rows, start, stop):
            _count(tally, example, result, seq_len)
            if example.dropped_by:
                labels.add(example.dropped_by)
            number = 0 if result.label is None else numbers.setdefault(result.label, len(numbers))
            for row, _ in result.sequences:
                writer.add(row, number, example.where)
                if encoder.expander:
                    encoder.expander.note_kept(row)
            show(shares[0], tally.tokens)
    if encoder.expander:
        tally.left_out_images = encoder.expander.left_out
    for name in sorted(labels & tally.unused.keys()):
        raise HeadraceError(
            f"{tally.unused[name]}: {name!r} is neither true nor false here, though in other rows it says not to "
            f"learn them. If it is a class and not a preference, give data.ignore=[{folded(name)}]."
        )
    _require_targets(tally, seq_len)
    return tally


@contextlib.contextmanager
def _tokenised(
    source: Source, config: DataConfig, encoder: Encoder, seen: Seen, tally: Tally
) -> Iterator[Iterator[tuple[Example, Encoded]]]:
    """Gives each row of a source with its example, and ends the worker processes afterwards."""
    batches = _batches(read_examples(source, config, seen, tally), has_images=encoder.expander is not None)
    results = encoded(encoder, batches, usable_cores())
    with contextlib.closing(results):
        yield _in_rows(results, encoder.seq_len, tally)


def _require_targets(tally: Tally, seq_len: int) -> None:
    require(tally.rows or tally.dropped, f"{tally.name} is empty")
    require(tally.rows, f"{tally.name} has no token to learn from: {'; '.join(tally.remarks)}")
    advice = f"Raise data.seq_len from {seq_len}." if tally.tokens_cut else "Chats need a reply, and rows two tokens."
    without = tally.notes[tally.no_target].count if tally.no_target in tally.notes else 0
    require(without < tally.rows, f"{tally.name} has no token to learn from. {advice}")


def usable_cores() -> int:
    """Counts the cores that this process may use."""
    # OMP_NUM_THREADS does not limit them, since the machine's other ranks are waiting for this one.
    return math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota()))


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[float, int], None]]:
    """Gives a function that shows the share done and the tokens so far."""
    bar = ProgressBar(sys.stderr, seconds_between_lines=10)  # not the log, since any rank may do the work
    start = 0.0

    def show(share: float, tokens: int) -> None:
        nonlocal start
        start = start or time.monotonic()  # once the tokenizer has loaded
        seconds = time.monotonic() - start
        if seconds < _QUIET_SECONDS:
            return
        left = f"  {timedelta(seconds=round(seconds * (1 - share) / share))} left" if 0 < share < 1 else ""
        share = min(share, 0.99)  # reading runs ahead of tokenising
        bar.show(share, f"tokenising {share:.0%}  {tokens:,} tokens{left}", seconds)

    try:
        yield show
    finally:
        bar.close(erase=True)


def _count(tally: Tally, example: Example, result: Encoded, seq_len: int) -> None:
    for note in result.notes:
        tally.note(note, example.where)
    for loss in result.losses:
        tally.note(loss, example.where, is_loss=True)
    for name in example.left_out:
        note = f"have a field {name!r}, which is not used. Alpaca rows take it as data.columns.input"
        tally.note(note, example.where, is_loss=True)
    tally.name_unused((*example.unused, *result.unused), example.where)
    if result.row is None:
        tally.dropped += 1
        return
    rows, lengths = zip(*result.sequences, strict=True)
    if max(lengths) > seq_len:
        tally.note(f"were cut short to data.seq_len={seq_len}", example.where)
    if tally.kind != CLASSES and not all(row.has_targets for row in rows):
        tally.note(tally.no_target, example.where)
    if example.shape.name not in tally.shapes:
        tally.shapes.append(example.shape.name)
    tally.stop_tokens += [token for token in result.stop_tokens if token not in tally.stop_tokens]
    tally.mid_turn_tokens += [token for token in result.mid_turn_tokens if token not in tally.mid_turn_tokens]
    tally.rows += 1
    kept = sum(len(row.input_ids) for row in rows)
    tally.tokens += kept
    tally.tokens_cut += sum(lengths) - kept
    tally.longest = max(tally.longest, *lengths)
    if images := images_of(result.row):
        tally.count_images([image.stop - image.start for image in images.images])
    if result.label is not None:
        tally.labels.setdefault(result.label, Note(0, example.where)).count += 1
        if len(tally.labels) > MAX_CLASSES:
            raise HeadraceError(
                f"{example.where}: there may be {MAX_CLASSES:,} classes, and {result.label!r} is one more. If another "
                "field holds the class, name it with data.columns.label."
            )


def _batches(examples: Iterable[Example], has_images: bool) -> Iterator[Batch]:
    batch, size = [], 0
    most_rows = _IMAGE_BATCH_ROWS if has_images else _BATCH_ROWS
    most_size = _IMAGE_BATCH_CHARACTERS if has_images else _BATCH_CHARACTERS
    for example in examples:
        batch.append(example)
        size += example.size
        if size >= most_size or len(batch) == most_rows:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _in_rows(
    results: Iterable[tuple[Example, Encoded]], seq_len: int, tally: Tally
) -> Iterator[tuple[Example, Encoded]]:
    """Joins the pieces of each plain text, and cuts it into rows. A last token that is alone could teach nothing."""
    rest = np.empty(0, np.int32)
    for example, result in results:
        if example.shape != PLAIN or result.row is None:
            yield example, result
            continue
        ids = np.concatenate([rest, result.row.input_ids])
        # Tokens that fill no whole row wait for the next piece, if there is one.
        end = len(ids) if example.fields["piece"].last else len(ids) - len(ids) % seq_len
        for start in range(0, end - 1, seq_len):
            window = ids[start : start + seq_len]
            yield example, Encoded(Row(window, window), len(window))
        tally.tokens_alone += end % seq_len == 1
        rest = ids[end:]
