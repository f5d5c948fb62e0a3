"""Notes when each action of a step runs, on the device's clock for what is queued there."""

import time

import torch

from framework.ops.streams import Stream
from framework.plan.program import Program
from framework.plan.timeline import Span, Timeline

Moment = torch.cuda.Event | float


class Recorder:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._moments: dict[int, tuple[Moment, Moment]] = {}
        self._origin: tuple[Moment, float] = 0.0, 0.0

    def begin(self, idle: Stream) -> None:
        """Sets the two clocks side by side."""
        self._origin = idle.moment(), time.perf_counter()

    def note(self, at: int, start: Moment, end: Moment) -> None:
        self._moments[at] = start, end

    def timeline(self) -> Timeline:
        """Once the step is done."""
        spans = (Span(*map(self._seconds, self._moments[at])) for at in range(len(self._program.actions)))
        return Timeline(self._program, tuple(spans))

    def _seconds(self, moment: Moment) -> float:
        on_device, on_host = self._origin
        if isinstance(moment, float):
            return moment - on_host
        assert not isinstance(on_device, float)
        return on_device.elapsed_time(moment) / 1000
