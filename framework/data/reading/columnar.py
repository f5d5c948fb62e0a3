"""Reads Parquet and Arrow, a few rows at a time and only the columns that can matter."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from framework.data.reading.columns import Columns
from framework.data.reading.fields import Meaning, meaning_of
from framework.data.reading.files import MAX_ROW_CHARACTERS, Record, Seen, UnreadColumns, opened, too_long
from framework.data.reading.shapes import folded
from framework.data.reading.values import is_blank
from framework.errors import HeadraceError, first_line, require

_BATCH_ROWS = 32
_IMAGE_KEYS = ("image", "bytes")  # in a message's part
_MOST_BYTES_PER_CHARACTER = 8  # a token id counts as one


def read_parquet(name: str, columns: Columns, seen: Seen) -> Iterator[Record | UnreadColumns]:
    """Yields the names of the columns that are not read, and then the rows of a Parquet file."""

    def batches() -> Iterator[Any]:
        # With no buffer size, a whole column of a row group is read at once, and a file may be one row group.
        with pyarrow.parquet.ParquetFile(name, buffer_size=1 << 20, pre_buffer=False) as file:
            used, done = _used(name, file.schema_arrow.names, columns), 0
            _check_sizes(name, file.metadata, used)
            yield _unread(name, file.schema_arrow.names, used)
            for batch in file.iter_batches(_BATCH_ROWS, columns=used, use_threads=False):
                done += len(batch)
                seen(done / file.metadata.num_rows)
                yield batch

    return _records(name, batches(), columns)


def read_arrow(name: str, columns: Columns, seen: Seen) -> Iterator[Record | UnreadColumns]:
    """Does as `read_parquet` for an Arrow file, in either the indexed or the streaming format."""

    def batches() -> Iterator[Any]:
        with opened(name) as file:
            indexed = file.read(6) == b"ARROW1"
        with pyarrow.memory_map(name) as source:
            reader = pyarrow.ipc.open_file(source) if indexed else pyarrow.ipc.open_stream(source)
            used = _used(name, reader.schema.names, columns)
            yield _unread(name, reader.schema.names, used)
            count = reader.num_record_batches if indexed else 0
            stored = map(reader.get_batch, range(count)) if indexed else reader
            for at, batch in enumerate(stored):
                seen(at / count if indexed else source.tell() / source.size())
                for start in range(0, len(batch), _BATCH_ROWS):
                    yield batch.select(used).slice(start, _BATCH_ROWS)

    return _records(name, batches(), columns)


def read_dataset(name: str, dataset: Any, columns: Columns, seen: Seen) -> Iterator[Record | UnreadColumns]:
    """Does as `read_parquet` for a data set of the `datasets` library."""

    def batches() -> Iterator[Any]:
        used = _used(name, dataset.column_names, columns)
        yield _unread(name, dataset.column_names, used)
        table = dataset.select_columns(used).with_format("arrow")
        for at, batch in enumerate(table.iter(_BATCH_ROWS)):
            seen(at * _BATCH_ROWS / len(dataset))
            yield batch

    return _records(name, batches(), columns)


def _used(name: str, names: list[str], columns: Columns) -> list[str]:
    """Chooses the columns to read: those of a known shape, and those that can change what a row means."""
    found = columns.find(names)
    if columns.shape_of(found) is None:
        raise columns.unknown(name, names)
    used = list(dict.fromkeys([*columns.used(found), *filter(columns.has_a_say, names)]))
    for column in used:
        require(names.count(column) == 1, f"{name}: two columns are named {column!r}")
    return used


def _unread(name: str, names: list[str], used: list[str]) -> UnreadColumns:
    return UnreadColumns([column for column in names if column not in used], name)


def _records(name: str, batches: Iterator[Any], columns: Columns) -> Iterator[Record | UnreadColumns]:
    number = 1
    try:
        for batch in batches:
            if isinstance(batch, UnreadColumns):
                yield batch
                continue
            plain = {field.name: _converter(field.type) for field in batch.schema}
            found = columns.find(plain)
            mapped = found.values()
            if "images" in found:
                plain[found["images"]] = _converter(batch.schema.field(found["images"]).type, keeps_bytes=True)
            plain |= {key: _presence for key in plain if meaning_of(folded(key)) == Meaning.MEDIA and key not in mapped}
            for row in batch.to_pylist():
                where = f"{name}, row {number}"
                fields = {key: plain[key](value) for key, value in row.items()}
                if (size := _size(fields)) > MAX_ROW_CHARACTERS:
                    raise too_long(where)
                yield Record(where, fields, size)
                number += 1
    except (pyarrow.ArrowException, OSError, ValueError, RecursionError) as error:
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


def _converter(kind: Any, keeps_bytes: bool = False) -> Callable[[Any], Any]:
    """Makes a function that turns the values of an Arrow type into those that JSON would have given.

    Bytes are taken for text, unless they are an image's.
    """
    types = pyarrow.types
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: text and json.loads(text)
    if types.is_struct(kind):
        # It has the keys of all the rows, so a null means that this row lacks the key.
        inner = {field.name: _converter(field.type, keeps_bytes or field.name in _IMAGE_KEYS) for field in kind}
        return lambda row: row and {key: inner[key](value) for key, value in row.items() if value is not None}
    if types.is_map(kind):
        item = _converter(kind.item_type)
        return lambda pairs: None if pairs is None else {str(key): item(value) for key, value in pairs}
    if types.is_nested(kind) and hasattr(kind, "value_type"):
        item, is_numbers = _converter(kind.value_type, keeps_bytes), types.is_integer(kind.value_type)
        return lambda values: values if is_numbers or values is None else list(map(item, values))
    return (lambda value: value if isinstance(value, bytes) else _scalar(value)) if keeps_bytes else _scalar


def _presence(value: Any) -> Any:
    """Stands in for an image or a sound, whose bytes are no text."""
    if isinstance(value, int | float | str):
        return value
    return None if is_blank(value) else "present"


def _scalar(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list):
        return len(value) if value and isinstance(value[0], int) else sum(map(_size, value))
    return len(value) if isinstance(value, str) else 1
