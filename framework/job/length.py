"""A run's length and its periods, in steps and in epochs."""

import logging
import math
from fractions import Fraction

from framework.checkpoint.manifest import Progress
from framework.job.prepare import Prepared
from framework.sizes import count_of, parse_period

log = logging.getLogger(__name__)


def last_of(job: Prepared, start: Progress) -> Progress:
    """Returns the step and the count of rows at which the run will end."""
    train = job.config.train
    # Count on from `start`, since a run that is extended may have had a short step.
    if train.steps:
        return Progress(train.steps, start.rows + (train.steps - start.step) * train.batch_size)
    rows = max(round((train.epochs or 1) * len(job.rows)), 1)
    steps = math.ceil((rows - start.rows) / train.batch_size)
    return Progress(start.step + (steps if rows >= start.rows else min(steps, -1)), rows)


def ends_period(job: Prepared, key: str, every: float | str | None, progress: Progress) -> bool:
    """Whether the step that has led to `progress` ends a period of `every`, the value of the config's `key`."""
    if every is None:
        return False
    epoch, epochs_in_step = (Fraction(rows, len(job.rows)) for rows in (progress.rows, job.config.train.batch_size))
    return parse_period(key, every).ends_with(progress.step, epoch, epochs_in_step)


def check_warmup(job: Prepared, steps: int) -> None:
    """Warns if a run of `steps` steps would end before its learning rate has reached the peak."""
    warmup = job.config.lr_schedule.warmup_in(steps)
    if warmup > steps:
        log.warning(
            "The warm-up takes %d steps, but the run has %s, so the learning rate reaches only %.3g%% of optimizer.lr. "
            "Give a lower lr_schedule.warmup_steps, or lr_schedule.warmup_ratio in its place.",
            warmup,
            count_of(steps, "step", "steps"),
            100 * steps / warmup,
        )
