"""When each action of a step ran, as measured or simulated, and why the compute lane was idle."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

from framework.plan.program import COMPUTE, Action, Kind, Lane, Program

UPDATE_KINDS = (Kind.UPDATE, Kind.MOMENTS, Kind.EARLY_UPDATE, Kind.RELAY, Kind.PREVIEW)
_TRANSFERS = (Kind.FETCH, Kind.RESTORE, Kind.OFFLOAD, Kind.GATHER, Kind.SCATTER)


class Span(NamedTuple):
    """When one action started and ended."""

    start: float  # in seconds from the start of the step
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


class Delay(StrEnum):
    """A cause of time that the compute lane did not spend on the model."""

    TRANSFERS = auto()
    UPDATES = auto()
    PIPELINE = auto()
    LAUNCHES = auto()  # the device was ahead of the thread that feeds it
    DISK = auto()


@dataclass(frozen=True)
class Timeline:
    """A program with the time of each of its actions."""

    program: Program
    spans: tuple[Span, ...]  # one for each action

    @property
    def seconds(self) -> float:
        return max(span.end for span in self.spans)

    def lost(self) -> dict[Delay, float]:
        """Returns, by cause, the seconds that the compute lane spent on anything but the model."""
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
        """Returns what kept the compute lane idle: what took most time along the chain that it waited for."""
        spent: dict[Delay, float] = defaultdict(float)
        index = self._last_to_end(waits)
        while index is not None and self.spans[index].end > since:
            span = self.spans[index]
            cause = _delay(self.program.actions[index]) or Delay.LAUNCHES
            spent[cause] += span.end - max(span.start, since)
            index = self._last_to_end(self._predecessors[index])
        return max(spent, key=spent.__getitem__, default=Delay.LAUNCHES)

    @cached_property
    def _predecessors(self) -> list[tuple[int, ...]]:
        """What each action follows: its waits, and the one ahead of it on its lane."""
        before = []
        ahead: dict[Lane, tuple[int, ...]] = {}
        for index, action in enumerate(self.program.actions):
            before.append(action.waits + ahead.get(action.lane, ()))
            ahead[action.lane] = (index,)
        return before

    def _last_to_end(self, actions: Iterable[int]) -> int | None:
        return max(actions, key=lambda index: self.spans[index].end, default=None)


def _delay(action: Action) -> Delay | None:
    # The second half of a split backward pass does all of the first half's work again, so that is no progress.
    if action.kind in (Kind.SEND, Kind.RECEIVE, Kind.BACKWARD_INPUT):
        return Delay.PIPELINE
    if action.kind is Kind.READ:
        return Delay.DISK
    if action.kind in UPDATE_KINDS:
        return Delay.UPDATES
    return Delay.TRANSFERS if action.kind in _TRANSFERS else None


def lost_shares(timelines: Sequence[Timeline]) -> dict[Delay, float]:
    """Returns the share of the step that compute loses to each cause, as a mean over the ranks."""
    seconds = max(timeline.seconds for timeline in timelines)
    shares = dict.fromkeys(Delay, 0.0)
    for timeline in timelines:
        lost = timeline.lost()
        lost[Delay.PIPELINE] += seconds - timeline.seconds  # a rank that ends early waits for the others
        for delay in Delay:
            shares[delay] += lost[delay] / seconds / len(timelines)
    if not any(timeline.program.placement.on_disk for timeline in timelines):
        del shares[Delay.DISK]
    return shares
