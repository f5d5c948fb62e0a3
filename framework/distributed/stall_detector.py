"""Tells slow ranks from silent or stalled ones, by their heartbeats. It has no threads, and no clock but its ticks."""

from collections.abc import Iterable, Sequence

from framework.distributed import causes
from framework.distributed.activity import Status
from framework.distributed.causes import Cause


class StallDetector:
    """Decides when the job has gone silent or stalled for `limit` seconds.

    A rank is silent if no heartbeat comes from it. The job is stalled if no rank works or ends a wait, or if one
    transfer stays in flight.
    """

    def __init__(self, ranks: Iterable[int], hosts: Sequence[str], limit: float) -> None:
        self._hosts, self._limit = hosts, limit
        self._statuses = dict.fromkeys(ranks, Status())
        self._now = self._last_work = 0.0
        self._heard = dict.fromkeys(self._statuses, 0.0)
        self._transfer_began = dict.fromkeys(self._statuses, 0.0)

    def hear(self, rank: int, status: Status) -> None:
        """Takes note of a rank's heartbeat."""
        last = self._statuses[rank]
        if status.working or status.progress != last.progress:
            self._last_work = self._now
        if not status.transfer or status.transfer != last.transfer:
            self._transfer_began[rank] = self._now
        self._statuses[rank], self._heard[rank] = status, self._now

    def tick(self, seconds: float) -> Cause | None:
        """Advances the clock, and returns the cause if the job should now end."""
        # A long gap is this process's own pause, as when a whole job is suspended, and says nothing of the others.
        self._now += min(seconds, self._limit / 4)
        if quiet := self.quiet():
            # A cut link stalls the job too, but silence is the better explanation.
            return causes.silent(quiet, self.silence(), self._hosts) if self.silence() >= self._limit else None
        stall = self._now - min(self._last_work, *self._transfer_began.values())
        return causes.stalled(self._statuses, stall, self._hosts) if stall >= self._limit else None

    def silence(self) -> float:
        """Returns the longest time for which any rank has now been silent."""
        return self._now - min(self._heard.values())

    def quiet(self) -> list[int]:
        """Returns the ranks that have been silent for half the limit or more."""
        return [rank for rank, heard in self._heard.items() if self._now - heard >= self._limit / 2]
