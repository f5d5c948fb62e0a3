"""Reads a slice such as `[:1000]` or `[10%:20%]`, which takes a part of a source as it does in `datasets`."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass

from framework.errors import require

_BOUND = r"\s*(-?[0-9][0-9_]{0,14}|-?[0-9]{1,3}(?:\.[0-9]{1,9})?%|)\s*"
_SLICE = re.compile(rf"\[{_BOUND}:{_BOUND}\]")
_AT_THE_END = re.compile(r"(.*)(\[[^\[\]]*:[^\[\]]*\])", re.DOTALL)


@dataclass(frozen=True)
class Slice:
    """Which of a source's rows to take. Each bound is as it was written: a count, a percentage, or empty."""

    start: str = ""
    stop: str = ""
    max_rows: int | None = None  # of those between the bounds, the first so many

    def __str__(self) -> str:
        bounds = f"[{self.start}:{self.stop}]" if self.start or self.stop else ""
        return bounds + (f" (max_rows={self.max_rows})" if self.max_rows else "")

    @property
    def takes_all(self) -> bool:
        return self == Slice()

    @property
    def needs_count(self) -> bool:
        """Whether its bounds depend on how many rows there are."""
        return any(bound.endswith("%") or bound.startswith("-") for bound in (self.start, self.stop))

    def bounds(self, count: Callable[[], int]) -> tuple[int, int | None]:
        """Returns the first row and the one past the last, or None for the end. `count` is called only if needed."""
        written = (self.start, self.stop)
        total = count() if self.needs_count else 0
        start, stop = (_row(bound, total) if bound else None for bound in written)
        start = start or 0
        if self.max_rows is not None and (stop is None or stop > start + self.max_rows):
            stop = min(start + self.max_rows, sys.maxsize)
        return start, stop


def split_off_slice(text: str) -> tuple[str, Slice | None]:
    """Divides text such as `train[:10%]` into what comes before its slice, and the slice if it ends with one."""
    if not (parts := _AT_THE_END.fullmatch(text)):
        return text, None
    found = _SLICE.fullmatch(parts[2])
    require(found, f"{text} ends with {parts[2]}, but a slice is written as [:1000], [-50:] or [10%:20%]")
    assert found is not None
    bounds = [bound.replace("_", "") for bound in found.groups()]
    shares = [float(bound[:-1]) for bound in bounds if bound.endswith("%")]
    require(all(abs(share) <= 100 for share in shares), f"The slice of {text} goes past 100%")
    # datasets would read the 10 of [10:20%] as a percentage, which few would expect.
    counts = [bound for bound in bounds if bound and not bound.endswith("%") and int(bound)]
    require(not (shares and counts), f"The slice of {text} must have a % on both bounds or on neither")
    return parts[1], Slice(bounds[0], bounds[1])


def _row(bound: str, total: int) -> int:
    """Returns a bound's row. A percentage goes to the nearest one, and a negative bound counts from the end."""
    row = round(float(bound[:-1]) * total / 100) if bound.endswith("%") else int(bound)
    return max(total + row, 0) if bound.startswith("-") else row
