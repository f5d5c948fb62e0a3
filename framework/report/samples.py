"""Shows rows as the model will see them, and the spread of their lengths."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.text import Text

from framework.data.rows import IGNORE, Row
from framework.report.printable import printable

_RUN_CHARACTERS = 600  # of a longer run of context or targets, only the ends are shown
_RUNS = 24
_BINS = 8
_BAR = 40


def describe_row(row: Row, tokenizer: Any) -> Iterator[Text]:
    """Targets are marked in the margin, where no text can imitate the mark. With no tokenizer, ids are shown."""
    is_target = row.labels != IGNORE
    is_target[:1] = False  # nothing comes before the first token to predict it
    edges = [0, *(np.flatnonzero(np.diff(is_target)) + 1), len(is_target)] if len(is_target) else []
    runs = list(itertools.pairwise(edges))
    for start, stop in runs[:_RUNS]:
        ids = (row.labels if is_target[start] else row.input_ids)[start:stop].tolist()
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False) if tokenizer else " ".join(map(str, ids))
        margin, style = ("  learn > ", "green") if is_target[start] else ("        | ", "dim")
        for part in _shortened(text):
            if isinstance(part, int):
                yield Text(f"        : {part:,} more characters", "italic")
            else:
                yield from (Text(margin + printable(line), style) for line in re.findall(r"[^\n]*\n|[^\n]+", part))
    if len(runs) > _RUNS:
        yield Text(f"        : {len(is_target) - runs[_RUNS][0]:,} more tokens", "italic")


def describe_lengths(lengths: np.ndarray) -> Iterator[str]:
    least, median, most_of, most = np.percentile(lengths, [0, 50, 95, 100], method="inverted_cdf").astype(int)
    yield f"  lengths: least {least:,}, median {median:,}, 95% within {most_of:,}, most {most:,}"
    width = -(-(most - least + 1) // _BINS)
    counts = np.bincount((lengths - least) // width)
    for at, count in enumerate(counts if most > least else ()):
        low, bar = least + at * width, "#" * -(-_BAR * count // counts.max())
        yield f"  {low:>7,} to {min(low + width - 1, most):>7,} {count:>9,} {bar}".rstrip()


def _shortened(text: str) -> list[str | int]:
    half = _RUN_CHARACTERS // 2
    return [text] if len(text) <= 3 * half else [text[:half], len(text) - 2 * half, text[-half:]]
