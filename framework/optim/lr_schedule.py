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

    def __post_init__(self) -> None:
        require_choice("lr_schedule", self.name, tuple(_CURVES))
        require(self.warmup_steps >= 0, f"lr_schedule.warmup_steps is {self.warmup_steps}, but must be 0 or more")
        require(0 <= self.final_ratio <= 1, f"lr_schedule.final_ratio is {self.final_ratio}, but must be from 0 to 1")


def lr_factor(config: LrScheduleConfig, step: int, steps: int) -> float:
    """Returns what the learning rate is multiplied by at `step` of `steps`, counting from 1.

    Neither the first step nor the last is spent at a rate of zero.
    """
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    curve = _CURVES[config.name](progress)
    return curve + config.final_ratio * (1 - curve)
