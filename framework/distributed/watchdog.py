"""Ends this process when any rank fails, wherever its other threads are waiting.

    rank n --- its status, and its own failure if it has one --> rank 0      once a beat
    rank n <-- whether the job is over, and why ---------------- rank 0

Rank 0 decides what the first cause was, and names one rank on each machine to print it. The others watch only rank 0.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from framework.console import write_line
from framework.distributed import activity, causes, signals, torchrun
from framework.distributed.activity import For
from framework.distributed.causes import Cause
from framework.distributed.heartbeat import Beat, Line
from framework.distributed.stall_detector import StallDetector

# In seconds.
_FOLLOWER_DELAY = 2.0  # for the real cause to arrive, after an error that may only follow from it
_LANE_DELAY = 5.0  # for a lane's error to be raised, and perhaps explained, by the main thread
_PATIENCE = 10.0  # for a rank that is slow to answer once there is a cause


class Machine(NamedTuple):
    """Where a rank runs: its host, and the torchrun there that started it."""

    host: str
    agent: str  # each has its own log, even on one host


class Watchdog:
    """Exchanges heartbeats on threads of its own, and ends the process with the job's first cause of failure."""

    def __init__(self, group: dist.ProcessGroup | None, rank: int, machines: Sequence[Machine], timeout: float) -> None:
        """Starts watching the calling thread and the lanes. A single rank has no group."""
        self._rank, self._machines, self._hosts = rank, machines, [machine.host for machine in machines]
        self._main = threading.get_ident()
        self._agent = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._beat = min(1.0, timeout / 20)
        self._grace = 2 * self._beat  # for the main thread to tidy up
        # Noticing, telling the others and ending all fit within the time-out.
        limit = timeout - self._grace - 4 * self._beat
        self._detector = StallDetector([0] if rank else range(len(machines)), self._hosts, limit)
        self._lock = threading.RLock()
        self._over, self._urgent, self._unwound = threading.Event(), threading.Event(), threading.Event()
        self._cause: Cause | None = None
        self._speaks = False
        self._own: tuple[Cause, bool, float] | None = None  # this rank's failure, whether it may follow, and when
        self._leaving: set[int] = set()
        self._told = {machines[0]}
        self._talks: dict[int, threading.Thread] = {}
        if group is not None:
            for peer in [0] if rank else range(1, len(machines)):
                self._talks[peer] = _start(self._ask if rank else self._answer, Line(group, peer), peer)
        self._monitor = _start(self._keep_watch)

    def report(self, error: BaseException) -> None:
        """Ends the job with this error, unless something else ends it first. Any thread may call this."""
        cause, follows = causes.raised(error, self._rank, self._hosts), causes.may_follow(error)
        if follows and self._talks:
            self._over.wait(_FOLLOWER_DELAY)
        self._put_forward(cause, follows)

    def fail(self, error: BaseException) -> NoReturn:
        """Reports an error and waits for the end. The main thread calls this once it has nothing left to tidy up."""
        self._unwound.set()
        self.report(error)
        self._monitor.join()
        raise error  # the job had ended well already

    def leave(self) -> None:
        """Returns once all ranks are leaving, so that a failure after this rank's last step is still its own too."""
        self._note_leaving(self._rank)
        self._urgent.set()
        self._unwound.set()
        with activity.waiting(For.ALL, "the other ranks to finish, as it has"):
            self._monitor.join()
            for talk in self._talks.values():
                talk.join(_PATIENCE)

    def _ask(self, line: Line, peer: int) -> None:
        """Reports to rank 0 once a beat, until it answers that the job is over. Every other rank runs this."""
        try:
            while not self._over.is_set():
                own = self._own[0] if self._own else None
                line.send(Beat(activity.status(self._main), own, done=bool(self._leaving)))
                answer = line.receive()
                with self._lock:
                    self._detector.hear(peer, answer.status)
                if answer.done:
                    self._conclude(answer.cause, answer.speak)
                    line.send(Beat())
                self._urgent.wait(0 if answer.done else self._beat)
        except RuntimeError:
            self._conclude(causes.died(peer, self._hosts), self._speaks_unbidden())

    def _answer(self, line: Line, peer: int) -> None:
        """Answers one rank's beats, until it has been told that the job is over. Rank 0 runs this for each."""
        try:
            done = False
            while not done:
                beat = line.receive()
                with self._lock:
                    self._detector.hear(peer, beat.status)
                if beat.cause:
                    self._conclude(beat.cause)
                elif beat.done:
                    self._note_leaving(peer)
                    self._over.wait(self._beat)  # a rank that is leaving asks again at once
                with self._lock:
                    done = self._over.is_set()
                    speak = done and self._machines[peer] not in self._told
                    if speak:
                        self._told.add(self._machines[peer])
                line.send(Beat(cause=self._cause, done=done, speak=speak))
            line.receive()  # closing the connection could otherwise lose the last answer
        except RuntimeError:
            self._conclude(causes.died(peer, self._hosts))

    def _keep_watch(self) -> None:
        """Looks once a beat for silence, a stall, a lost launcher or a failed lane, and ends a failed job's process."""
        last = lanes_were_well = time.monotonic()
        while not self._over.wait(self._beat):
            now = time.monotonic()
            with self._lock:
                if self._rank == 0:
                    self._detector.hear(0, activity.status(self._main))
                if cause := self._detector.tick(now - last):
                    self._conclude(cause, self._speaks_unbidden())
                elif self._own and now - self._own[2] > _PATIENCE:
                    cause, follows, _ = self._own
                    self._conclude(causes.silent([0], self._detector.silence(), self._hosts) if follows else cause)
            last = now
            if self._agent is not None and os.getppid() != self._agent:
                self._put_forward(causes.orphaned(self._rank, self._hosts))
            if (failure := activity.failure) is None:
                lanes_were_well = now
            elif now - lanes_were_well > _LANE_DELAY:
                self._put_forward(causes.raised(failure, self._rank, self._hosts), causes.may_follow(failure))
        if self._cause:
            self._end(self._cause)

    def _put_forward(self, cause: Cause, follows: bool = False) -> None:
        """Proposes a cause. Rank 0 accepts its own at once, and another rank sends it with an early beat."""
        if self._rank == 0:
            self._conclude(cause)
        elif self._own is None:
            self._own = cause, follows, time.monotonic()
            self._urgent.set()

    def _note_leaving(self, rank: int) -> None:
        with self._lock:
            self._leaving.add(rank)
            if len(self._leaving) == len(self._machines):
                self._conclude(None)

    def _conclude(self, cause: Cause | None, speak: bool = True) -> None:
        """Settles how the job ends, unless that is settled already. With no cause, it has ended well."""
        with self._lock:
            if not self._over.is_set():
                self._cause, self._speaks = cause, speak
                self._over.set()

    def _speaks_unbidden(self) -> bool:
        """Whether this rank prints the cause with no word from rank 0. The lowest other rank of each machine does."""
        return self._rank == 0 or self._rank == self._machines.index(self._machines[self._rank], 1)

    def _end(self, cause: Cause) -> NoReturn:
        """Prints the cause if this rank is to, gives the main thread a moment to tidy up, and exits."""
        try:
            if self._speaks:
                here = self._machines[cause.rank] == self._machines[self._rank]
                write_line(sys.stderr, f"{cause.trace if here else ''}{cause.text}")
                torchrun.record_cause(cause.text)
            if not self._unwound.is_set():
                signals.interrupt_main()
            # Rank 0 has the output folder to tidy up, and may be inside gloo until the others have gone.
            self._unwound.wait(self._grace / 2 if self._rank else self._grace)
            with self._lock:
                quiet = self._detector.quiet()
            deadline = time.monotonic() + _PATIENCE
            for peer, talk in self._talks.items():
                if peer and peer not in quiet:
                    talk.join(deadline - time.monotonic())
        finally:
            # Other threads may be waiting inside torch, where an orderly exit would hang or abort.
            os._exit(cause.status)


def _start(target: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=args, name="headrace watch", daemon=True)
    thread.start()
    return thread
