"""The order in which a rank takes its stages."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from framework.errors import require, require_choice
from framework.plan.ownership import Owners


@dataclass(frozen=True)
class Turn:
    """Some micro-batches cross one stage in one direction.

    The head has no backward turn: it yields its gradients with the loss, chunk by chunk.
    """

    forward: bool
    layers: tuple[int, ...]  # in the order that they run
    micro_batches: range


@dataclass(frozen=True)
class Schedule:
    turns: Callable[[Owners, int, int], list[Turn]]  # of a rank, for so many micro-batches
    one_stage: bool  # whether a rank's layers are one run, whose weights stay on the device throughout a step

    def forwards_first(self, owners: Owners, micro_batches: int) -> bool:
        """Whether each rank takes all micro-batches through its blocks before it takes any back."""
        turns = (self.turns(owners, rank, micro_batches) for rank in owners.first_replica)
        orders = ([turn.forward for turn in own if turn.layers != (owners.head,)] for own in turns)
        return all(order == sorted(order, reverse=True) for order in orders)


def looped(owners: Owners, rank: int, micro_batches: int) -> list[Turn]:
    """Every layer is a stage, which all micro-batches cross before the rank starts its next one.

    rank 0   0a 0b 2a 2b .. 4a 4b .. 2a 2b 0a 0b        digits are layers,
    rank 1   .. 1a 1b 3a 3b .. 3a 3b 1a 1b ..           letters micro-batches
    """
    layers = owners.layers_of(rank)
    forwards = [Turn(True, (layer,), owners.micro_batches_of(rank, layer, micro_batches)) for layer in layers]
    return forwards + [replace(turn, forward=False) for turn in reversed(forwards) if turn.layers != (owners.head,)]


def gpipe(owners: Owners, rank: int, micro_batches: int) -> list[Turn]:
    """All micro-batches go forward, then all go back. The head goes with the latter, where most of its work belongs.

    rank 0   Fa Fb Fc .. .. .. .. Ba .. Bb .. Bc
    rank 1   .. Fa Fb Fc Ha Ba Hb Bb Hc Bc
    """
    layers = owners.layers_of(rank)
    body, head = [layer for layer in layers if layer != owners.head], [owners.head] * (owners.head in layers)
    if not body:  # no gradient is taken from this rank until it has room for every input
        return [Turn(True, (owners.head,), range(micro_batches))]
    turns = [_turn(True, body, micro) for micro in range(micro_batches)]
    for micro in range(micro_batches):
        turns += [_turn(True, head, micro), _turn(False, body[::-1], micro)]
    return [turn for turn in turns if turn.layers]


def one_f_one_b(owners: Owners, rank: int, micro_batches: int) -> list[Turn]:
    """A rank runs ahead by a micro-batch for each rank after it, then alternates.

    rank 0   Fa Fb .. Ba Fc Bb .. Bc
    rank 1   .. Fa Ba Fb Bb Fc Bc ..
    """
    layers, ahead = owners.layers_of(rank), owners.depth - 1 - rank // owners.replicas
    back = [layer for layer in reversed(layers) if layer != owners.head]
    turns = []
    for micro in range(micro_batches + ahead):
        turns += [_turn(True, layers, micro)] * (micro < micro_batches)
        turns += [_turn(False, back, micro - ahead)] * (micro >= ahead)
    return [turn for turn in turns if turn.layers]


def _turn(forward: bool, layers: list[int], micro_batch: int) -> Turn:
    return Turn(forward, tuple(layers), range(micro_batch, micro_batch + 1))


def in_waves(turns: list[Turn], wave: int | None, start: int) -> list[Turn]:
    """The layers from `start` on take one wave of micro-batches forward and back before the next. For a depth of 1.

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


SCHEDULES = {
    "looped": Schedule(looped, one_stage=False),
    "gpipe": Schedule(gpipe, one_stage=True),
    "1f1b": Schedule(one_f_one_b, one_stage=True),
}


@dataclass(frozen=True)
class ScheduleConfig:
    name: str = "looped"
    owners: list[int] | None = None
    head_owners: list[int] | None = None

    @property
    def schedule(self) -> Schedule:
        return SCHEDULES[self.name]

    def __post_init__(self) -> None:
        require_choice("schedule", self.name, tuple(SCHEDULES))
        require(self.owners != [], "schedule.owners is empty")
        require(self.owners or not self.head_owners, "schedule.head_owners needs schedule.owners")
        if SCHEDULES[self.name].one_stage:
            require(
                (self.owners or []) == sorted(self.owners or []) and not self.head_owners,
                f"schedule={self.name} gives each rank one run of layers, so schedule.owners must never fall, and "
                "schedule.head_owners must be null. Use schedule=looped for any other split.",
            )
