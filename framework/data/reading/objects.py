"""Reads JSON objects from a stream of text, one after another or in an array.

The standard decoder parses each object, and this module feeds it, so that no file has to fit in memory. ijson would
refuse the NaN that Python writes, a raw tab in a string and files joined with their byte-order marks, and would not
give a row's line.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from framework.data.reading.files import MAX_ROW_CHARACTERS, Record, too_long
from framework.errors import HeadraceError, first_line, require

_DECODER = json.JSONDecoder(strict=False)
_GAP = re.compile(r"[\s,\ufeff]*")  # files that were joined end to end have marks in the middle
_BEFORE_OBJECT = re.compile(r"\s*(?:\[\s*)?(?=\{)")
_LONGEST_WORD = 16  # an error this near the end may be in a literal or an escape that goes on in the next chunk


def starts_with_object(head: str) -> bool:
    """Tells whether text begins with a JSON object, alone or in an array. The object may go on past `head`."""
    if not (start := _BEFORE_OBJECT.match(head)):
        return False
    try:
        _DECODER.raw_decode(head, start.end())
    except (ValueError, RecursionError) as error:
        return _may_go_on(error) and '":' in head
    return True


def read_objects(name: str, chunks: Iterator[str]) -> Iterator[Record]:
    """Yields each object with its file and line. Only the current chunk and the current object are in memory."""
    text, at, line, in_array = "", 0, 1, False
    while True:
        if gap := _GAP.match(text, at):
            line += gap[0].count("\n")
            at = gap.end()
        if at == len(text):
            if (chunk := next(chunks, None)) is None:
                break
            text, at = chunk, 0
        elif text[at] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
        else:
            where = f"{name}, line {line}"
            value, text, start, at = _object_at(where, line, text, at, chunks)
            yield Record(where, value, at - start)
            line += text.count("\n", start, at)
    require(not in_array, f"{name} ends inside a JSON array, so it may have been cut short")


def _object_at(where: str, line: int, text: str, at: int, chunks: Iterator[str]) -> tuple[Any, str, int, int]:
    """Parses the object at `at`, and adds chunks to the text until it is whole.

    Returns the object, the text as it now is, and the object's start and end in that.
    """
    while True:
        try:
            value, end = _DECODER.raw_decode(text, at)
            break
        except (ValueError, RecursionError) as error:
            if _may_go_on(error):
                if len(text) - at > MAX_ROW_CHARACTERS:
                    raise too_long(where) from None
                if (chunk := next(chunks, None)) is not None:
                    text, at = text[at:] + chunk, 0
                    continue
            cause = first_line(error)
            if isinstance(error, json.JSONDecodeError):
                line += text.count("\n", at, error.pos)
                cause = f"{error.msg.removesuffix(' at')} at {text[error.pos : error.pos + 20]!r}, on line {line}"
            raise HeadraceError(f"{where}: the row that starts here is not valid JSON ({cause})") from None
    require(isinstance(value, dict), f'{where}: a row must be a JSON object, such as {{"text": "..."}}')
    if end - at > MAX_ROW_CHARACTERS:
        raise too_long(where)
    return value, text, at, end


def _may_go_on(error: Exception) -> bool:
    """Tells whether more text could cure the error."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated string") or len(error.doc) - error.pos < _LONGEST_WORD
