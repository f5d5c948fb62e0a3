"""A step's timelines as a trace for Perfetto, and as a picture."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from framework.checkpoint.disk import free_name
from framework.errors import warn_once
from framework.plan.program import Action, Kind
from framework.plan.timeline import Span, Timeline

log = logging.getLogger(__name__)

TRACE, PICTURE = "trace.json", "timeline.svg"

_COLOURS = {
    "forward": ("#4c78a8", (Kind.FORWARD,)),
    "loss": ("#b279a2", (Kind.LOSS,)),
    "backward": ("#2a4a73", (Kind.BACKWARD, Kind.SUM, Kind.FINISH)),
    "update": ("#e45756", (Kind.UPDATE, Kind.EARLY_UPDATE, Kind.RELAY)),
    "upload": ("#54a24b", (Kind.FETCH, Kind.RESTORE)),
    "download": ("#eeca3b", (Kind.OFFLOAD,)),
    "message": ("#9d755d", (Kind.SEND, Kind.RECEIVE, Kind.GATHER, Kind.SCATTER)),
}
_MARGIN, _WIDTH, _ROW = 170, 900, 20


def write_trace(timelines: Sequence[Timeline], folder: Path) -> None:
    """Files that have the usual names stay, and the new ones are then numbered."""
    trace, picture = (free_name(folder / Path(name).stem, Path(name).suffix) for name in (TRACE, PICTURE))
    try:
        trace.write_text(json.dumps({"traceEvents": list(_events(timelines))}))
        ElementTree(_picture(timelines)).write(picture)
        log.info("The trace is in %s, and its picture in %s", trace, picture)
    except OSError as error:
        warn_once(f"Cannot write the trace to {folder}: {error.strerror}")


def _lanes(timeline: Timeline) -> dict[str, list[tuple[Action, Span]]]:
    lanes: dict[str, list[tuple[Action, Span]]] = {}
    for action, span in zip(timeline.program.actions, timeline.spans, strict=True):
        lanes.setdefault(str(action.lane), []).append((action, span))
    return dict(sorted(lanes.items()))


def _events(timelines: Sequence[Timeline]) -> Iterator[dict[str, object]]:
    for rank, timeline in enumerate(timelines):
        yield {"ph": "M", "name": "process_name", "pid": rank, "args": {"name": f"rank {rank}"}}
        for number, (lane, items) in enumerate(_lanes(timeline).items(), start=1):
            where = {"pid": rank, "tid": 1000 * rank + number}
            yield {"ph": "M", "name": "thread_name", **where, "args": {"name": lane}}
            for action, span in items:
                when = {"ts": span.start * 1e6, "dur": span.seconds * 1e6}
                yield {
                    "ph": "X",
                    "name": f"{action.kind} {action.index}",
                    **where,
                    **when,
                    "args": {"action": str(action)},
                }


def _picture(timelines: Sequence[Timeline]) -> Element:
    rows = [(f"rank {t.program.rank} {lane}", items) for t in timelines for lane, items in _lanes(t).items()]
    seconds, bottom = max(timeline.seconds for timeline in timelines), (len(rows) + 1) * _ROW
    size = {"width": str(_MARGIN + _WIDTH + 60), "height": str(bottom + 2 * _ROW)}
    svg = Element("svg", size, xmlns="http://www.w3.org/2000/svg", style="font: 12px sans-serif")
    SubElement(svg, "rect", size, fill="white")

    def text(x: float, y: float, words: str, colour: str = "black") -> None:
        SubElement(svg, "text", x=f"{x:.0f}", y=f"{y:.0f}", fill=colour).text = words

    colour_of = {kind: colour for colour, kinds in _COLOURS.values() for kind in kinds}
    for row, (label, items) in enumerate(rows):
        text(4, (row + 1) * _ROW, label)
        for action, span in items:
            if action.kind in colour_of:
                left, width = _MARGIN + span.start / seconds * _WIDTH, span.seconds / seconds * _WIDTH
                place = {"x": f"{left:.2f}", "y": str(row * _ROW + 8), "width": f"{width:.2f}", "height": str(_ROW - 4)}
                SubElement(svg, "rect", place, fill=colour_of[action.kind])
    for tick in range(6):
        text(_MARGIN + tick * _WIDTH / 5, bottom, f"{tick * seconds / 5:.3g} s")
    for at, (name, (colour, _)) in enumerate(_COLOURS.items()):
        text(_MARGIN + at * 100, bottom + 1.3 * _ROW, f"\u25a0 {name}", colour)
    return svg
