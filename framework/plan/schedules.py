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


def in_waves(turns: list[Turn], wave: int | None, start: int) -> list[Turn]:
    """The layers from `start` on take one wave of micro-batches forward and back before the next. For a single rank.

    0a 0b 1a 1b  2a 3a 2a  2b 3b 2b  1a 1b 0a 0b        waves of one, from layer 2
    """
    if wave is None:
        return turns
    inner = [at for at, turn in enumerate(turns) if min(turn.layers) >= start]
    waves = [
        replace(turns[at], micro_batches=turns[at].micro_batches[first : first + wave])
        for first in range(0, len(turns[inner[0]].micro_batches), wave)
        for at in inner
    ]
    return turns[: inner[0]] + waves + turns[inner[-1] + 1 :]


SCHEDULES: dict[str, Schedule] = {"looped": looped}


@dataclass(frozen=True)
class ScheduleConfig:
    name: str = "looped"
    owners: list[int] | None = None

    def __post_init__(self) -> None:
        require_choice("schedule", self.name, tuple(SCHEDULES))
