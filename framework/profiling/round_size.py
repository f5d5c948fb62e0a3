"""Chooses how to split a step into rounds, from one planner for each round size, the longest first."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from framework.errors import HeadraceError
from framework.plan.placement import Placement
from framework.plan.planner import Planner, Room
from framework.plan.simulator import simulate
from framework.plan.timeline import Delay

_GAIN = 0.05  # the share of a step that shorter rounds must save, so that noise in the rates does not choose them

Placed = TypeVar("Placed")


def first_that_fits(
    planners: Sequence[Planner], place: Callable[[Planner], Placed], fits_host: Callable[[Planner, Placed], bool]
) -> tuple[Planner, Placed]:
    """Returns the first planner that `place` does not refuse and that fits the host, with what `place` gave for it.

    If none fits the host, it is the first that fits the device, for the caller to refuse.
    """
    fitting_device, refusals = [], []
    for planner in planners:
        try:
            placed = place(planner)
        except HeadraceError as refusal:
            refusals.append(refusal)
            continue
        if fits_host(planner, placed):
            return planner, placed
        fitting_device.append((planner, placed))
    if not fitting_device:
        raise refusals[-1]  # which names the least that would do
    return fitting_device[0]


def sparing_the_disk(
    planners: Sequence[Planner],
    place: Callable[[Planner], Placed],
    fits_host: Callable[[Planner, Placed], bool],
    by_position: Callable[[Placed], Sequence[tuple[Room, Placement]]],
) -> tuple[Planner, Placed]:
    """Starts from `first_that_fits`, and shortens the rounds of a step that waits for the disk, if that is faster.

    A shorter round saves fewer inputs, which leaves host memory to weights that were on disk. But each round reads the
    rest again, so two rounds may lose where eight win. Each try is half as long to plan as the one before.
    """
    longest = best = first_that_fits(planners, place, fits_host)
    least, waiting = _step_and_disk_seconds(best[0], by_position(best[1]))
    worthwhile = (1 - _GAIN) * least
    for planner in planners[planners.index(best[0]) + 1 :]:
        if waiting <= _GAIN * least:
            break
        try:
            placed = place(planner)
        except HeadraceError:  # the sums of rounds need slots too
            continue
        seconds, waiting = _step_and_disk_seconds(planner, by_position(placed))
        if seconds < least and fits_host(planner, placed):
            best, least = (planner, placed), seconds
    return best if least < worthwhile else longest


def _step_and_disk_seconds(planner: Planner, positions: Sequence[tuple[Room, Placement]]) -> tuple[float, float]:
    """Simulates a step. Returns its time, and the longest that any position waits for its disk."""
    ranks = planner.owners.first_replica
    programs = [planner.plan(rank, placement).training for rank, (_, placement) in zip(ranks, positions, strict=True)]
    timelines = simulate(programs, planner.profile, [room.rates for room, _ in positions if room.rates])
    seconds, waiting = max(each.seconds for each in timelines), max(each.lost()[Delay.DISK] for each in timelines)
    return planner.rounds * seconds, planner.rounds * waiting
