"""The built-in schedules, which give the order of a rank's work in a step, and the `schedule` config group.

A looped step
-------------
The default schedule takes all micro-batches across one layer before the rank starts its next. So a layer's weights
are uploaded once for each direction, whatever the batch size. Here one rank takes micro-batches a and b through a
stem (0), two blocks and a head (3), and uploads one turn ahead (`lookahead=1`). Time runs to the right:

    upload     w0  w1      w2      w3              w1      w0                   w: a layer's weights
    compute        F0a F0b F1a F1b F2a F2b L3a L3b B2a B2b B1a B1b B0a B0b      F: forward, L: loss, B: backward
    download                                       g3      g2      g1      g0   g: its gradient, summed over a and b

Layer 2 is needed again so soon that its weights stay. The head yields its gradients with the loss, so it has no
backward turn. The price is that each layer's input is saved for every micro-batch until its backward pass.

In a pipeline the layers are dealt round the ranks, so a micro-batch loops through them several times. A rank starts
on a micro-batch as soon as the rank before it has sent that one on:

    rank 0     F0a F0b F2a F2b B2a B2b B0a B0b
    rank 1     ... F1a F1b L3a L3b B1a B1b ...

`gpipe` and `1f1b` instead give each rank one run of layers, whose weights stay on the device throughout the step.
A new schedule is a function like these, an entry in `SCHEDULES` and a YAML file in the `schedule` config group.
"""

from bisect import bisect_left
from dataclasses import InitVar, dataclass, replace

from framework.errors import require, require_choice
from framework.plan.ownership import Owners
from framework.plan.plugins.own_schedule import checked_schedule
from framework.plan.plugins.plugin import Plugin, name_of, plugin_of
from framework.plan.turns import FillingSchedule, Schedule, SplitTurn, Turn


def looped(owners: Owners, rank: int, micro_batches: int) -> list[Turn]:
    """Makes every layer a stage, which all micro-batches cross before the rank starts its next one."""
    layers = owners.layers_of(rank)
    forwards = [Turn(True, (layer,), owners.micro_batches_of(rank, layer, micro_batches)) for layer in layers]
    backwards = [replace(turn, forward=False) for turn in reversed(forwards) if turn.layers != (owners.head,)]
    return forwards + backwards


def zero_bubble(owners: Owners, rank: int, micro_batches: int) -> list[Turn]:
    """As `looped`, but a rank's first backward turn leaves weights' gradients for the bubble at the step's end.

    That bubble has room for as many passes as there are blocks below the rank's lowest, which the last micro-batch
    has still to cross. `passes/splitting.py` has a timeline. The stem's backward pass is all for its weights, so the
    rank that has it needs nothing more to fill its bubble.
    """
    turns = looped(owners, rank, micro_batches)
    lowest = owners.layers_of(rank)[0]
    first = next((index for index, turn in enumerate(turns) if not turn.forward), None)
    if first is not None and lowest > 1:
        turn = turns[first]
        deferred = turn.micro_batches[: min(lowest, owners.depth) - 1]
        turns[first] = SplitTurn(False, turn.layers, turn.micro_batches, deferred)
    return turns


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
    layers = owners.layers_of(rank)
    position = rank // owners.replicas
    ahead = owners.depth - 1 - position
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
    """Reorders turns so that layers from `start` on take one wave of micro-batches forward and back at a time.

    This is for a pipeline of depth 1. With digits for layers and letters for micro-batches:

        0a 0b 1a 1b  2a 3a 2a  2b 3b 2b  1a 1b 0a 0b        waves of one, from layer 2
    """
    if wave is None:
        return turns
    outer = [replace(turn, layers=tuple(layer for layer in turn.layers if layer < start)) for turn in turns]
    inner = [replace(turn, layers=tuple(layer for layer in turn.layers if layer >= start)) for turn in turns]
    firsts = range(0, max(turn.micro_batches.stop for turn in turns), wave)
    waves = [_within(turn, first, first + wave) for first in firsts for turn in inner if turn.layers]
    before = [turn for turn in outer if turn.forward]
    after = [turn for turn in outer if not turn.forward]
    ordered = before + waves + after
    return [turn for turn in ordered if turn.layers and turn.micro_batches]


def _within(turn: Turn, start: int, stop: int) -> Turn:
    """Returns the turn with only its micro-batches from `start` up to `stop`."""
    first = bisect_left(turn.micro_batches, start)
    end = bisect_left(turn.micro_batches, stop)
    return Turn(turn.forward, turn.layers, turn.micro_batches[first:end])


AUTO = "auto"  # stands for `looped`, until the job has chosen one of these
SCHEDULES = {
    "looped": Schedule(looped, one_stage=False),
    "gpipe": Schedule(gpipe, one_stage=True),
    "1f1b": Schedule(one_f_one_b, one_stage=True),
    "zero_bubble": FillingSchedule(zero_bubble, one_stage=False),
}


@dataclass(frozen=True)
class ScheduleConfig:
    """Names the schedule. `owners` may fix each layer's position, and `head_owners` add positions for the head."""

    name: str = "looped"
    owners: list[int] | None = None
    head_owners: list[int] | None = None
    plugin: InitVar[Plugin | None] = None

    @staticmethod
    def of(name_or_schedule: str | Schedule) -> "ScheduleConfig":
        """Makes the config from a built-in schedule's name, or from a user's own schedule."""
        if isinstance(name_or_schedule, str):
            require_choice("schedule", name_or_schedule, tuple(SCHEDULES))  # only the command line settles `auto`
            return ScheduleConfig(name_or_schedule)
        name = name_of(getattr(name_or_schedule, "turns", name_or_schedule))
        return ScheduleConfig(name, plugin=Plugin(checked_schedule(name, name_or_schedule)))

    @property
    def schedule(self) -> Schedule:
        plugin = plugin_of(self)
        return plugin.value if plugin else SCHEDULES["looped" if self.name == AUTO else self.name]

    def __post_init__(self, plugin: Plugin | None) -> None:
        object.__setattr__(self, "plugin", plugin)
        if plugin is None:
            require_choice("schedule", self.name, (*SCHEDULES, AUTO))
        require(self.owners != [], "schedule.owners is empty")
        require(self.owners or not self.head_owners, "schedule.head_owners needs schedule.owners")
        if self.schedule.one_stage:
            require(
                (self.owners or []) == sorted(self.owners or []) and not self.head_owners,
                f"schedule={self.name} gives each rank one run of layers, so schedule.owners must never fall, and "
                "schedule.head_owners must be null. Use schedule=looped for any other split.",
            )
