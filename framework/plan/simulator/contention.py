"""Divides what the ranks of a machine compete for: each direction of each GPU's link, and the host's memory.

GPU 0 --down--> host memory --up--> GPU 1        a message without peer-to-peer access
GPU 0 <--up---- host memory                      GPU 0's weights, which share only the memory with it
                host memory --up--> GPU 1        GPU 1's weights, which share its link too
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(eq=False, slots=True)
class Capacity:
    """Something that carries `rate` bytes a second, for all its users together."""

    rate: float


Demands = Sequence[tuple[Capacity, float]]  # the bytes a second that a task asks of each, at its full speed


class Flow(Protocol):
    """A task that moves bytes."""

    demands: Demands
    speed: float  # its share of its full speed


def slow_to_capacity(flows: list[Flow]) -> None:
    """Lowers the flows' speeds until no capacity is exceeded.

    The users of the most overloaded capacity all slow down by one factor. What they then leave of other capacities
    goes to the remaining flows, which are treated in the same way.
    """
    taken: dict[Capacity, float] = {}
    while flows:
        asked: dict[Capacity, float] = {}
        for flow in flows:
            for capacity, rate in flow.demands:
                asked[capacity] = asked.get(capacity, 0.0) + rate * flow.speed
        narrowest, factor = None, 1.0
        for capacity, rate in asked.items():
            left = capacity.rate - taken.get(capacity, 0.0)
            if left < factor * rate * (1 - 1e-9):
                narrowest, factor = capacity, left / rate
        if narrowest is None:
            return
        remaining = []
        for flow in flows:
            if narrowest in dict(flow.demands):
                flow.speed *= factor
                for capacity, rate in flow.demands:
                    taken[capacity] = taken.get(capacity, 0.0) + rate * flow.speed
            else:
                remaining.append(flow)
        flows = remaining
