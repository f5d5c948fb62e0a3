"""Reads the label of a whole row, which is a verdict or a class, and numbers the classes."""

import contextlib
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import Any

from framework.data.reading.fields import label_of
from framework.data.reading.values import parsed
from framework.data.tally import Tally
from framework.errors import require
from framework.objectives.config import VERDICTS

VERDICT_NAMES = ("undesirable", "desirable")  # in the order of their numbers
MAX_CLASSES = 1000

_LONGEST_NAME = 200
_USUAL_ROWS = 10  # where classes have so many rows on average, one with a single row is suspect


def verdict_of(value: Any) -> str:
    """Returns the name of the verdict that a row's label gives."""
    require(not _is_missing(value), "the row has no label, which must be true or false")
    is_desirable = label_of("label", value)
    require(
        is_desirable is not None,
        f"the label is {value!r:.40}, but must be true, false, 1 or 0. If it is a class, give objective=classify.",
    )
    return VERDICT_NAMES[bool(is_desirable)]


def class_of(value: Any) -> str:
    """Returns the name of the class that a row's label gives. It is the same from JSON as from a table's cell."""
    require(not _is_missing(value), "the row has no label, which must name its class")
    require(not isinstance(parsed(value), list | dict), f"the label is {value!r:.40}, but a row has just one class")
    name = unicodedata.normalize("NFC", value.strip()) if isinstance(value, str) else json.dumps(value)
    require(len(name) <= _LONGEST_NAME, f"the label has {len(name):,} characters, and a class may have {_LONGEST_NAME}")
    name.encode()  # raises for half of a surrogate pair, which could not be exported
    if name.lower() in ("true", "false"):  # pandas and spreadsheets each have their own letter case
        return name.lower()
    whole = re.fullmatch(r"(-?[0-9]+)\.0+", name)  # pandas writes whole numbers so, in a column with a gap
    return whole[1] if whole else name


def in_order(names: Collection[str]) -> tuple[str, ...]:
    """Sorts the names of classes: by value if all are numbers, and otherwise as text."""
    if all(map(_is_number, names)):
        return tuple(sorted(names, key=lambda name: (float(name), name)))
    return tuple(sorted(names))


def doubts(tally: Tally) -> Iterator[tuple[str, str]]:
    """Yields a warning and its place for each sign that a source's labels hold a mistake."""
    labels = tally.labels
    if tally.kind == VERDICTS:
        if len(labels) == 1:
            yield from ((f"every reply is labelled as {name}", first.where) for name, first in labels.items())
        return
    spellings: dict[str, str] = {}
    for name, first in labels.items():
        loose = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (earlier := spellings.setdefault(loose, name)) != name:
            yield f"{earlier!r} and {name!r} are read as two classes", first.where
    if all(map(_is_number, labels)) and (scores := [name for name in labels if not float(name).is_integer()]):
        yield f"labels such as {scores[0]} look like scores, but each value is read as a class", labels[scores[0]].where
    lone = [name for name, first in labels.items() if first.count == 1]
    if lone and tally.rows >= _USUAL_ROWS * len(labels):
        others = f", and so do {len(lone) - 1:,} more" if len(lone) > 1 else ""
        yield f"the class {lone[0]!r} has only one row{others}", labels[lone[0]].where


def _is_number(name: str) -> bool:
    with contextlib.suppress(ValueError):
        return math.isfinite(float(name))
    return False


def _is_missing(value: Any) -> bool:
    # "none" and "null" may be classes. pandas writes an empty cell as NaN.
    return value is None or value != value or (isinstance(value, str) and not value.strip())
