"""Shows a run's steps and evaluations, with its speed, memory and time left, on standard output."""

import sys
import textwrap
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import timedelta

from framework.console import ProgressBar, write_line
from framework.report.metrics import Evaluation, Reporter, StepMetrics
from framework.report.printable import printable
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

    def evaluation(self, evaluation: Evaluation) -> None:
        for line in describe_evaluation(evaluation, f"step {evaluation.step}/{self._steps}"):
            write_line(sys.stdout, line)

    def close(self) -> None:
        self._bar.close()

    def _describe(self, metrics: StepMetrics) -> str:
        seconds = sum(step.seconds for step in self._recent)
        tokens = sum(step.tokens for step in self._recent)
        steps_left = self._steps - metrics.step
        time_left = timedelta(seconds=round(steps_left * seconds / len(self._recent)))
        parts = [f"step {metrics.step}/{self._steps}", f"loss {metrics.loss:.4f}", *_shown(metrics.figures)]
        parts += [f"lr {metrics.lr:.2e}", f"grad norm {metrics.grad_norm:.3g}", f"epoch {metrics.epoch:.2f}"]
        parts.append(f"{tokens / seconds:,.0f} tokens/s")
        if metrics.gpu_bytes:
            parts.append(f"GPU {format_size(metrics.gpu_bytes)}")
        parts += [f"host {format_size(metrics.host_bytes)}", f"{time_left} left"]
        return "  ".join(parts)


def describe_evaluation(evaluation: Evaluation, title: str) -> Iterator[str]:
    """Yields an evaluation's lines: its figures after `title`, then each prompt and its answer."""
    parts = [title]
    if evaluation.loss is not None:
        parts += [f"eval loss {evaluation.loss:.4f}", *_shown(evaluation.figures)]
        by_source = {key.removeprefix("loss/"): loss for key, loss in evaluation.figures.items() if "/" in key}
        parts += [f"{source} {loss:.4f}" for source, loss in by_source.items()]
    yield printable("  ".join(parts))
    for sample in evaluation.samples:
        yield f"  > {printable(sample['prompt'])}"
        answer = sample["text"] + ("" if sample["stopped"] else " [cut at report.max_new_tokens]")
        yield textwrap.indent(printable(answer, keep="\n\t"), "    ")


def _shown(figures: Mapping[str, float]) -> list[str]:
    """Words the figures of an objective that tell most. The others go only to the metrics."""
    names = [name for name in ("accuracy", "token_accuracy", "margin") if name in figures]
    return [f"{name.replace('_', ' ')} {figures[name]:.3f}" for name in names]
