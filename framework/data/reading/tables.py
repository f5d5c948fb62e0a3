"""Reads CSV and its relatives with the csv module. Every cell stays text.

The separator is the one that splits the header into known fields. csv.Sniffer judges by the rows instead: it takes the
comma for tab-separated prose that lists quoted words, and gives up on a single column or a title line.
"""

import csv
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from framework.data.reading.columns import Columns
from framework.data.reading.files import MAX_ROW_CHARACTERS, Aside, Record, UnreadColumns, too_long
from framework.data.reading.shapes import SHAPES, folded
from framework.errors import HeadraceError, require

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\0"  # for a single column, whose commas are text
_TITLE_LINES = 50
_DEFINING = {field for shape in SHAPES for field in shape.needs}
_SWALLOWED = (
    "a cell in quotation marks runs over lines that look like rows of their own, and they are read as its text. "
    "If the marks are part of the text, double them and put their cells in quotation marks"
)


@dataclass(frozen=True)
class Header:
    """A table's header, and the dialect of the rows below it."""

    skipped: int  # lines above it
    names: list[str]
    separator: str
    spaced: bool = False  # a space follows each separator
    quoted: bool = True

    @property
    def filled_cells(self) -> int:
        return sum(map(bool, self.names))

    @property
    def is_unmistakable(self) -> bool:
        """Whether this is a header even in a file that is not named as a table."""
        is_wide = sum(bool(name.strip()) for name in self.names) > 1
        return is_wide and not self.spaced and (self.skipped == 0 or self.separator == "\t")

    def reader(self, lines: Iterable[str]) -> Any:
        """Makes a csv reader of this dialect."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=self.spaced, quoting=quoting, strict=True)


def find_header(head: str, is_whole: bool, columns: Columns, separator: str | None) -> Header | None:
    """Finds the first line whose cells name the fields of a known shape, which also tells the separator.

    `head` is the start of the file, and `is_whole` says that nothing follows it.
    """
    lines = head.split("\n")
    filled = ((at, line) for at, line in enumerate(lines) if line.strip(_SEPARATORS + " "))
    for at, line in itertools.islice(filled, _TITLE_LINES):
        headers = (_as_header(at, line, candidate) for candidate in separator or _SEPARATORS)
        known = [header for header in headers if columns.shape_of(columns.find(header.names))]
        if not known:
            continue
        header = max(known, key=lambda header: len(header.names))
        if _is_only_a_row(header, lines[:at], columns):
            return None
        if len(header.names) == 1 and not separator:
            return replace(header, separator=_NO_SEPARATOR, spaced=False)
        # Many programs write tabs with no quoting, so that a quotation mark is only text.
        bare = replace(header, quoted=False)
        body = lines[at + 1 :] if is_whole else lines[at + 1 : -1]
        is_bare = header.separator == "\t" and not _fits(header, body, is_whole) and _fits(bare, body, is_whole)
        return bare if is_bare else header
    return None


def _is_only_a_row(header: Header, above: list[str], columns: Columns) -> bool:
    """Tells whether this is a row like those above it, with one cell that happens to say "text" or the like."""
    shape = columns.shape_of(columns.find(header.names))
    width = len(header.names)
    if shape is None or len(shape.needs) > 1 or width == 1:
        return False
    return any(_as_header(0, line, header.separator).filled_cells == width for line in above)


def no_header(name: str, head: str, columns: Columns, separator: str | None) -> HeadraceError:
    """Makes the error for a table with no known header. It names the cells of the line that looks most like one."""
    lines = enumerate(head.split("\n", _TITLE_LINES)[:_TITLE_LINES])
    headers = [_as_header(at, line, candidate) for at, line in lines for candidate in separator or _SEPARATORS]
    header = next((header for header in headers if header.filled_cells > 1), headers[0])
    problem = columns.unknown(f"{name}, line {header.skipped + 1}", header.names)
    return HeadraceError(f"{problem} A table needs a header, and data.separator if that is not one of , ; | or a tab.")


def read_table(
    name: str, chunks: Iterator[str], header: Header, columns: Columns
) -> Iterator[Record | Aside | UnreadColumns]:
    """Yields the rows below `header`. An empty cell becomes None, and an empty row is left out."""
    names, found = header.names, columns.find(header.names)
    shape = columns.shape_of(found)
    assert shape is not None
    header_line = f"{name}, line {header.skipped + 1}"
    used = [found[field] for field in shape.needs + shape.takes if field in found]
    for column in used:
        require(names.count(column) == 1, f"{header_line}: two columns are named {column!r}")
    needed = max(names.index(found[field]) for field in shape.needs) + 1
    folded_names = [folded(cell) for cell in names]
    # The header settles the shape, also for a row with an empty cell.
    rivals = {found[field] for field in found if field in _DEFINING} - set(used)
    yield UnreadColumns(sorted(rivals), header_line)
    where, size = f"{name}, line 1", 0

    def lines() -> Iterator[str]:
        """Counts the row's size as it grows, since neither a line nor a quotation need ever end."""
        nonlocal size
        rest = ""
        for chunk in itertools.chain(chunks, ["\n"]):
            *whole, rest = (rest + chunk).split("\n")
            for line in whole:
                size += len(line) + 1
                if size > MAX_ROW_CHARACTERS:
                    raise too_long(where)
                yield line + "\n"
            if size + len(rest) > MAX_ROW_CHARACTERS:
                raise too_long(where)

    reader = header.reader(itertools.islice(lines(), header.skipped + 1, None))
    while True:
        where, size = f"{name}, line {header.skipped + reader.line_num + 2}", 0
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error:
            raise HeadraceError(
                f"{where}: the row that starts here has a quotation mark that is not closed or not doubled"
            ) from None
        # A table pasted from Markdown ends in a fence, and files that were joined end to end repeat their header.
        if "".join(cells).strip() in ("", "```") or (len(names) > 1 and _repeats_header(cells, folded_names)):
            continue
        require(
            len(cells) >= needed and not "".join(cells[len(names) :]).strip(),
            f"{where}: this row has {len(cells)} cells, but the header has {len(names)}. "
            f"A cell that holds {header.separator!r} or a line break must be in quotation marks.",
        )
        if _swallows_rows(cells, header.separator, range(needed, len(names) + 1)):
            yield Aside(_SWALLOWED, where, is_loss=True)
        row = itertools.zip_longest(names, cells[: len(names)])
        yield Record(where, {key: cell or None for key, cell in row if key not in rivals}, size)


