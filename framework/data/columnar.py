"""Reads Parquet and Arrow files, a few rows at a time and only the columns that are used."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from framework.data.files import MAX_ROW_CHARACTERS, Record, Seen, opened, too_long
from framework.data.shapes import Columns
from framework.errors import HeadraceError, first_line

BATCH_ROWS = 32
_MOST_BYTES_PER_CHARACTER = 8  # a token id counts as one


def read_parquet(name: str, columns: Columns, seen: Seen) -> Iterator[Record]:
    def rows() -> Iterator[dict[str, Any]]:
        # With no buffer size, a whole column of a row group is read at once, and a file may be one row group.
        with pyarrow.parquet.ParquetFile(name, buffer_size=1 << 20, pre_buffer=False) as file:
            used, done = used_columns(name, file.schema_arrow.names, columns), 0
            _check_sizes(name, file.metadata, used)
            for batch in file.iter_batches(BATCH_ROWS, columns=used, use_threads=False):
                seen((done := done + len(batch)) / file.metadata.num_rows)
                yield from batch.to_pylist()

    return numbered(name, rows())


def read_arrow(name: str, columns: Columns, seen: Seen) -> Iterator[Record]:
    def rows() -> Iterator[dict[str, Any]]:
        with opened(name) as file:
            indexed = file.read(6) == b"ARROW1"
        with pyarrow.OSFile(name) as source:
            reader = (pyarrow.ipc.open_file if indexed else pyarrow.ipc.open_stream)(source)
            used = used_columns(name, reader.schema.names, columns)
            for batch in map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader:
                seen(source.tell() / source.size())
                for start in range(0, len(batch), BATCH_ROWS):
                    yield from batch.select(used).slice(start, BATCH_ROWS).to_pylist()

    return numbered(name, rows())


def used_columns(name: str, names: list[str], columns: Columns) -> list[str]:
    found = columns.find(names)
    if columns.shape_of(found) is None:
        raise columns.unknown(name, names)
    return list(dict.fromkeys(found.values()))


def numbered(name: str, rows: Iterable[dict[str, Any]]) -> Iterator[Record]:
    number = 1
    try:
        for row in rows:
            where, fields = f"{name}, row {number}", {key: _plain(value) for key, value in row.items()}
            if (size := _size(fields)) > MAX_ROW_CHARACTERS:
                raise too_long(where)
            yield Record(where, fields, size)
            number += 1
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise HeadraceError(f"Cannot read {name} at row {number}: {first_line(error)}") from error


def _check_sizes(name: str, metadata: Any, used: list[str]) -> None:
    """Refuses by the footer what would be too large to unpack."""
    first = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        parts = map(group.column, range(group.num_columns))
        size = sum(part.total_uncompressed_size for part in parts if part.path_in_schema.split(".")[0] in used)
        if size > max(group.num_rows, 1) * MAX_ROW_CHARACTERS * _MOST_BYTES_PER_CHARACTER:
            raise too_long(f"{name}, in rows {first} to {first + group.num_rows - 1}")
        first += group.num_rows


def _plain(value: Any) -> Any:
    """A column of objects has the keys of all its rows, so a null in one means that the key was not there."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map
        value = dict(value)
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items() if part is not None}
    if isinstance(value, list):
        return value if value and isinstance(value[0], int) else [_plain(part) for part in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list):
        return len(value) if value and isinstance(value[0], int) else sum(map(_size, value))
    return len(value) if isinstance(value, str) else 1
