"""Wraps streams and events so that the same code orders work on CUDA and on the CPU.

Each stream is fed by one thread. A CUDA stream queues the work; on the CPU the thread does it then and there, so once
the thread has moved on there is nothing left to wait for.
"""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

Event = torch.cuda.Event | None


@dataclass(frozen=True)
class Stream:
    """A CUDA stream, or the calling thread where the work runs on the host."""

    queue: torch.cuda.Stream | None = None  # with none, the host does the work

    @staticmethod
    def on(device: torch.device) -> "Stream":
        """Makes a new stream of high priority, since the default stream may be waiting for its few kernels."""
        return Stream(torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None)

    @staticmethod
    def in_use(device: torch.device) -> "Stream":
        """Returns this thread's current stream."""
        return Stream(torch.cuda.current_stream(device) if device.type == "cuda" else None)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Sends the work that is launched inside the block to this stream."""
        if self.queue is None:
            yield
        else:
            with torch.cuda.device(self.queue.device), torch.cuda.stream(self.queue):
                yield

    def record(self) -> Event:
        """Returns an event for the end of the work so far. On the host that work has ended, so there is none."""
        if self.queue is None:
            return None
        # A host thread sleeps on a blocking event. Spinning would take a core from the optimizer.
        event = torch.cuda.Event(blocking=True)
        event.record(self.queue)
        return event

    def moment(self) -> torch.cuda.Event | float:
        """Marks the time at which the work so far ends: with a timing event on CUDA, or the clock on the host."""
        if self.queue is None:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(self.queue)
        return event

    def wait(self, event: Event) -> None:
        """Holds this stream's later work back until `event`."""
        if event is None:
            return
        if self.queue is None:
            event.synchronize()
        else:
            self.queue.wait_event(event)

    def drain(self) -> None:
        """Blocks the calling thread until this stream's work so far has ended."""
        Stream().wait(self.record())
