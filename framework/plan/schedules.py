"""The order in which a rank takes its stages."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from framework.errors import require_choice
from framework.plan.ownership import Owners, layers_of


@dataclass(frozen=True)
class Turn:
    """Some micro-batches cross one stage in one direction.

    The head has no backward turn: it yields its gradients with the loss, chunk by chunk.
    """

    forward: bool
    layers: tuple[int, ...]  # in the order that they run
    micro_batches: range


Schedule = Callable[[Owners, int, int], list[Turn]]


def looped(owners: Owners, rank: int, micro_batches: int) -> list[Turn]:
    """Every layer is a stage, which all micro-batches cross before the rank starts its next one.

    rank 0   0a 0b 2a 2b .. 4a 4b .. 2a 2b 0a 0b        digits are layers,
    rank 1   .. 1a 1b 3a 3b .. 3a 3b 1a 1b ..           letters micro-batches
    """
    layers = layers_of(owners, rank)
    everyone = range(micro_batches)
    forwards = [Turn(True, (layer,), everyone) for layer in layers]
    return forwards + [Turn(False, (layer,), everyone) for layer in reversed(layers) if layer != len(owners) - 1]


def in_waves(schedule: Schedule, owners: Owners, rank: int, micro_batches: int, wave: int | None) -> list[Turn]:
    """The schedule, once for each wave of micro-batches."""
    size = wave or micro_batches
    return [
        replace(turn, micro_batches=range(first + turn.micro_batches.start, first + turn.micro_batches.stop))
        for first in range(0, micro_batches, size)
        for turn in schedule(owners, rank, min(size, micro_batches - first))
    ]


SCHEDULES: dict[str, Schedule] = {"looped": looped}


@dataclass(frozen=True)
class ScheduleConfig:
    name: str = "looped"
    owners: list[int] | None = None

    def __post_init__(self) -> None:
        require_choice("schedule", self.name, tuple(SCHEDULES))
