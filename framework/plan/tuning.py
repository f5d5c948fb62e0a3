"""Improves a pipeline's plans by simulating its positions together.

Each rank chooses its placement alone, as if the others were never late. So it cannot see what its choices cost them.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from framework.plan.placement import Placement
from framework.plan.planner import Planner, Room
from framework.plan.simulator import simulate

_GAIN = 0.998  # a change must shorten the step by this factor, so that noise does not buy complexity


def tuned(
    planner: Planner, placements: Sequence[Placement], rooms: Sequence[Room], may_change_placements: bool
) -> tuple[Planner, list[Placement]]:
    """Returns the planner and the placements, with whichever of these changes make the whole pipeline faster.

    - The updates are paced (`passes/pacing.py`), which changes no result.
    - The CPU does the updates that the ranks would relay. A relay holds up a rank's first upload, and so all later
      positions, which that rank does not see.

    `placements` and `rooms` are by position. Only a schedule that fills bubbles is tuned, and only with known rates.
    """
    rates = [room.rates for room in rooms if room.rates]
    if not (planner.schedule.fills_bubbles and planner.trains and planner.owners.depth > 1 and rates):
        return planner, list(placements)

    def seconds(planner: Planner, placements: Sequence[Placement]) -> float:
        plans = list(map(planner.plan, planner.owners.first_replica, placements))
        for plan, room in zip(plans, rooms, strict=True):
            if room.budget is not None and plan.footprint.device > room.budget - room.workspace:
                return math.inf
        timelines = simulate([plan.training for plan in plans], planner.profile, rates)
        return max(timeline.seconds for timeline in timelines)

    choices = [tuple(placements)]
    if may_change_placements:
        choices.append(tuple(_without_relays(planner, placement) for placement in placements))
    best, least = (planner, placements), math.inf
    for candidate in itertools.product((planner, replace(planner, paces_updates=True)), dict.fromkeys(choices)):
        if (time := seconds(*candidate)) < _GAIN * least:
            best, least = candidate, time
    return best[0], list(best[1])


def _without_relays(planner: Planner, placement: Placement) -> Placement:
    """Leaves only Muon's relays, since the CPU cannot do those updates."""
    muons = (bundle for bundle in placement.relayed if planner.profile.bundles[bundle].matrices)
    return replace(placement, relayed=frozenset(muons))
