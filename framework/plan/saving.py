"""What a block saves for its backward pass, and the order in which spare memory is best spent on saving more.

A block that saves less recomputes more. The two levels between the ends save what is dearest to recompute, so they buy
most of the speed for a part of the memory. `model/saving.py` applies a level to a block's graph.
"""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import NamedTuple


class Saving(StrEnum):
    """The levels, from the least memory to the most."""

    NOTHING = auto()  # but the block's input
    NARROW = auto()  # as MATMULS, but not the results of matmuls that widen, such as an MLP's first
    MATMULS = auto()  # the results of matmuls and attention. Elementwise work is done again
    ALL = auto()  # whatever autograd would


PARTIAL = (Saving.NARROW, Saving.MATMULS)


class Trade(NamedTuple):
    """What a level costs in bytes, and what it gains in seconds, against saving nothing."""

    size: float
    gain: float


def levels_by_worth(trades: Mapping[Saving, Trade]) -> list[Saving]:
    """Returns the levels to take all blocks through in turn, each the one that gains most for its further bytes.

    The first is always given, so that a search can try it. A later one must be faster than the one before.
    """
    levels: list[Saving] = []
    reached = Trade(0, 0)
    while further := {
        level: (trade.gain - reached.gain) / max(trade.size - reached.size, 1)
        for level, trade in trades.items()
        if not levels or trade.gain > reached.gain
    }:
        levels.append(max(further, key=further.__getitem__))
        reached = trades[levels[-1]]
    return levels
