"""The settings for how often a job saves a checkpoint, and how many it keeps."""

from dataclasses import dataclass

from framework.errors import require
from framework.sizes import parse_duration, parse_period


@dataclass(frozen=True)
class CheckpointConfig:
    every: int | float | str | None = None  # steps or epochs between saves
    interval: str | None = "30min"  # time between saves
    keep: int = 2
    retune: bool = False  # whether a resumed run may change its learning rate and the like
    best: bool = False  # whether the weights of the best evaluation are kept, and exported

    def __post_init__(self) -> None:
        if self.every is not None:
            parse_period("checkpoint.every", self.every)
        require(self.keep >= 0, f"checkpoint.keep is {self.keep}, but must be 0 or more")
        require(self.keep or not self.every, "checkpoint.every has no effect with checkpoint.keep=0")
        require(self.keep or not self.best, "checkpoint.best needs a checkpoint.keep of 1 or more")
        parse_duration("checkpoint.interval", self.interval)
