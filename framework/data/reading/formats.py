"""Chooses a reader for each file, and yields a source's examples in order.

The suffix decides where it can. Otherwise the start of the file does, since spreadsheets save tables as .txt, and JSON
lines often have that suffix or none. Going by the suffix alone would train on those as prose, and libraries that tell
file types cannot know that a line is a header of Headrace's fields.
"""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from framework.data.config import DataConfig
from framework.data.pieces import pieces
from framework.data.reading.columns import Columns
from framework.data.reading.files import GZIP_MARK, Aside, Record, Seen, UnreadColumns, opened, read_text
from framework.data.reading.objects import read_objects, starts_with_object
from framework.data.reading.shapes import PLAIN, Example
from framework.data.reading.sources import (
    COLUMNAR_SUFFIXES,
    JSON_SUFFIXES,
    OTHER_SUFFIXES,
    PYDOC,
    TABLE_SUFFIXES,
    Source,
    pydoc_text,
    suffix_of,
)
from framework.data.reading.tables import find_header, no_header, read_table
from framework.data.tally import Tally
from framework.errors import HeadraceError, require, require_extra
from framework.objectives.config import TEXT


class _Folder(NamedTuple):
    """The folder of the file whose rows follow."""

    path: str


Item = Record | Example | Aside | UnreadColumns | _Folder


def read_examples(source: Source, config: DataConfig, seen: Seen, tally: Tally) -> Iterator[Example]:
    """Yields every example of `source`, of the tally's kind, and tells `tally` what the readers chose or left out.

    Only the source's slice is read, unless it `has_plain_text`.
    """
    columns = Columns(config.columns, config.ignore, tally.kind)
    unseen, folder = dict(config.columns), ""
    is_whole = source.part.takes_all or has_plain_text(source, config, tally.kind)
    for item in (_items if is_whole else _sliced_items)(source, config, columns, seen):
        if isinstance(item, _Folder):
            folder = item.path
            continue
        if isinstance(item, Aside):
            tally.asides.setdefault(item.text, item.where)
            tally.has_losses |= item.is_loss
            continue
        if isinstance(item, UnreadColumns):
            tally.name_unused((name for name in item.names if not columns.ignores(name)), item.where)
            continue
        if isinstance(item, Record):
            for field in columns.find(item.fields) if unseen else ():
                unseen.pop(field, None)
            item = columns.example(*item)._replace(folder=folder)
        elif tally.kind != TEXT:
            raise HeadraceError(
                f"{item.where} is plain text, but the objective reads rows of {tally.kind}, from JSON or a table with "
                "a header. To learn plain text, give objective=sft."
            )
        yield item
    for field, name in unseen.items():
        raise HeadraceError(f"data.columns.{field} is {name!r}, but no row of {source.label} has such a field")


def has_plain_text(source: Source, config: DataConfig, kind: str) -> bool:
    """Tells whether any of a source is plain text, which has no rows to count until it is tokenised."""
    columns = Columns(config.columns, config.ignore, kind)
    unclear = (name for name in source.files if suffix_of(name) not in JSON_SUFFIXES + COLUMNAR_SUFFIXES)
    firsts = (next(iter(_file(name, config, columns, lambda share: None)), None) for name in unclear)
    return source.name == PYDOC or any(isinstance(first, Example) for first in firsts)


def _count_records(source: Source, config: DataConfig, columns: Columns) -> int:
    if source.dataset is not None:
        return len(source.dataset)
    return sum(isinstance(item, Record) for item in _items(source, config, columns, lambda share: None))


def _sliced_items(source: Source, config: DataConfig, columns: Columns, seen: Seen) -> Iterator[Item]:
    """Leaves out the records before the source's slice, and reads no further than its end."""
    start, stop = source.part.bounds(lambda: _count_records(source, config, columns))
    count = 0

    def seen_of_slice(share: float) -> None:
        seen(max(share, count / stop) if stop else share)

    for item in _items(source, config, columns, seen_of_slice):
        is_record = isinstance(item, Record)
        if not is_record or (start <= count and (stop is None or count < stop)):
            yield item
        count += is_record
        if stop is not None and count >= stop:
            break
    require(count > start and (stop is None or stop > start), f"{source.label} is empty: the slice takes no row")


