"""Reads a file as a stream of text, and defines what the readers of each format yield.

The standard library unpacks, decodes and reads the byte-order mark. Only UTF-16 with no mark is recognised here, since
json's test misses it in text that does not start in ASCII, and charset-normalizer reads a short cp1252 file as Chinese
or Urdu where it should be refused.
"""

import codecs
import contextlib
import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from framework.errors import HeadraceError, first_line, require

MAX_ROW_CHARACTERS = 1 << 24
MAX_EXPANSION = 250  # of a gzip file. Prose gives about 3, padded token ids far more, and a bomb up to 1,000
GZIP_MARK = b"\x1f\x8b"

_BLOCK = 1 << 20
_ALWAYS_UNPACKED = 64 << 20  # bytes, whatever the expansion
_MARKED = {"utf-8-sig": "utf-8", "utf-16": "utf-16", "utf-32": "utf-32"}  # by what json calls a file with a mark

# Undecodable bytes become a character that no valid text holds, so that their line can be counted in the text.
_INVALID = "\udfff"
codecs.register_error("headrace.mark", lambda error: (_INVALID, error.end))

Seen = Callable[[float], None]  # hears what share of a file has been read
Stream = io.BufferedReader | gzip.GzipFile


class Aside(NamedTuple):
    """A choice that a reader made, of which the user should hear."""

    text: str
    where: str
    is_loss: bool = False  # some of the file is not read as rows


class UnreadColumns(NamedTuple):
    """The columns that a reader leaves out of its records."""

    names: list[str]
    where: str


class Record(NamedTuple):
    """One row as the file has it, before its shape is known."""

    where: str  # the file and line
    fields: dict[str, Any]
    size: int  # in characters


def too_long(where: str) -> HeadraceError:
    """Makes the error for a row of more than MAX_ROW_CHARACTERS."""
    return HeadraceError(f"{where}: a row may have {MAX_ROW_CHARACTERS:,} characters, and this one has more")


@contextlib.contextmanager
def opened(name: str) -> Iterator[io.BufferedReader]:
    """Opens a file as bytes, and turns any failure to read or unpack it into a message for the user."""
    try:
        with open(name, "rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise HeadraceError(f"{name} is a damaged or incomplete gzip file: {first_line(error)}") from error
    except OSError as error:
        raise HeadraceError(f"Cannot read {name}: {error.strerror or first_line(error)}") from error


def read_text(name: str, encoding: str | None = None, seen: Seen = lambda share: None) -> Iterator[str]:
    """Yields a file's text in one chunk or more, with no byte-order mark, and with every line ending as a line feed."""
    with opened(name) as file:
        size = os.fstat(file.fileno()).st_size
        stream = _unpacked(name, file)
        encoding = _encoding_of(stream.read(_BLOCK), encoding)
        stream.seek(0)
        with io.TextIOWrapper(stream, encoding, errors="headrace.mark") as text:
            line = 1
            try:
                chunk = text.read(_BLOCK).lstrip("\ufeff")
                while True:
                    _require_text(chunk, name, line, encoding)
                    following = text.read(_BLOCK)
                    _limit_expansion(name, file, stream)
                    seen(file.tell() / max(size, 1))
                    if not following:
                        break
                    yield chunk
                    line += chunk.count("\n")
                    chunk = following
            except UnicodeError:  # as for utf-16, in a file with no mark
                raise _wrong_encoding(name, line, encoding) from None
    yield chunk.removesuffix("\x1a")  # the end-of-file mark of DOS


def _unpacked(name: str, file: io.BufferedReader) -> Stream:
    if not file.peek(2).startswith(GZIP_MARK):
        return file
    stream = gzip.GzipFile(fileobj=file)
    # A first look refuses most gzip bombs before any of their rows is tokenised.
    while stream.tell() <= _ALWAYS_UNPACKED and stream.read(_BLOCK):
        _limit_expansion(name, file, stream)
    stream.seek(0)
    return stream


def _limit_expansion(name: str, file: io.BufferedReader, stream: Stream) -> None:
    require(
        stream.tell() <= max(_ALWAYS_UNPACKED, MAX_EXPANSION * file.tell() + _BLOCK),
        f"{name} unpacks to over {MAX_EXPANSION} times its size, which is the limit. "
        "If it really is data, unpack it first.",
    )


def _encoding_of(start: bytes, given: str | None) -> str:
    """Takes the encoding from a byte-order mark, or else the one that was given, or else UTF-8 or UTF-16."""
    if marked := _MARKED.get(json.detect_encoding(start)):
        return marked
    if given:
        return given
    # In UTF-16, spaces and line ends give zero bytes, nearly all on one side.
    sample = start[:4096]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    is_one_sided = max(even, odd) > 8 * min(even, odd) + len(sample) // 64
    if is_one_sided and len(start) % 2 == 0:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _require_text(chunk: str, name: str, start_line: int, encoding: str) -> None:
    def line_of(character: str) -> int:
        return start_line + chunk.count("\n", 0, chunk.index(character))

    if _INVALID in chunk:
        raise _wrong_encoding(name, line_of(_INVALID), encoding)
    if "\0" in chunk:
        line = line_of("\0")
        raise HeadraceError(f"{name}, line {line}: a NUL character, so this is not text. If it is, give data.encoding.")


def _wrong_encoding(name: str, line: int, encoding: str) -> HeadraceError:
    return HeadraceError(
        f"{name}, line {line}: not valid {encoding}. Save the file as UTF-8, or give its encoding, "
        "such as data.encoding=cp1252."
    )
