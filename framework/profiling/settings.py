"""The settings that an engine is planned and run with."""

from dataclasses import dataclass, field

from framework.errors import require
from framework.model.batch import Limits
from framework.optim.config import OptimizerConfig
from framework.plan.arrangement import Arrangement
from framework.plan.policies import SwapConfig
from framework.plan.schedules import ScheduleConfig


@dataclass(frozen=True)
class Settings:
    """All that the planner and the engine need of a job's config. Both front ends make one."""

    limits: Limits
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    swap: SwapConfig = field(default_factory=SwapConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    clip_norm: float | None = 1.0
    seed: int = 0
    early: bool = False  # whether updates run under the backward pass
    earlier: Arrangement | None = None  # a checkpoint's, to be repeated where it fits. It may have only positions
    trains: bool = True  # if not, only forward passes are measured and planned, as for a reference model
    least_workspace: int = 0  # for the temporaries of another engine, whose passes come between this one's steps
    host_to_leave: int = 0  # on each rank, for an engine that is made later. So much more goes to `swap.disk`
    shares_disk: bool = False  # whether `swap.disk` also serves another model, such as a teacher
    host_in_use: int = 0  # by this rank's store, if that is there already and is being planned for again
    host_promised: int = 0  # on each rank, to an engine that a real run would have loaded by now

    def __post_init__(self) -> None:
        require(not self.early or self.clip_norm is None, "Early updates cannot be clipped")
        require(not self.early or not self.optimizer.is_muon, "Muon has no early updates")

    @property
    def host_credit(self) -> int:
        """What to add to this rank's free host memory, to get what its store may take."""
        return self.host_in_use - self.host_promised

    @property
    def weighs_rounds(self) -> bool:
        """Whether a step that fits may run in rounds all the same, to spare the disk. A resumed run stays as it was."""
        return self.swap.name == "auto" and bool(self.swap.disk) and not self.earlier