def _items(source: Source, config: DataConfig, columns: Columns, seen: Seen) -> Iterator[Item]:
    if source.name == PYDOC:
        yield from _document(PYDOC, [pydoc_text()])
    elif source.dataset is not None:
        from framework.data.reading.columnar import read_dataset

        yield from read_dataset(source.name, source.dataset, columns, seen)
    sizes = source.sizes()
    total = max(sum(sizes), 1)
    starts = itertools.accumulate(sizes, initial=0)
    for name, size, start in zip(source.files, sizes, starts, strict=False):

        def seen_here(share: float, start: int = start, size: int = size) -> None:
            seen((start + share * size) / total)

        yield _Folder(os.path.dirname(name))
        yield from _file(name, config, columns, seen_here)


def _file(name: str, config: DataConfig, columns: Columns, seen: Seen) -> Iterable[Item]:
    suffix = suffix_of(name)
    require(
        suffix not in OTHER_SUFFIXES,
        f"{name} is a {suffix} file, but data must be text, JSON, CSV, TSV, Parquet or Arrow. Only gzip is unpacked.",
    )
    with opened(name) as file:
        start = file.read(8)
    is_parquet = suffix == ".parquet" or start.startswith(b"PAR1\x15")  # the mark, and the start of a page header
    if is_parquet or suffix == ".arrow":
        require(not start.startswith(GZIP_MARK), f"{name} cannot be read while it is in gzip form. Unpack it.")
        require_extra("parquet", f"Reading {name}")
        # Imported late, since pyarrow starts threads and takes memory that most jobs can do without.
        from framework.data.reading.columnar import read_arrow, read_parquet

        read = read_parquet if is_parquet else read_arrow
        return read(name, columns, seen)
    return _text_file(name, read_text(name, config.encoding, seen), config, columns)


def _text_file(name: str, rest: Iterator[str], config: DataConfig, columns: Columns) -> Iterator[Item]:
    """Reads text as JSON, as a table or as one document, judging by its suffix and its first chunk."""
    first = list(itertools.islice(rest, 2))
    head, is_whole = first[0], len(first) == 1
    chunks = itertools.chain(first, rest)
    suffix = suffix_of(name)
    if suffix in JSON_SUFFIXES or starts_with_object(head):
        for record in read_objects(name, chunks):
            yield from _unwrapped(record, columns)
        return
    header = find_header(head, is_whole, columns, config.delimiter)
    is_table = suffix in TABLE_SUFFIXES or config.columns
    # Spreadsheets also save tables as .txt, but prose may hold any line.
    if header and (is_table or config.separator or header.is_unmistakable):
        above = head.split("\n")[: header.skipped]
        if any(line.strip(header.separator + " ") for line in above):
            where = f"{name}, above line {header.skipped + 1}"
            yield Aside("the lines above a table's header are left out", where, is_loss=True)
        if not header.quoted:
            yield Aside("quotation marks are read as text, since they do not enclose whole cells", name)
        yield from read_table(name, chunks, header, columns)
    elif is_table and head.strip():
        raise no_header(name, head, columns, config.delimiter)
    else:
        yield from _document(name, chunks)


def _unwrapped(record: Record, columns: Columns) -> Iterable[Record | UnreadColumns]:
    """Gives the rows inside a record such as {"version": 1, "data": [...]}, or else the record itself."""

    def is_row(value: object) -> bool:
        return isinstance(value, dict) and columns.shape_of(columns.find(value)) is not None

    lists = {key: rows for key, rows in record.fields.items() if isinstance(rows, list) and rows and is_row(rows[0])}
    if not lists or is_row(record.fields):
        return [record]
    (key, rows), *others = lists.items()
    require(not others, f"{record.where}: {', '.join(lists)} each hold rows. Save the one to use as a file of its own.")
    require(all(isinstance(row, dict) for row in rows), f"{record.where}: each row in {key} must be a JSON object")
    size = record.size // len(rows)
    records = (Record(f"{record.where}, row {at} of {key}", row, size) for at, row in enumerate(rows, start=1))
    around = UnreadColumns([name for name in record.fields if name != key], record.where)
    return itertools.chain([around], records)


def _document(name: str, chunks: Iterable[str]) -> Iterator[Example]:
    for piece in pieces(chunks, trim=True):
        if piece.text or piece.before:
            yield Example(name, PLAIN, {"piece": piece}, len(piece.text))
