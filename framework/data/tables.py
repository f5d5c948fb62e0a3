"""Reads CSV and its relatives. Every cell stays text."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from framework.data.files import MAX_ROW_CHARACTERS, Record, too_long
from framework.data.shapes import SHAPES, Columns, folded
from framework.errors import HeadraceError, require

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\0"  # for a single column, whose commas are text
_TITLE_LINES = 50
_DEFINING = {field for shape in SHAPES for field in shape.needs}


@dataclass(frozen=True)
class Layout:
    skipped: int  # lines above the header
    names: list[str]
    separator: str
    spaced: bool = False  # a space follows each separator
    quoted: bool = True

    @property
    def is_unmistakable(self) -> bool:
        """Whether this is a header even in a file that is not named as a table."""
        is_wide = sum(bool(name.strip()) for name in self.names) > 1
        return is_wide and not self.spaced and (self.skipped == 0 or self.separator == "\t")

    def reader(self, lines: Iterable[str]) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        quoting: Any = csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=self.spaced, quoting=quoting, strict=True)


def find_layout(head: str, is_whole: bool, columns: Columns, separator: str | None) -> Layout | None:
    """The header is the first line whose cells name the fields of a known shape, which also tells the separator."""
    lines = head.split("\n")
    filled = ((at, line) for at, line in enumerate(lines) if line.strip(_SEPARATORS + " "))
    for at, line in itertools.islice(filled, _TITLE_LINES):
        layouts = (_as_header(at, line, candidate) for candidate in separator or _SEPARATORS)
        if known := [layout for layout in layouts if columns.shape_of(columns.find(layout.names))]:
            layout = max(known, key=lambda layout: len(layout.names))
            # A cell that happens to say "text" makes no header of a row like those above it.
            shape, width = columns.shape_of(columns.find(layout.names)), len(layout.names)
            above = (_as_header(0, earlier, layout.separator).names for earlier in lines[:at])
            if shape and len(shape.needs) == 1 and any(sum(map(bool, cells)) == width > 1 for cells in above):
                return None
            if len(layout.names) == 1 and not separator:
                return replace(layout, separator=_NO_SEPARATOR, spaced=False)
            # Many programs write tabs with no quoting, so that a quotation mark is only text.
            bare, body = replace(layout, quoted=False), lines[at + 1 : None if is_whole else -1]
            is_bare = layout.separator == "\t" and not _fits(layout, body, is_whole) and _fits(bare, body, is_whole)
            return bare if is_bare else layout
    return None


def no_header(name: str, head: str, columns: Columns, separator: str | None) -> HeadraceError:
    """Names the cells of the line that looks most like a header."""
    lines = enumerate(head.split("\n", _TITLE_LINES)[:_TITLE_LINES])
    layouts = [_as_header(at, line, candidate) for at, line in lines for candidate in separator or _SEPARATORS]
    layout = next((layout for layout in layouts if sum(map(bool, layout.names)) > 1), layouts[0])
    problem = columns.unknown(f"{name}, line {layout.skipped + 1}", layout.names)
    return HeadraceError(f"{problem} A table needs a header, and data.separator if that is not one of , ; | or a tab.")


def read_table(name: str, chunks: Iterator[str], layout: Layout, columns: Columns) -> Iterator[Record]:
    names, found = layout.names, columns.find(layout.names)
    shape = columns.shape_of(found)
    assert shape is not None
    for used in (found[field] for field in shape.needs + shape.takes if field in found):
        require(names.count(used) == 1, f"{name}, line {layout.skipped + 1}: two columns are named {used!r}")
    needed, header = max(names.index(found[field]) for field in shape.needs) + 1, [folded(cell) for cell in names]
    # The header settles the shape, also for a row with an empty cell.
    rivals = {found[field] for field in found if field in _DEFINING} - {found[field] for field in shape.needs}
    rivals -= {found[field] for field in shape.takes if field in found}
    where, size = f"{name}, line 1", 0

    def lines() -> Iterator[str]:
        """Counts the row's size as it grows, since neither a line nor a quotation need ever end."""
        nonlocal size
        rest = ""
        for chunk in itertools.chain(chunks, ["\n"]):
            *whole, rest = (rest + chunk).split("\n")
            for line in whole:
                if (size := size + len(line) + 1) > MAX_ROW_CHARACTERS:
                    raise too_long(where)
                yield line + "\n"
            if size + len(rest) > MAX_ROW_CHARACTERS:
                raise too_long(where)

    reader = layout.reader(itertools.islice(lines(), layout.skipped + 1, None))
    while True:
        where, size = f"{name}, line {layout.skipped + reader.line_num + 2}", 0
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error:
            raise HeadraceError(
                f"{where}: the row that starts here has a quotation mark that is not closed or not doubled"
            ) from None
        # A table pasted from Markdown ends in a fence, and files that were joined end to end repeat their header.
        if "".join(cells).strip() in ("", "```") or (len(names) > 1 and _is_header(cells, header)):
            continue
        require(
            len(cells) >= needed and not "".join(cells[len(names) :]).strip(),
            f"{where}: this row has {len(cells)} cells, but the header has {len(names)}. "
            f"A cell that holds {layout.separator!r} or a line break must be in quotation marks.",
        )
        row = itertools.zip_longest(names, cells[: len(names)])
        yield Record(where, {key: cell or None for key, cell in row if key not in rivals}, size)


def _is_header(cells: list[str], header: list[str]) -> bool:
    return len(cells) == len(header) and all(
        len(cell) < len(name) + 8 and folded(cell) == name for cell, name in zip(cells, header, strict=True)
    )


def _as_header(at: int, line: str, separator: str) -> Layout:
    spaced = separator in line and line.count(separator) == line.count(separator + " ")
    layout = Layout(at, [], separator, spaced)
    try:
        return replace(layout, names=next(layout.reader([line]), []))
    except csv.Error:
        return layout


def _fits(layout: Layout, lines: list[str], is_whole: bool) -> bool:
    reader = layout.reader(f"{line}\n" for line in lines)
    try:
        return all(len(cells) == len(layout.names) for cells in reader if "".join(cells).strip())
    except csv.Error:
        return not is_whole and reader.line_num == len(lines)  # the last row may go on