def _swallows_rows(cells: list[str], separator: str, widths: range) -> bool:
    """Whether a row spans several lines, of which each would be a row too if quotation marks were only text."""
    inside = "".join(cell for cell in cells if "\n" in cell)
    is_prose = separator != "\t" and inside.count(separator) == inside.count(separator + " ")
    if separator not in inside or is_prose:
        return False
    lines = [line for line in separator.join(cells).split("\n") if line.strip()]
    return len(lines) > 1 and all(line.count(separator) + 1 in widths for line in lines)


def _repeats_header(cells: list[str], folded_names: list[str]) -> bool:
    return len(cells) == len(folded_names) and all(
        len(cell) < len(name) + 8 and folded(cell) == name for cell, name in zip(cells, folded_names, strict=True)
    )


def _as_header(at: int, line: str, separator: str) -> Header:
    spaced = separator in line and line.count(separator) == line.count(separator + " ")
    header = Header(at, [], separator, spaced)
    try:
        return replace(header, names=next(header.reader([line]), []))
    except csv.Error:
        return header


def _fits(header: Header, lines: list[str], is_whole: bool) -> bool:
    """Tells whether every row has as many cells as the header, when read in its dialect."""
    reader = header.reader(f"{line}\n" for line in lines)
    try:
        return all(len(cells) == len(header.names) for cells in reader if "".join(cells).strip())
    except csv.Error:
        return not is_whole and reader.line_num == len(lines)  # the last row may go on
