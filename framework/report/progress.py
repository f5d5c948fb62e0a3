"""Shows a run's step, loss, speed, memory and time left on standard output."""

import sys
from collections import deque
from collections.abc import Mapping
from datetime import timedelta

from framework.console import ProgressBar, write_line
from framework.report.metrics import Reporter, StepMetrics
from framework.sizes import format_size


class ProgressDisplay(Reporter):
    """Follows a run of `steps` steps, of which `done` were taken before it was resumed."""

    def __init__(self, steps: int, done: int = 0) -> None:
        self._steps, self._first = steps, done + 1
        self._recent: deque[StepMetrics] = deque(maxlen=20)  # the speed is their mean
        self._seconds = 0.0
        self._bar = ProgressBar(sys.stdout, seconds_between_lines=2)
        if self._bar.is_live:
            self._bar.show(done / max(steps, 1), f"step {done}/{steps}")

    def step(self, metrics: StepMetrics) -> None:
        if metrics.step == self._first + 1:
            self._recent.clear()  # the first step warms up, and has no update to apply
        self._recent.append(metrics)
        self._seconds += metrics.seconds
        self._bar.show(metrics.step / self._steps, self._describe(metrics), self._seconds)

    def evaluation(self, step: int, loss: float, figures: Mapping[str, float] | None = None) -> None:
        write_line(
            sys.stdout, "  ".join([f"step {step}/{self._steps}", f"eval loss {loss:.4f}", *_shown(figures or {})])
        )

    def close(self) -> None:
        self._bar.close()

    def _describe(self, metrics: StepMetrics) -> str:
        seconds = sum(step.seconds for step in self._recent)
        tokens = sum(step.tokens for step in self._recent)
        steps_left = self._steps - metrics.step
        time_left = timedelta(seconds=round(steps_left * seconds / len(self._recent)))
        parts = [f"step {metrics.step}/{self._steps}", f"loss {metrics.loss:.4f}", *_shown(metrics.figures)]
        parts.append(f"{tokens / seconds:,.0f} tokens/s")
        if metrics.gpu_bytes:
            parts.append(f"GPU {format_size(metrics.gpu_bytes)}")
        parts += [f"host {format_size(metrics.host_bytes)}", f"{time_left} left"]
        return "  ".join(parts)


def _shown(figures: Mapping[str, float]) -> list[str]:
    """Words the two figures of an objective that tell most. The others go only to the metrics."""
    return [f"{name} {figures[name]:.3f}" for name in ("accuracy", "margin") if name in figures]
