"""Threads that run calls which may never return, such as reads from a disk that has gone.

`ThreadPoolExecutor` would not do: Python joins its threads at exit, so one stuck call would keep the process alive.
"""

import queue
import threading
import time
from collections.abc import Callable, Sequence

Call = Callable[[], None]
_WAITS = 10  # into which a timeout is cut


class StalledError(Exception):
    """No call has returned for the time allowed."""


class Workers:
    """A few daemon threads. The last one to stop calls `clean_up`, so nothing is closed under a running call."""

    def __init__(self, count: int, name: str, clean_up: Call) -> None:
        self._clean_up = clean_up
        self._calls: queue.SimpleQueue[tuple[Call, _Batch] | None] = queue.SimpleQueue()
        self._last_return = time.monotonic()
        self._lock = threading.Lock()
        self._running = count
        self._threads = [threading.Thread(target=self._work, name=name, daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def run(self, calls: Sequence[Call], timeout: float | None) -> None:
        """Runs the calls side by side. If one fails, raises its error once those that had begun have ended.

        Raises `StalledError` when no call, of this caller or another, has returned for `timeout` seconds.
        """
        batch = _Batch()
        for call in calls:
            self._calls.put((call, batch))
        try:
            for _ in calls:
                self._wait_for_one(batch, timeout)
        finally:
            batch.abandoned = True
        if batch.errors:
            raise batch.errors[0]

    def stop(self) -> None:
        """Tells the threads to end after the calls that are queued. It does not wait."""
        for _ in self._threads:
            self._calls.put(None)

    def join(self, seconds: float) -> None:
        """Waits for the stopped threads, for at most that long in all."""
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _wait_for_one(self, batch: "_Batch", timeout: float | None) -> None:
        if timeout is None:
            batch.ended.acquire()
            return
        # It counts short waits rather than reading the clock, so that a suspended process does not blame the disk.
        waits, seen = 0, self._last_return
        while not batch.ended.acquire(timeout=min(timeout / _WAITS, threading.TIMEOUT_MAX)):
            waits = waits + 1 if self._last_return == seen else 0
            seen = self._last_return
            if waits == _WAITS:
                raise StalledError

    def _work(self) -> None:
        while item := self._calls.get():
            call, batch = item
            try:
                if not batch.abandoned and not batch.errors:
                    call()
            except Exception as error:
                batch.errors.append(error)
            del item, call  # they hold the caller's buffer
            self._last_return = time.monotonic()
            batch.ended.release()
        with self._lock:
            self._running -= 1
            last = self._running == 0
        if last:
            self._clean_up()


class _Batch:
    """What the threads share with one caller of `run`."""

    def __init__(self) -> None:
        self.ended = threading.Semaphore(0)  # released once for each call, whether it ran or was skipped
        self.errors: list[Exception] = []
        self.abandoned = False
