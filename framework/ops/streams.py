"""Streams and events that mean the same on CUDA and on the CPU.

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
    queue: torch.cuda.Stream | None = None  # with none, the host does the work

    @staticmethod
    def on(device: torch.device) -> "Stream":
        """Its few kernels go ahead of those of the default stream, which may be waiting for them."""
        return Stream(torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None)

    @staticmethod
    def in_use(device: torch.device) -> "Stream":
        return Stream(torch.cuda.current_stream(device) if device.type == "cuda" else None)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        if self.queue is None:
            yield
        else:
            with torch.cuda.device(self.queue.device), torch.cuda.stream(self.queue):
                yield

    def record(self) -> Event:
        if self.queue is None:
            return None
        # A host thread sleeps on a blocking event. Spinning would take a core from the optimizer.
        event = torch.cuda.Event(blocking=True)
        event.record(self.queue)
        return event

    def moment(self) -> torch.cuda.Event | float:
        """When the work so far ends: an event that will know, or the host's clock."""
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
        Stream().wait(self.record())
