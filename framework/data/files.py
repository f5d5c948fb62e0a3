"""Reads a file as text, however it was saved, and text as JSON records."""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from framework.errors import HeadraceError, require
from framework.sizes import format_size

PYDOC = "builtin:pydoc"
MAX_FILE_BYTES = 1 << 30
MAX_RECORD_CHARACTERS = 1 << 24

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".gz", ".zip", ".zst", ".bz2", ".xz", ".pdf", ".docx")
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_GAP = re.compile(r"[\s,\ufeff]*")  # files that were joined end to end have marks in the middle
_BEFORE_OBJECT = re.compile(r"\s*\[?\s*(?=\{)")


class Record(NamedTuple):
    where: str  # the file and line
    fields: dict[str, Any]


def read_text(name: str, encoding: str | None = None) -> str:
    """With no byte-order mark, and with every line ending as a line feed."""
    if name == PYDOC:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    raw = _read_bytes(Path(name))
    encoding = next((codec for mark, codec in _MARKS if raw.startswith(mark)), encoding or _unmarked_encoding(raw))
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise HeadraceError(
            f"{name}, line {line}: not valid {encoding}. Save the file as UTF-8, or give its encoding, "
            "such as data.encoding=cp1252."
        ) from None
    require("\0" not in text, f"{name} holds NUL characters, so it is not text. If it is, give its data.encoding.")
    return text.removeprefix("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def holds_records(name: str, text: str) -> bool:
    if start := _BEFORE_OBJECT.match(text):
        with contextlib.suppress(ValueError, RecursionError):
            json.JSONDecoder(strict=False).raw_decode(text, start.end())
            return True
    return Path(name).suffix.lower() in _JSON_SUFFIXES


def records(name: str, text: str) -> Iterator[Record]:
    """JSON objects, one after another or in an array."""
    decoder = json.JSONDecoder(strict=False)
    at, line, counted, in_array = 0, 1, 0, False
    while (at := _after_gap(text, at)) < len(text):
        if text[at] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
            continue
        line, counted = line + text.count("\n", counted, at), at
        where = f"{name}, line {line}"
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise HeadraceError(f"{where}: the row that starts here is not valid JSON ({error})") from None
        require(isinstance(value, dict), f'{where}: a row must be a JSON object, such as {{"text": "..."}}')
        require(end - at <= MAX_RECORD_CHARACTERS, f"{where}: a row may have {MAX_RECORD_CHARACTERS:,} characters")
        yield Record(where, value)
        at = end
    require(not in_array, f"{name} ends inside a JSON array, so it may have been cut short")


def _after_gap(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _read_bytes(path: Path) -> bytes:
    suffix = path.suffix.lower()
    require(suffix not in _OTHER_FORMATS, f"{path} is a {suffix} file, but data must be plain text or JSON Lines")
    try:
        # Every rank reads the data for itself, which a pipe would not allow.
        require(path.is_file() or not path.exists(), f"{path} is not a regular file")
        size = path.stat().st_size
        require(
            size <= MAX_FILE_BYTES, f"{path} has {format_size(size)}, past the limit of {format_size(MAX_FILE_BYTES)}"
        )
        return path.read_bytes()
    except OSError as error:
        raise HeadraceError(f"Cannot read {path}: {error.strerror}") from error


def _unmarked_encoding(raw: bytes) -> str:
    """In UTF-16, spaces and line ends give zero bytes, nearly all on one side."""
    even, odd = raw[0:4096:2].count(0), raw[1:4096:2].count(0)
    if len(raw) % 2 == 0 and max(even, odd) > 8 * min(even, odd) + len(raw[:4096]) // 64:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
