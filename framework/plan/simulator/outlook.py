"""Sums a layout's plans up in the few figures that layouts are compared by.

A search's worker sends these back, since the plans take as long to unpickle as to build.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from framework.plan.placement import Placement
from framework.plan.planner import Plan, Planner, Room
from framework.plan.simulator.clock import simulate
from framework.plan.timeline import Timeline, lost_shares
from framework.plan.tuning import tuned


@dataclass(frozen=True)
class Outlook:
    """A layout's simulated speed, and its memory."""

    seconds: float  # of a step
    busy: float  # the share of it in which a GPU computes
    device: int  # the bytes on the fullest GPU
    host: int  # of all ranks
    host_need: int  # the same, with what stands for the device where that is host memory too

    @staticmethod
    def of(planner: Planner, plans: Sequence[Plan], rooms: Sequence[Room], timelines: Sequence[Timeline]) -> "Outlook":
        """Takes a plan, a room and a simulated timeline for each position."""
        replicas = planner.owners.replicas
        footprints = [(plan.footprint, room) for plan, room in zip(plans, rooms, strict=True)]
        return Outlook(
            seconds=planner.rounds * max(timeline.seconds for timeline in timelines),
            busy=1 - sum(lost_shares(timelines).values()),
            device=max(footprint.device + room.workspace for footprint, room in footprints),
            host=replicas * sum(footprint.host for footprint, _ in footprints),
            host_need=replicas * sum(room.host_need(footprint) for footprint, room in footprints),
        )


def outlook_when_tuned(
    planner: Planner, placements: Sequence[Placement], rooms: Sequence[Room], is_auto: bool
) -> Outlook:
    """Returns the outlook of the plans that a run would have, without proving them sound."""
    planner, placements = tuned(planner, placements, rooms, is_auto)
    plans = list(map(planner.plan, planner.owners.first_replica, placements))
    rates = [room.rates for room in rooms if room.rates]
    return Outlook.of(planner, plans, rooms, simulate([plan.training for plan in plans], planner.profile, rates))
