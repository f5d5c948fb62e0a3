"""Tells each file's format, and gives a source's examples in order."""

import itertools
from collections.abc import Iterable, Iterator

from framework.data.config import DataConfig
from framework.data.files import Record, Seen, opened, read_text
from framework.data.objects import read_objects, starts_with_object
from framework.data.pieces import pieces
from framework.data.shapes import PLAIN, Columns, Example
from framework.data.sources import JSON_SUFFIXES, OTHER_SUFFIXES, PYDOC, TABLE_SUFFIXES, Source, pydoc_text, suffix_of
from framework.data.tables import find_layout, no_header, read_table
from framework.errors import HeadraceError, require


def read_examples(source: Source, config: DataConfig, seen: Seen = lambda share: None) -> Iterator[Example]:
    columns = Columns(config.columns)
    unseen = dict(config.columns)
    for item in _items(source, config, columns, seen):
        if isinstance(item, Record):
            for field in columns.find(item.fields) if unseen else ():
                unseen.pop(field, None)
            item = columns.example(*item)
        yield item
    for field, name in unseen.items():
        raise HeadraceError(f"data.columns.{field} is {name!r}, but no row of {source.name} has such a field")


def _items(source: Source, config: DataConfig, columns: Columns, seen: Seen) -> Iterator[Record | Example]:
    if source.name == PYDOC:
        yield from _document(PYDOC, [pydoc_text()])
    elif source.split:
        from framework.data.columnar import BATCH_ROWS, numbered, used_columns

        used = used_columns(source.name, source.split.dataset.column_names, columns)
        for done, record in enumerate(numbered(source.name, source.split.rows(used, BATCH_ROWS)), start=1):
            seen(done / len(source.split.dataset))
            yield record
    sizes = source.sizes()
    total = max(sum(sizes), 1)
    for name, size, start in zip(source.files, sizes, itertools.accumulate(sizes, initial=0), strict=False):

        def seen_here(share: float, start: int = start, size: int = size) -> None:
            seen((start + share * size) / total)

        yield from _file(name, config, columns, seen_here)


def _file(name: str, config: DataConfig, columns: Columns, seen: Seen) -> Iterable[Record | Example]:
    suffix = suffix_of(name)
    require(
        suffix not in OTHER_SUFFIXES,
        f"{name} is a {suffix} file, but data must be text, JSON, CSV, TSV, Parquet or Arrow. Only gzip is unpacked.",
    )
    with opened(name) as file:
        start = file.read(8)
    is_parquet = suffix == ".parquet" or start.startswith(b"PAR1\x15")  # the mark, and the start of a page header
    if is_parquet or suffix == ".arrow":
        require(not start.startswith(b"\x1f\x8b"), f"{name} cannot be read while it is in gzip form. Unpack it.")
        from framework.data import columnar  # pyarrow starts threads and takes memory that most jobs can do without

        return (columnar.read_parquet if is_parquet else columnar.read_arrow)(name, columns, seen)
    rest = read_text(name, config.encoding, seen)
    head = next(rest)
    chunks = itertools.chain([head], rest)
    if suffix in JSON_SUFFIXES or starts_with_object(head):
        return read_objects(name, chunks)
    layout = find_layout(head, columns, config.delimiter)
    if suffix in TABLE_SUFFIXES and head.strip():
        if layout is None:
            raise no_header(name, head, columns, config.delimiter)
    # Spreadsheets also save tables as .txt, but prose may hold any line.
    elif layout is None or not (config.columns or config.separator or layout.is_unmistakable):
        return _document(name, chunks)
    return read_table(name, chunks, layout, columns)


def _document(name: str, chunks: Iterable[str]) -> Iterator[Example]:
    for piece in pieces(chunks, trim=True):
        if piece.text or piece.before:
            yield Example(name, PLAIN, {"piece": piece}, len(piece.text))
