"""What a schedule is: a function that gives each rank its turns."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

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
class SplitTurn(Turn):
    """A block's backward turn, in which some micro-batches may leave their weights' gradients for the step's end."""

    deferred: range


@dataclass(frozen=True)
class WeightsTurn(Turn):
    """Makes the weights' gradients that a `SplitTurn` left. `passes/splitting.py` adds it."""


@dataclass(frozen=True)
class Schedule:
    """A function that gives each rank its turns, and how the planner must lay the layers out for it."""

    turns: Callable[[Owners, int, int], list[Turn]]  # from the owners, a rank and the number of micro-batches
    one_stage: bool  # whether a rank's layers are one run, whose weights stay on the device throughout a step
    fills_bubbles: ClassVar[bool] = False

    def forwards_first(self, owners: Owners, micro_batches: int) -> bool:
        """Whether each rank takes all micro-batches through its blocks before it takes any back."""
        for rank in owners.first_replica:
            turns = self.turns(owners, rank, micro_batches)
            directions = [turn.forward for turn in turns if turn.layers != (owners.head,)]
            if directions != sorted(directions, reverse=True):
                return False
        return True


class FillingSchedule(Schedule):
    """A looped schedule for which the planner also moves the stem's work, and the head's sum, into the bubbles."""

    fills_bubbles = True
