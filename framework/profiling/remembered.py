"""Keeps the placement that a search has found, since a repeated job would spend a second finding it again."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from framework import plan
from framework.errors import HeadraceError
from framework.plan.arrangement import Arrangement
from framework.plan.auto import auto
from framework.plan.placement import Placement, Policy, Request
from framework.plan.planner import Planner, Room
from framework.plan.plugins.own_policy import checked_placement
from framework.profiling.settings import Settings
from framework.profiling.stopwatch import CacheFile


def remembering(settings: Settings, planner: Planner, room: Room, device: torch.device) -> Policy:
    """Returns the job's policy, with a cache if it is the built-in search for a single rank.

    Free host memory differs at each launch. So only a search that it did not restrict is kept, and with a disk it
    always does. A default budget may differ too, so the room is inside the file, or files would pile up.
    """
    if settings.swap.policy is not auto or len(planner.owners.ranks) > 1 or room.spill_above is not None:
        return settings.swap.policy
    step = planner.profile, planner.micro_batches, planner.rounds, planner.early, planner.trains, settings.schedule
    return functools.partial(_offers, CacheFile(device, _planner_digest(), step), repr(replace(room, host=None)))


def _offers(cache: CacheFile, room: str, request: Request) -> Iterator[Placement]:
    known = _read(cache, room, request)
    if known and not request.host_excess(known):
        yield known
    excesses = []

    def host_excess(placement: Placement) -> int:
        excesses.append(request.host_excess(placement))
        return excesses[-1]

    offers = auto(replace(request, host_excess=host_excess))
    best = next(offers)
    if not any(excesses):
        cache.write({room: Arrangement((), (best,)).as_json()})
    yield best
    yield from offers


def _read(cache: CacheFile, room: str, request: Request) -> Placement | None:
    """Returns the placement that was saved for this room, unless the file is missing or damaged."""
    with contextlib.suppress(HeadraceError, LookupError, TypeError, AttributeError):
        return checked_placement(Arrangement.from_json(cache.read()[room]).placements[0], request)
    return None


@functools.cache
def _planner_digest() -> str:
    sources = sorted(Path(plan.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
