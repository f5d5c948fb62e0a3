"""Notes when each action of a step runs, on the device's clock for what is queued there."""

import time

import torch

from framework.ops.streams import Stream
from framework.plan.program import Program
from framework.plan.timeline import Span, Timeline

Moment = torch.cuda.Event | float


class Recorder:
    """Collects the start and end of each action during one run of a program, and makes a `Timeline` of them."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._moments: dict[int, tuple[Moment, Moment]] = {}
        self._origin: tuple[Moment, float] = 0.0, 0.0

    def begin(self, idle: Stream) -> None:
        """Reads the device's clock and the host's together, as time zero. The stream must be idle."""
        self._origin = idle.moment(), time.perf_counter()

    def note(self, index: int, start: Moment, end: Moment) -> None:
        """Notes the times of the action at this index in the program."""
        self._moments[index] = start, end

    def timeline(self) -> Timeline:
        """Returns the times in seconds. Call it once the step is done."""
        spans = (Span(*map(self._seconds, self._moments[index])) for index in range(len(self._program.actions)))
        return Timeline(self._program, tuple(spans))

    def _seconds(self, moment: Moment) -> float:
        on_device, on_host = self._origin
        if isinstance(moment, float):
            return moment - on_host
        assert not isinstance(on_device, float)
        return on_device.elapsed_time(moment) / 1000
