"""Writes one step's timelines as a trace for Perfetto, and as a small SVG that suits light and dark pages."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from framework.checkpoint.disk import free_name
from framework.errors import warn_once
from framework.plan.program import COMPUTE, DISK, DOWNLOAD, OPTIMIZER, PREVIEW, UPLOAD, Action, Kind
from framework.plan.timeline import UPDATE_KINDS, Span, Timeline

log = logging.getLogger(__name__)

TRACE, PICTURE = "trace.json", "timeline.svg"

# The other kinds of action, such as ACQUIRE, only wait or repoint, and are not drawn.
_LEGEND = {
    "forward": ("#58a6e8", (Kind.FORWARD,)),
    "decode": ("#3cb8b2", (Kind.DECODE,)),
    "loss": ("#b07ad6", (Kind.LOSS,)),
    "backward": ("#2b6cc4", (Kind.BACKWARD, Kind.BACKWARD_INPUT, Kind.SUM, Kind.FINISH)),
    "read": ("#8fb33a", (Kind.READ,)),
    "upload": ("#3fa564", (Kind.FETCH, Kind.RESTORE)),
    "download": ("#dba528", (Kind.OFFLOAD,)),
    "update": ("#e0604f", UPDATE_KINDS),
    "message": ("#a58a74", (Kind.SEND, Kind.RECEIVE, Kind.GATHER, Kind.SCATTER)),
}
_COLOUR_OF = {kind: colour for colour, kinds in _LEGEND.values() for kind in kinds}
_ROWS = (COMPUTE, DISK, UPLOAD, DOWNLOAD, OPTIMIZER, PREVIEW, "relay", "messages")
_INK = "#79818b"  # about as far from white as from black
_WIDTH, _RIGHT_MARGIN, _ROW_HEIGHT, _BAR_HEIGHT, _LETTER_WIDTH = 880, 24, 24, 17, 8  # in pixels
_GRAIN = 0.3  # the narrowest bar or gap
_CROWDED = 50  # past so many bars of one colour in a row, those that touch are joined

Row = dict[str, list[Span]]  # by colour


def write_trace(timelines: Sequence[Timeline], folder: Path) -> None:
    """Writes trace.json and timeline.svg from each rank's timeline. If a name is taken, the new file is numbered."""
    trace, picture = (free_name(folder / Path(name).stem, Path(name).suffix) for name in (TRACE, PICTURE))
    try:
        trace.write_text(json.dumps({"traceEvents": list(_events(timelines))}))
        picture.write_text("\n".join(_svg(timelines)))
        log.info("The trace is in %s, and its picture in %s", trace, picture)
    except OSError as error:
        warn_once(f"Cannot write the trace to {folder}: {error.strerror}")


def _lanes(timeline: Timeline) -> dict[str, list[tuple[Action, Span]]]:
    lanes = defaultdict(list)
    for action, span in zip(timeline.program.actions, timeline.spans, strict=True):
        lanes[str(action.lane)].append((action, span))
    return dict(sorted(lanes.items()))


def _events(timelines: Sequence[Timeline]) -> Iterator[dict[str, object]]:
    """Yields Chrome's trace events, with a process for each rank and a thread for each lane."""
    for rank, timeline in enumerate(timelines):
        yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
        for number, (lane, items) in enumerate(_lanes(timeline).items(), start=1):
            where = {"pid": rank, "tid": 1000 * rank + number}
            yield {"ph": "M", "name": "thread_name", **where, "args": {"name": lane}}
            for action, span in items:
                name = f"{action.kind} {action.index}"
                when = {"ts": span.start * 1e6, "dur": span.seconds * 1e6}
                yield {"ph": "X", "name": name, **where, **when, "args": {"action": str(action)}}


def _rows(timelines: Sequence[Timeline]) -> dict[str, Row]:
    """Groups what is drawn under each row's label. A rank's relays share a row, and so do its channels."""
    rows: dict[str, Row] = {}
    for rank, timeline in enumerate(timelines):
        own: dict[str, Row] = {name: defaultdict(list) for name in _ROWS}
        for action, span in zip(timeline.program.actions, timeline.spans, strict=True):
            if action.kind in _COLOUR_OF:
                name = str(action.lane).split()[0]
                own.get(name, own["messages"])[_COLOUR_OF[action.kind]].append(span)
        prefix = f"rank {rank} " if len(timelines) > 1 else ""
        rows |= {prefix + name: row for name, row in own.items() if row}
    return rows


def _svg(timelines: Sequence[Timeline]) -> Iterator[str]:
    """Yields the picture's elements: the time axis, a row of bars for each lane, and the legend."""
    rows = _rows(timelines)
    seconds = max(timeline.seconds for timeline in timelines)
    left = 18 + _LETTER_WIDTH * max(map(len, rows))
    bottom = 4 + _ROW_HEIGHT * len(rows)
    scale = (_WIDTH - left - _RIGHT_MARGIN) / seconds  # pixels a second

    size = f'width="{_WIDTH}" height="{bottom + 52}" viewBox="0 0 {_WIDTH} {bottom + 52}"'
    style = f'font-family="sans-serif" font-size="13" fill="{_INK}"'
    yield f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>'
    yield f"<title>One training step of {seconds:.3g} s, by lane</title>"
    yield from _axis(seconds, left, scale, bottom)
    for number, (label, row) in enumerate(rows.items()):
        top = 7 + number * _ROW_HEIGHT
        yield f'<text x="{left - 10}" y="{top + 13}" text-anchor="end">{label}</text>'
        for colour, spans in row.items():
            for start, end in _bars(spans, scale):
                place = f'x="{left + start:.1f}" y="{top}" width="{end - start:.1f}" height="{_BAR_HEIGHT}"'
                yield f'<rect {place} fill="{colour}"/>'
    yield from _legend(rows, left, bottom + 44)
    yield "</svg>\n"


def _bars(spans: list[Span], scale: float) -> list[tuple[float, float]]:
    """Turns spans into pixels. Joining them where they are crowded keeps the file small, however long the step."""
    bars: list[tuple[float, float]] = []
    for span in sorted(spans):
        start, end = span.start * scale, span.end * scale
        if len(spans) > _CROWDED and bars and start - bars[-1][1] < _GRAIN:
            start, earlier_end = bars.pop()
            end = max(end, earlier_end)
        bars.append((start, max(end, start + _GRAIN)))
    return bars


def _axis(seconds: float, left: int, scale: float, bottom: int) -> Iterator[str]:
    power = 10 ** math.floor(math.log10(seconds / 8))
    round_steps = (power * factor for factor in (1, 2, 5, 10))
    step = next(step for step in round_steps if seconds / step <= 8)
    unit, per_second = ("s", 1) if seconds >= 1 else ("ms", 1000)
    for number in range(int(seconds / step) + 1):
        tick = number * step
        x = f"{left + tick * scale:.1f}"
        yield f'<path d="M{x} 2V{bottom + 4}" stroke="{_INK}" opacity=".3"/>'
        yield f'<text x="{x}" y="{bottom + 18}" text-anchor="middle">{tick * per_second:g} {unit}</text>'


def _legend(rows: dict[str, Row], x: int, y: int) -> Iterator[str]:
    for entry, (colour, _) in _LEGEND.items():
        if any(colour in row for row in rows.values()):
            yield f'<rect x="{x}" y="{y - 10}" width="11" height="11" rx="2" fill="{colour}"/>'
            yield f'<text x="{x + 16}" y="{y}">{entry}</text>'
            x += 34 + _LETTER_WIDTH * len(entry)
