"""When each action of a step ran, as measured or simulated, and what compute lost meanwhile."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from framework.plan.program import COMPUTE, Action, Channel, Kind, Program

_UPDATES = (Kind.UPDATE, Kind.EARLY_UPDATE, Kind.RELAY)
_TRANSFERS = (Kind.FETCH, Kind.RESTORE, Kind.OFFLOAD)


class Span(NamedTuple):
    start: float  # in seconds from the start of the step
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Cause(StrEnum):
    TRANSFERS = auto()
    UPDATES = auto()
    PIPELINE = auto()
    LAUNCHES = auto()  # the device was ahead of the thread that feeds it


@dataclass(frozen=True)
class Timeline:
    program: Program
    spans: tuple[Span, ...]  # one for each action

    @property
    def seconds(self) -> float:
        return max(span.end for span in self.spans)

    def lost(self) -> dict[Cause, float]:
        """The seconds that the compute lane spent on anything but the model."""
        lost = dict.fromkeys(Cause, 0.0)
        free_since = 0.0
        for action, span in zip(self.program.actions, self.spans, strict=True):
            if action.lane == COMPUTE:
                # An acquire's wait is inside it.
                resumed = span.end if action.kind is Kind.ACQUIRE else span.start
                lost[self._culprit(action.waits, free_since)] += resumed - free_since
                if cause := _cause(action):
                    lost[cause] += span.seconds
                free_since = span.end
        lost[self._culprit(range(len(self.spans)), free_since)] += self.seconds - free_since
        return lost

    def _culprit(self, waits: Iterable[int], since: float) -> Cause:
        """Who kept the compute lane idle. An upload that came straight after a longer update counts as that update."""
        last = self._last(waits)
        if last is None or self.spans[last].end <= since:
            return Cause.LAUNCHES
        action, span = self.program.actions[last], self.spans[last]
        before = self._last(action.waits)
        if before is not None and self.program.actions[before].kind in _UPDATES:
            update = self.spans[before]
            if span.start - update.end < span.seconds < update.seconds:
                return Cause.UPDATES
        return _cause(action) or Cause.LAUNCHES

    def _last(self, positions: Iterable[int]) -> int | None:
        return max(positions, key=lambda at: self.spans[at].end, default=None)


def _cause(action: Action) -> Cause | None:
    if isinstance(action.lane, Channel):
        return Cause.PIPELINE
    if action.kind in _UPDATES:
        return Cause.UPDATES
    return Cause.TRANSFERS if action.kind in _TRANSFERS else None
