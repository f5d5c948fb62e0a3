"""Shows how a run is going: a live bar on a terminal, and plain lines elsewhere."""

import math
import sys
from collections import deque
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from framework.console import write_line
from framework.report.metrics import Reporter, StepMetrics
from framework.sizes import format_size

_SECONDS_BETWEEN_LINES = 2.0


class ProgressDisplay(Reporter):
    def __init__(self, steps: int, done: int = 0) -> None:
        self._steps, self._first = steps, done + 1
        self._recent: deque[StepMetrics] = deque(maxlen=20)
        self._unshown = math.inf  # seconds of steps since the last line
        self._bar: Progress | None = None
        console = Console(highlight=False)
        if sys.stdout.isatty() and not console.is_dumb_terminal:
            text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False))
            self._bar = Progress(BarColumn(bar_width=12), text, console=console, refresh_per_second=2)
            self._task = self._bar.add_task(f"step {done}/{steps}", total=steps, completed=done)
            self._bar.start()

    def step(self, metrics: StepMetrics) -> None:
        if metrics.step == self._first + 1:
            self._recent.clear()  # the first step warms up, and has no update to apply
        self._recent.append(metrics)
        self._unshown += metrics.seconds
        if self._bar is not None:
            self._bar.update(self._task, completed=metrics.step, description=self._describe(metrics))
        elif self._unshown >= _SECONDS_BETWEEN_LINES or metrics.step == self._steps:
            write_line(sys.stdout, self._describe(metrics))
            self._unshown = 0.0

    def evaluation(self, step: int, loss: float) -> None:
        write_line(sys.stdout, f"step {step}/{self._steps}  eval loss {loss:.4f}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def _describe(self, metrics: StepMetrics) -> str:
        seconds = sum(step.seconds for step in self._recent)
        left = timedelta(seconds=round((self._steps - metrics.step) * seconds / len(self._recent)))
        parts = [
            f"step {metrics.step}/{self._steps}",
            f"loss {metrics.loss:.4f}",
            f"{sum(step.tokens for step in self._recent) / seconds:,.0f} tokens/s",
            *([f"GPU {format_size(metrics.gpu_bytes)}"] if metrics.gpu_bytes else []),
            f"host {format_size(metrics.host_bytes)}",
            f"{left} left",
        ]
        return "  ".join(parts)
