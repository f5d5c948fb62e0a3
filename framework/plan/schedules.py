"""The order in which a rank takes its stages."""

from bisect import bisect_left
from dataclasses import InitVar, dataclass, replace

from framework.errors import require, require_choice
from framework.plan.ownership import Owners
from framework.plan.plugins.own_schedule import checked_schedule
from framework.plan.plugins.plugin import Plugin, name_of, plugin_of
from framework.plan.turns import Schedule, Turn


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
    body = [layer for layer in layers if layer != owners.head]
    head = [owners.head] if owners.head in layers else []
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
        if micro < micro_batches:
            turns.append(_turn(True, layers, micro))
        if micro >= ahead:
            turns.append(_turn(False, back, micro - ahead))
    return [turn for turn in turns if turn.layers]


def _turn(forward: bool, layers: list[int], micro_batch: int) -> Turn:
    return Turn(forward, tuple(layers), range(micro_batch, micro_batch + 1))


def in_waves(turns: list[Turn], wave: int | None, start: int) -> list[Turn]:
    """The layers from `start` on take one wave of micro-batches forward and back before the next. For a depth of 1.

    0a 0b 1a 1b  2a 3a 2a  2b 3b 2b  1a 1b 0a 0b        waves of one, from layer 2
    """
    if wave is None:
        return turns
    outer = [replace(turn, layers=tuple(layer for layer in turn.layers if layer < start)) for turn in turns]
    inner = [replace(turn, layers=tuple(layer for layer in turn.layers if layer >= start)) for turn in turns]
    firsts = range(0, max(turn.micro_batches.stop for turn in turns), wave)
    waves = [_within(turn, first, first + wave) for first in firsts for turn in inner if turn.layers]
    ordered = [*(turn for turn in outer if turn.forward), *waves, *(turn for turn in outer if not turn.forward)]
    return [turn for turn in ordered if turn.layers and turn.micro_batches]


def _within(turn: Turn, start: int, stop: int) -> Turn:
    own = turn.micro_batches
    return Turn(turn.forward, turn.layers, own[bisect_left(own, start) : bisect_left(own, stop)])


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
    plugin: InitVar[Plugin | None] = None

    @staticmethod
    def of(name_or_schedule: str | Schedule) -> "ScheduleConfig":
        """A built-in schedule by its name, or a user's own."""
        if isinstance(name_or_schedule, str):
            return ScheduleConfig(name_or_schedule)
        name = name_of(getattr(name_or_schedule, "turns", name_or_schedule))
        return ScheduleConfig(name, plugin=Plugin(checked_schedule(name, name_or_schedule)))

    @property
    def schedule(self) -> Schedule:
        return plugin.value if (plugin := plugin_of(self)) else SCHEDULES[self.name]

    def __post_init__(self, plugin: Plugin | None) -> None:
        object.__setattr__(self, "plugin", plugin)
        if plugin is None:
            require_choice("schedule", self.name, tuple(SCHEDULES))
        require(self.owners != [], "schedule.owners is empty")
        require(self.owners or not self.head_owners, "schedule.head_owners needs schedule.owners")
        if self.schedule.one_stage:
            require(
                (self.owners or []) == sorted(self.owners or []) and not self.head_owners,
                f"schedule={self.name} gives each rank one run of layers, so schedule.owners must never fall, and "
                "schedule.head_owners must be null. Use schedule=looped for any other split.",
            )
