"""When each action of a step ran, as measured or simulated, and what compute lost meanwhile."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

from framework.plan.program import COMPUTE, Action, Kind, Lane, Program

_UPDATES = (Kind.UPDATE, Kind.EARLY_UPDATE, Kind.RELAY)
_TRANSFERS = (Kind.FETCH, Kind.RESTORE, Kind.OFFLOAD, Kind.GATHER, Kind.SCATTER)


class Span(NamedTuple):
    start: float  # in seconds from the start of the step
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Delay(StrEnum):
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

    def lost(self) -> dict[Delay, float]:
        """The seconds that the compute lane spent on anything but the model."""
        lost = dict.fromkeys(Delay, 0.0)
        free_since = 0.0
        for action, span in zip(self.program.actions, self.spans, strict=True):
            if action.lane == COMPUTE:
                # An acquire's wait is inside it.
                resumed = span.end if action.kind is Kind.ACQUIRE else span.start
                lost[self._culprit(action.waits, free_since)] += resumed - free_since
                if delay := _delay(action):
                    lost[delay] += span.seconds
                free_since = span.end
        lost[self._culprit(range(len(self.spans)), free_since)] += self.seconds - free_since
        return lost

    def _culprit(self, waits: Iterable[int], since: float) -> Delay:
        """Who kept the compute lane idle: what took most of that time, along the chain of actions that ended it."""
        spent: dict[Delay, float] = defaultdict(float)
        at = self._last(waits)
        while at is not None and (span := self.spans[at]).end > since:
            spent[_delay(self.program.actions[at]) or Delay.LAUNCHES] += span.end - max(span.start, since)
            at = self._last(self._before[at])
        return max(spent, key=spent.__getitem__, default=Delay.LAUNCHES)

    @cached_property
    def _before(self) -> list[tuple[int, ...]]:
        """What each action follows: its waits, and the one ahead of it on its lane."""
        before, ahead = [], dict[Lane, tuple[int, ...]]()
        for at, action in enumerate(self.program.actions):
            before.append(action.waits + ahead.get(action.lane, ()))
            ahead[action.lane] = (at,)
        return before

    def _last(self, actions: Iterable[int]) -> int | None:
        return max(actions, key=lambda at: self.spans[at].end, default=None)


def _delay(action: Action) -> Delay | None:
    if action.kind in (Kind.SEND, Kind.RECEIVE):
        return Delay.PIPELINE
    if action.kind in _UPDATES:
        return Delay.UPDATES
    return Delay.TRANSFERS if action.kind in _TRANSFERS else None
