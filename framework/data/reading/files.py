"""Reads a file as a stream of text, however it was saved."""

import codecs
import contextlib
import gzip
import io
import itertools
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from framework.errors import HeadraceError, first_line, require

MAX_ROW_CHARACTERS = 1 << 24
MAX_EXPANSION = 250  # of a gzip file. Prose gives about 3, padded token ids far more, and a bomb up to 1,000

_BLOCK = 1 << 20
_BLOCKS_AT_ANY_EXPANSION = 64
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)

Seen = Callable[[float], None]  # hears what share of a file has been read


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
    where: str  # the file and line
    fields: dict[str, Any]
    size: int  # in characters


def too_long(where: str) -> HeadraceError:
    return HeadraceError(f"{where}: a row may have {MAX_ROW_CHARACTERS:,} characters, and this one has more")


@contextlib.contextmanager
def opened(name: str) -> Iterator[io.BufferedReader]:
    try:
        with open(name, "rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise HeadraceError(f"{name} is a damaged or incomplete gzip file: {first_line(error)}") from error
    except OSError as error:
        raise HeadraceError(f"Cannot read {name}: {error.strerror or first_line(error)}") from error


def read_text(name: str, encoding: str | None = None, seen: Seen = lambda share: None) -> Iterator[str]:
    """In chunks, with no byte-order mark, and with every line ending as a line feed."""
    # A first look refuses most gzip bombs before any of their rows is tokenised.
    for _ in itertools.islice(_blocks(name, lambda share: None), _BLOCKS_AT_ANY_EXPANSION + 1):
        pass
    blocks = _blocks(name, seen)
    block, line = next(blocks, b""), 1
    encoding = next((codec for mark, codec in _MARKS if block.startswith(mark)), encoding or _unmarked_encoding(block))
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    for number, following in enumerate(itertools.chain(blocks, [b""])):
        try:
            text = decoder.decode(block, final=not following)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += len((error.object[: error.start].decode(encoding, "replace") + ".").encode().splitlines()) - 1
            raise HeadraceError(
                f"{name}, line {line}: not valid {encoding}. Save the file as UTF-8, or give its encoding, "
                "such as data.encoding=cp1252."
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise HeadraceError(
                f"{name}, line {line}: a NUL character, so this is not text. If it is, give data.encoding."
            )
        text = text if number else text.lstrip("\ufeff")
        yield text if following else text.removesuffix("\x1a")
        block, line = following, line + text.count("\n")


def _blocks(name: str, seen: Seen) -> Iterator[bytes]:
    with opened(name) as file:
        size = os.fstat(file.fileno()).st_size
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        for count, block in enumerate(iter(lambda: stream.read(_BLOCK), b""), start=1):
            require(
                count <= _BLOCKS_AT_ANY_EXPANSION or count * _BLOCK <= MAX_EXPANSION * file.tell() + _BLOCK,
                f"{name} unpacks to over {MAX_EXPANSION} times its size, which is the limit. "
                "If it really is data, unpack it first.",
            )
            seen(file.tell() / max(size, 1))
            yield block


def _unmarked_encoding(raw: bytes) -> str:
    """In UTF-16, spaces and line ends give zero bytes, nearly all on one side."""
    even, odd = raw[0:4096:2].count(0), raw[1:4096:2].count(0)
    if len(raw) % 2 == 0 and max(even, odd) > 8 * min(even, odd) + len(raw[:4096]) // 64:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
