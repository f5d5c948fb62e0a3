"""Runs a tracker's client on a thread of its own, so that a slow or failed server cannot hold up a step."""

import atexit
import logging
import os
import queue
import re
import sys
import threading
from typing import Any, Protocol

from framework.console import waiting_for
from framework.errors import first_line
from framework.report.trackers.callbacks import FAILED, RunInfo

log = logging.getLogger(__name__)

_RETRY_SECONDS = 120.0  # between tries to open the run
_CLOSING_SECONDS = 60.0  # that the end of a job waits for a tracker
_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")


class Tracker(Protocol):
    """A tracker's client. Its methods may block, and may raise."""

    title: str

    def open(self, run: RunInfo) -> None:
        """Starts the run, or goes on with the one that has its id."""

    def send(self, lines: list[dict[str, Any]]) -> None:
        """Logs lines like those of metrics.jsonl."""

    def close(self, status: str) -> None:
        """Ends the run, if it could be opened, and leaves the client nothing to wait for at exit."""


class InBackground:
    """A callback that queues lines for a tracker. They wait in the queue for as long as the run cannot be opened."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._lines: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()  # None ends them
        self._ended = threading.Event()
        self._status = ""
        self._has_warned = False

    def on_start(self, run: RunInfo) -> None:
        self._thread = threading.Thread(target=self._serve, args=(run,), name=self._tracker.title, daemon=True)
        self._thread.start()

    def on_step(self, line: dict[str, Any]) -> None:
        self._lines.put(line)

    on_evaluation = on_step

    def on_end(self, status: str) -> None:
        self._status = status
        self._lines.put(None)
        self._ended.set()
        with waiting_for(f"Sending the last figures to {self._tracker.title}"):
            self._thread.join(_CLOSING_SECONDS)
        if self._thread.is_alive():
            self._warn(f"it has not answered in {_CLOSING_SECONDS:.0f} s")
            atexit.register(self._exit_if_stuck)  # which runs before the client's own handler

    def _exit_if_stuck(self) -> None:
        """Ends the process at once, since a client may wait for its server at exit, with no time limit."""
        if self._thread.is_alive():
            sys.stdout.flush()
            os._exit(int(self._status == FAILED))

    def _serve(self, run: RunInfo) -> None:
        self._open_and_send(run)
        self._attempt(self._tracker.close, self._status)

    def _open_and_send(self, run: RunInfo) -> None:
        while not self._attempt(self._tracker.open, run):
            if self._ended.wait(_RETRY_SECONDS):
                return
        while True:
            waiting = [self._lines.get()]
            waiting += [self._lines.get() for _ in range(self._lines.qsize())]
            # The clients retry by themselves, so lines that fail are given up.
            self._attempt(self._tracker.send, [line for line in waiting if line])
            if waiting[-1] is None:
                return

    def _attempt(self, call: Any, argument: Any) -> bool:
        try:
            call(argument)
        except Exception as error:
            self._warn(first_line(error))
            return False
        return True

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            cause = _PASSWORD.sub("", cause).rstrip(".")
            log.warning("%s may lack figures of this run: %s. metrics.jsonl has them all.", self._tracker.title, cause)
