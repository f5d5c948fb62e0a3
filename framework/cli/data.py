"""`headrace data`: shows the tokens that a job would learn, without loading its weights."""

import logging
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.text import Text

from framework.console import write_line
from framework.data.corpus import Corpus, row_limit
from framework.data.labels import VERDICT_NAMES
from framework.data.reading.shapes import SIDES
from framework.data.rows import Rows
from framework.data.tally import Tally
from framework.errors import require
from framework.job.base_model import open_base
from framework.job.config import Config
from framework.job.prepare import corpus_for
from framework.objectives.config import CLASSES, PAIRS, TEXT
from framework.report.printable import printable
from framework.report.samples import describe_lengths, describe_row
from framework.sizes import count_of

_SAMPLES = 3
_LABELS = 20  # the most classes whose counts are shown


def show_data(config: Config, samples: int | None = None) -> None:
    """Tokenises the job's data, and prints a few rows and a summary. Training later finds the rows in the cache."""
    console, encoding = Console(soft_wrap=True), sys.stdout.encoding
    for line in _lines(config, _SAMPLES if samples is None else samples):
        with console.capture() as captured:
            console.print(line, end="")
        # Characters that the terminal's encoding lacks are shown as escapes.
        encoded = captured.get().encode(encoding, "backslashreplace")
        write_line(sys.stdout, encoded.decode(encoding))


def _lines(config: Config, samples: int) -> Iterator[Text]:
    require(config.data.train, "Give data.train: a file, a folder, a glob or a hub data set")
    require(samples >= 0, f"--samples is {samples}, but must be 0 or more")
    base = open_base(config, torch.float32)
    model, tokenizer = base.model, base.tokenizer
    seq_len = row_limit(config.data, model)
    # The summary says all that these would log, but for a mix's warnings.
    tally_log, sections_log = logging.getLogger("framework.data.tally"), logging.getLogger("framework.data.sections")
    tally_log.disabled = True
    sections_log.setLevel(logging.WARNING)
    try:
        corpus = corpus_for(base)
    finally:
        tally_log.disabled = False
        sections_log.setLevel(logging.NOTSET)
    decoder, labels = tokenizer.for_export(), corpus.classes or VERDICT_NAMES
    sides = (
        ("Training", corpus.train, corpus.train_sections, samples),
        ("Held-out", corpus.held_out, corpus.held_out_sections, min(samples, 1)),
    )
    for title, rows, sections, count in sides:
        for section in sections:
            source = f"{section.name}: " if len(sections) > 1 else ""
            yield from _samples(f"{source}{title}", section.of(rows), count, labels, decoder)
    yield from (Text(printable(line)) for line in _summary(corpus, seq_len, decoder))


def _samples(title: str, rows: Rows, count: int, labels: tuple[str, ...], decoder: Any) -> Iterator[Text]:
    """Yields the lines that show `count` of one source's rows or pairs."""
    size = rows.group_size
    for group in _spread(len(rows) // size, count):
        for at in range(group * size, (group + 1) * size):
            row = rows[at]
            yield Text(printable(f"{title} {_name(rows, at, labels)}: {len(row.input_ids):,} tokens"), "bold")
            yield from describe_row(row, decoder)
        yield Text()


def _name(rows: Rows, at: int, labels: tuple[str, ...]) -> str:
    """Names a row, with its side of a pair, its verdict or its class."""
    if rows.kind == PAIRS:
        return f"pair {at // 2 + 1:,}, {SIDES[at % 2]}"
    if rows.labels is None:
        return f"row {at + 1:,}"
    label = labels[rows.labels[at]]
    return f"row {at + 1:,}, {f'class {label!r}' if rows.kind == CLASSES else label}"


def _spread(count: int, samples: int) -> list[int]:
    """Returns the indexes of up to `samples` rows, evenly spaced among `count`."""
    return np.linspace(0, count - 1, min(samples, count)).round().astype(int).tolist()


def _summary(corpus: Corpus, seq_len: int, decoder: Any) -> Iterator[str]:
    for tally in corpus.tallies:
        yield tally.headline
        yield from (f"  {remark}" for remark in tally.remarks)
        if tally.unused_fields:
            yield f"  {tally.unused_fields}"
        if tally.images:
            yield f"  {_image_cost(tally)}"
        if tally.tokens_cut:
            yield f"  {tally.tokens_cut:,} tokens were cut off. The longest row had {tally.longest:,}"
        if tally.tokens_alone:
            texts = count_of(tally.tokens_alone, "text lost its", "texts lost their")
            yield f"  {texts} last token, which would have been alone in a row"
        if tally.is_whole:
            scope = " from the other fields" if tally.unused else ""
            yield f"  nothing was cut or dropped{scope}, at data.seq_len={seq_len}"
    for title, rows in (("Training", corpus.train), ("Held out", corpus.held_out)):
        if rows:
            yield _size(title, rows)
            yield from _by_source(corpus, rows)
            yield from _label_counts(rows, corpus.classes or VERDICT_NAMES)
            yield from describe_lengths(rows.lengths)
    if corpus.stop_tokens:
        names = [f"{decoder.decode([token])} ({token})" for token in corpus.stop_tokens]
        yield f"Replies end with {', '.join(names)}"


def _image_cost(tally: Tally) -> str:
    each = " to ".join(f"{count:,}" for count in dict.fromkeys(tally.image_token_range))
    images = f"{count_of(tally.images, 'image', 'images')} in {tally.image_rows:,} of the {tally.unit}"
    return f"{images}: {each} tokens each, and {tally.image_tokens:,} in all ({tally.image_tokens / tally.tokens:.0%})"


def _by_source(corpus: Corpus, rows: Rows) -> Iterator[str]:
    """Yields each source's size, if there are several, and for training what an epoch takes of it."""
    is_trained = rows is corpus.train
    sections = corpus.train_sections if is_trained else corpus.held_out_sections
    # The loss of fine-tuning is a mean over targets, so their shares tell how much each source counts.
    targets = [int(section.of(rows).targets.sum()) * section.passes(rows) for section in sections]
    for section, own in zip(sections, targets, strict=True) if len(sections) > 1 else ():
        yield f"  {_size(section.name, section.of(rows))}"
        if is_trained:
            yield f"    {section.describe(rows)}"
        if is_trained and rows.kind == TEXT:
            yield f"    {float(own / sum(targets)):.1%} of an epoch's targets"


def _size(title: str, rows: Rows) -> str:
    tokens, targets = int(rows.lengths.sum()), int(rows.targets.sum())
    count = count_of(len(rows) // rows.group_size, rows.unit[:-1], rows.unit)
    size = f"{title}: {count}, {tokens:,} tokens"
    return size if rows.kind == CLASSES else f"{size}, {targets:,} of them targets ({targets / tokens:.0%})"


def _label_counts(rows: Rows, labels: tuple[str, ...]) -> Iterator[str]:
    """Yields a line for each verdict or class, in the order of their numbers."""
    if rows.labels is None:
        return
    counts = np.bincount(rows.labels, minlength=len(labels))
    for number, label in enumerate(labels[:_LABELS]):
        name = f"class {number}, {label!r}" if rows.kind == CLASSES else label
        yield f"  {name}: {count_of(int(counts[number]), 'row', 'rows')} ({counts[number] / len(rows):.0%})"
    if len(labels) > _LABELS:
        yield f"  and {count_of(len(labels) - _LABELS, 'more class', 'more classes')}"
