"""The learning rate of each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from framework.errors import require, require_choice

# From progress in [0, 1) to a factor that starts at 1.
_CURVES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


@dataclass(frozen=True)
class LrScheduleConfig:
    """The `lr_schedule` config group: a linear warm-up, then a curve down to `final_ratio` of the rate."""

    name: str = "constant"
    warmup_steps: int = 0
    final_ratio: float = 0.0
    warmup_ratio: float | None = None  # the share of the run's steps, in place of `warmup_steps`

    def __post_init__(self) -> None:
        require_choice("lr_schedule", self.name, tuple(_CURVES))
        require(self.warmup_steps >= 0, f"lr_schedule.warmup_steps is {self.warmup_steps}, but must be 0 or more")
        require(0 <= self.final_ratio <= 1, f"lr_schedule.final_ratio is {self.final_ratio}, but must be from 0 to 1")
        if (ratio := self.warmup_ratio) is not None:
            require(0 <= ratio <= 1, f"lr_schedule.warmup_ratio is {ratio}, but must be from 0 to 1")
            require(not self.warmup_steps, "Give lr_schedule.warmup_ratio or lr_schedule.warmup_steps, not both")

    def warmup_in(self, steps: int) -> int:
        """Returns the length of the warm-up in a run of `steps` steps. A share is rounded up."""
        # Rounded first, since 0.07 * 100 is a little over 7.
        return math.ceil(round(self.warmup_ratio * steps, 6)) if self.warmup_ratio else self.warmup_steps


def lr_factor(config: LrScheduleConfig, step: int, steps: int) -> float:
    """Returns what the learning rate is multiplied by at `step` of `steps`, counting from 1.

    Neither the first step nor the last is spent at a rate of zero.
    """
    warmup = config.warmup_in(steps)
    if step <= warmup:
        return step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
    curve = _CURVES[config.name](progress)
    return curve + config.final_ratio * (1 - curve)
