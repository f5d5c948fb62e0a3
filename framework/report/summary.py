"""Prints a run's closing summary: its mean speed, and where time was lost."""

import logging
from collections.abc import Mapping

from framework.plan.timeline import Delay
from framework.report.metrics import Reporter, StepMetrics
from framework.report.plans import describe_losses

log = logging.getLogger(__name__)


class Summary(Reporter):
    """Adds up the steps after the first, and logs their means when it is closed."""

    def __init__(self) -> None:
        self._steps, self._tokens, self._seconds, self._flops = 0, 0, 0.0, 0.0
        self._warm = False
        self._lost: list[Mapping[Delay, float]] = []

    def step(self, metrics: StepMetrics) -> None:
        if self._warm:  # the first warms up, and has no update to apply
            self._steps += 1
            self._tokens += metrics.tokens
            self._seconds += metrics.seconds
            self._flops += metrics.tflops * metrics.seconds
            if metrics.lost:
                self._lost.append(metrics.lost)
        self._warm = True

    def close(self) -> None:
        if self._steps:
            speed = f"{self._tokens / self._seconds:,.0f} tokens/s"
            speed += f" ({self._flops / self._seconds:.3g} model TFLOP/s on each rank)"
            log.info("After the first step: %.3g s a step, %s", self._seconds / self._steps, speed)
        if self._lost:
            shares = {delay: sum(lost[delay] for lost in self._lost) / len(self._lost) for delay in self._lost[0]}
            log.info("Of that time, compute lost %s", describe_losses(shares))
