"""Formats tokenised rows for `headrace data`: their text with the targets marked, and a histogram of lengths."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.text import Text

from framework.data.rows import IGNORE, Row, StoredImage, images_of
from framework.report.printable import printable
from framework.sizes import count_of

_RUN_CHARACTERS = 600  # of a longer run of context or targets, only the ends are shown
_RUNS = 24  # the most that are shown of a row
_BINS = 8
_BAR = 40  # characters in the histogram's longest bar


def describe_row(row: Row, tokenizer: Any) -> Iterator[Text]:
    """Yields a row's text line by line, with its targets marked. With no tokenizer, it shows token ids."""
    is_target = row.labels != IGNORE
    is_target[:1] = False  # nothing comes before the first token to predict it
    changes = np.flatnonzero(np.diff(is_target)) + 1  # where context turns into targets, or back
    images = {image.start: image for image in own.images} if (own := images_of(row)) else {}
    of_images = [edge for image in images.values() for edge in (image.start, image.stop)]
    edges = sorted({0, *changes, *of_images, len(is_target)})
    runs = list(itertools.pairwise(edges))
    for start, stop in runs[:_RUNS]:
        if start in images:
            yield Text(printable(f"  image > {_describe_image(images[start])}"), "cyan")
            continue
        ids = (row.labels if is_target[start] else row.input_ids)[start:stop].tolist()
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False) if tokenizer else " ".join(map(str, ids))
        # The mark is in the margin, where no text of the row can imitate it.
        margin, style = ("  learn > ", "green") if is_target[start] else ("        | ", "dim")
        for part in _shortened(text):
            if isinstance(part, int):
                yield Text(f"        : {part:,} more characters", "italic")
            else:
                lines = re.findall(r"[^\n]*\n|[^\n]+", part)  # each with its line break
                yield from (Text(margin + printable(line), style) for line in lines)
    if len(runs) > _RUNS:
        yield Text(f"        : {len(is_target) - runs[_RUNS][0]:,} more tokens", "italic")


def describe_lengths(lengths: np.ndarray) -> Iterator[str]:
    """Yields a line of statistics on the rows' lengths, and then a histogram unless all are equal."""
    least, median, most_of, most = np.percentile(lengths, [0, 50, 95, 100], method="inverted_cdf").astype(int)
    yield f"  lengths: least {least:,}, median {median:,}, 95% within {most_of:,}, most {most:,}"
    width = math.ceil((most - least + 1) / _BINS)
    counts = np.bincount((lengths - least) // width)
    for at, count in enumerate(counts if most > least else ()):
        low = least + at * width
        high = min(low + width - 1, most)
        bar = "#" * math.ceil(_BAR * count / counts.max())
        yield f"  {low:>7,} to {high:>7,} {count:>9,} {bar}".rstrip()


def _describe_image(image: StoredImage) -> str:
    tokens = count_of(image.stop - image.start, "token", "tokens")
    return f"{image.path or 'embedded'}, {image.width:,} x {image.height:,} pixels: {tokens}"


def _shortened(text: str) -> list[str | int]:
    """Returns the text, or if it is long, its start, the number of characters left out, and its end."""
    half = _RUN_CHARACTERS // 2
    return [text] if len(text) <= 3 * half else [text[:half], len(text) - 2 * half, text[-half:]]
