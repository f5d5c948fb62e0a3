"""Draws a run's trace.json, which `train.trace_step` writes, as a small SVG that suits light and dark pages.

python benchmarks/timeline.py runs/a/trace.json timeline.svg
"""

import argparse
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

Spans = list[tuple[float, float]]  # in seconds
Row = dict[str, Spans]  # by the legend's entry

# The others, such as `acquire`, only wait or repoint.
_LEGEND = {
    "forward": ("#58a6e8", ("forward",)),
    "loss": ("#b07ad6", ("loss",)),
    "backward": ("#2b6cc4", ("backward", "sum", "finish")),
    "upload": ("#3fa564", ("fetch", "restore")),
    "download": ("#dba528", ("offload",)),
    "update": ("#e0604f", ("update", "early_update", "relay")),
    "message": ("#a58a74", ("send", "receive", "gather", "scatter")),
}
_ENTRY_OF = {kind: entry for entry, (_, kinds) in _LEGEND.items() for kind in kinds}
_LANES = ("compute", "upload", "download", "optimizer", "relay", "messages")
_INK = "#79818b"  # about as far from white as from black
_WIDTH, _RIGHT, _ROW, _BAR, _LETTER = 880, 24, 24, 17, 8
_GRAIN = 0.3  # the narrowest bar or gap, in pixels


def rows_of(events: list[dict[str, Any]]) -> dict[str, Row]:
    """A rank's relays share a row, and so do its channels."""
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    rows: dict[tuple[int, str], Row] = defaultdict(lambda: defaultdict(list))
    for event in events:
        if event["ph"] == "X" and (entry := _ENTRY_OF.get(event["name"].split()[0])):
            lane = names[event["pid"], event["tid"]].split()[0]
            span = event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6
            rows[event["pid"], lane if lane in _LANES else "messages"][entry].append(span)
    order = sorted(rows, key=lambda key: (key[0], _LANES.index(key[1])))
    several = len({rank for rank, _ in rows}) > 1
    return {f"rank {rank} {lane}" if several else lane: rows[rank, lane] for rank, lane in order}


def _bars(spans: Spans, scale: float) -> Spans:
    """In pixels. Those that touch become one, so the file's size follows the picture's and not the step's."""
    bars: Spans = []
    for start, end in sorted((start * scale, end * scale) for start, end in spans):
        if bars and start - bars[-1][1] < _GRAIN:
            bars[-1] = bars[-1][0], max(end, bars[-1][1])
        else:
            bars.append((start, max(end, start + _GRAIN)))
    return bars


def _axis(seconds: float, left: int, scale: float, bottom: int) -> Iterator[str]:
    power = 10 ** math.floor(math.log10(seconds / 8))
    step = next(power * factor for factor in (1, 2, 5, 10) if seconds / (power * factor) <= 8)
    unit, per_second = ("s", 1) if seconds >= 1 else ("ms", 1000)
    for tick in (at * step for at in range(int(seconds / step) + 1)):
        x = f"{left + tick * scale:.1f}"
        yield f'<path d="M{x} 2V{bottom + 4}" stroke="{_INK}" opacity=".3"/>'
        yield f'<text x="{x}" y="{bottom + 18}" text-anchor="middle">{tick * per_second:g} {unit}</text>'


def _legend(rows: dict[str, Row], x: int, y: int) -> Iterator[str]:
    for entry in (entry for entry in _LEGEND if any(entry in row for row in rows.values())):
        yield f'<rect x="{x}" y="{y - 10}" width="11" height="11" rx="2" fill="{_LEGEND[entry][0]}"/>'
        yield f'<text x="{x + 16}" y="{y}">{entry}</text>'
        x += 34 + _LETTER * len(entry)


def picture(rows: dict[str, Row]) -> str:
    seconds = max(end for row in rows.values() for spans in row.values() for _, end in spans)
    left, bottom = 18 + _LETTER * max(map(len, rows)), 4 + _ROW * len(rows)
    scale = (_WIDTH - left - _RIGHT) / seconds
    parts = [f"<title>One training step of {seconds:.3g} s, by lane</title>", *_axis(seconds, left, scale, bottom)]
    for top, (label, row) in zip(itertools.count(7, _ROW), rows.items()):
        parts.append(f'<text x="{left - 10}" y="{top + 13}" text-anchor="end">{escape(label)}</text>')
        for entry, spans in row.items():
            outline = "".join(
                f"M{left + a:.1f} {top}H{left + b:.1f}v{_BAR}H{left + a:.1f}z" for a, b in _bars(spans, scale)
            )
            parts.append(f'<path d="{outline}" fill="{_LEGEND[entry][0]}"/>')
    size = f'width="{_WIDTH}" height="{bottom + 52}" viewBox="0 0 {_WIDTH} {bottom + 52}"'
    style = f'font-family="sans-serif" font-size="13" fill="{_INK}"'
    body = "\n".join([*parts, *_legend(rows, left, bottom + 44)])
    return f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>\n{body}\n</svg>\n'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    try:
        rows = rows_of(json.loads(arguments.trace.read_bytes())["traceEvents"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read {arguments.trace} as a run's trace.json: {type(error).__name__}: {error}")
    if not rows:
        parser.error(f"{arguments.trace} holds no actions")
    size = arguments.out.write_text(picture(rows))
    print(f"{arguments.out}: {len(rows)} lanes, {size / 1000:.1f} kB")


if __name__ == "__main__":
    main()
