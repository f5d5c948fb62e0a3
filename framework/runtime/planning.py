"""Plans a job for all its ranks before any weights load: from measurements, or from a description of the hardware."""

import itertools
import logging
import math
from dataclasses import dataclass, replace
from functools import cached_property

from framework import ops
from framework.errors import HeadraceError
from framework.model.batch import Limits
from framework.model.chain import Chain
from framework.model.compiler import with_workers
from framework.ops.device import held_memory, limit_memory, without_tf32
from framework.plan.fixed import most_frugal
from framework.plan.ownership import choose_owners, layers_of
from framework.plan.placement import Placement
from framework.plan.planner import Plan, Planner, Room
from framework.plan.policies import POLICIES
from framework.plan.profile import Profile
from framework.plan.schedules import SCHEDULES
from framework.plan.simulator import simulate
from framework.plan.timeline import Timeline
from framework.runtime import budget
from framework.runtime.estimates import MIB, Hardware, estimated_profile, estimated_temporaries
from framework.runtime.rates import measure_rates
from framework.runtime.rehearsal import Rehearsal, Workspace
from framework.runtime.settings import Settings
from framework.runtime.stopwatch import Remembered
from framework.runtime.world import World

log = logging.getLogger(__name__)

_ROUNDING = 256 * MIB  # what the CUDA allocator may add by rounding each long-lived block up to a segment
_DOUBT = 1.15  # how far a measured workspace may exceed its estimate
_NEAR = 0.1
_FAST = Hardware(tflops=620, link="pcie5")  # where device memory is worth most


@dataclass(frozen=True)
class Planned:
    planner: Planner
    rooms: list[Room]
    plans: list[Plan]
    workspace: Workspace  # of this rank

    def device_bytes(self, rank: int) -> int:
        return self.plans[rank].footprint.device + self.rooms[rank].workspace

    @cached_property
    def forecast(self) -> list[Timeline] | None:
        """Each rank's step, if speeds were measured or described."""
        rates = [room.rates for room in self.rooms if room.rates]
        return simulate([plan.training for plan in self.plans], self.planner.profile, rates) if rates else None


def plan_here(chain: Chain, world: World, settings: Settings, timed: bool) -> Planned:
    """Every rank calls this, and is then held to its budget. With `timed`, speeds are measured under any policy."""
    device_budget = budget.device_budget(world, settings.swap.gpu_bytes)
    limit_memory(world.device, device_budget)
    with with_workers(world.threads if chain.compiled and world.device.type == "cuda" else 1), without_tf32():
        planned = _measured_plan(chain, world, settings, device_budget, timed or settings.swap.name == "auto")
    need = planned.rooms[world.rank].host_need(planned.plans[world.rank].footprint)
    budget.check_host_budget(world, need, settings.swap.host_bytes)
    return planned


def _measured_plan(chain: Chain, world: World, settings: Settings, device_budget: int | None, timed: bool) -> Planned:
    device = world.device
    planner = _planner(
        _without_unreadable_tables(estimated_profile(chain, settings.limits, Hardware()), world), world.size, settings
    )
    layers = layers_of(planner.owners, world.rank)
    # A hopeless job is refused before the minute that measuring may take.
    on_device = device_budget if device.type == "cuda" and settings.swap.name in ("auto", "resident") else 0
    budget.check_host_budget(
        world, max(planner.least_state(world.rank) - (on_device or 0), 0), settings.swap.host_bytes
    )
    log.info("Measuring the layers, and placing them")
    with world.together(), budget.explaining_out_of_memory(device_budget):
        chain.move_buffers(layers)
        rehearsal = Rehearsal(chain, settings.limits, timed)
        profile = rehearsal.run(planner.profile, layers)
    with budget.explaining_out_of_memory(device_budget):
        held_memory(device)
        rates = measure_rates(world, chain.structure.inputs[1].dtype) if timed else None
    host = budget.host_share(world, settings.swap.host_bytes)
    if device.type == "cpu" and device_budget is None and settings.swap.name == "auto":
        device_budget = host // 2  # the "device" is host memory too

    def choose(profile: Profile, *preferred: Placement) -> tuple[Room, Placement]:
        workspace = held_memory(device) + _with_rounding(rehearsal.workspace) if device.type == "cuda" else 0
        room, policy = Room(device_budget, workspace, host, rates, device.type == "cpu"), POLICIES[settings.swap.name]
        measured = replace(planner, profile=profile)
        return room, measured.choose(world.rank, lambda request: itertools.chain(preferred, policy(request)), room)

    with world.together(), budget.explaining_out_of_memory(device_budget):
        room, placement = choose(profile)
        if placement.kept:
            # Keeping compiles graphs of its own, so it is estimated until it turns out to be of use.
            guessed = profile
            profile = rehearsal.run(profile, profile.blocks_of(layers), keep=True)
            room, placement = choose(profile, *[placement] * _keeps_alike(guessed, profile))

    profiles, rooms, placements = zip(*world.gather((profile, room, placement)), strict=True)
    merged = tuple(profiles[owner].layers[layer] for layer, owner in enumerate(planner.owners))
    planner = replace(planner, profile=replace(profile, layers=merged))
    return Planned(planner, list(rooms), planner.plans(placements), rehearsal.workspace)


def plan_for(chain: Chain, hardware: Hardware, settings: Settings) -> Planned:
    """For one machine, whose memory is that of the settings' budgets."""
    swap, profile = settings.swap, estimated_profile(chain, settings.limits, hardware)
    planner, host = _planner(profile, hardware.gpus, settings), swap.host_bytes and swap.host_bytes // hardware.gpus
    room = replace(_estimated_room(chain, settings.limits, profile, swap.gpu_bytes), host=host, rates=hardware.rates)
    plans = planner.plans([planner.choose(rank, POLICIES[swap.name], room) for rank in range(hardware.gpus)])
    if swap.host_bytes is not None:
        budget.require_host_memory(sum(plan.footprint.host for plan in plans), 0, swap.host_bytes, "the machine", True)
    return Planned(planner, [room] * hardware.gpus, plans, Workspace())


def seems_to_fit(chain: Chain, ranks: int, settings: Settings, device_budget: int) -> bool:
    planner, room = _doubtful(chain, ranks, settings, device_budget)
    policy = POLICIES["direct" if settings.swap.name == "auto" else settings.swap.name]
    try:
        for rank in range(ranks):
            planner.choose(rank, lambda request: iter([most_frugal(policy, request)]), room)
    except HeadraceError:
        return False
    return True


def likely_seconds(chain: Chain, settings: Settings, device_budget: int) -> float:
    """Of a step on one rank of a fixed machine, so that what is chosen by it does not follow the noise of timings."""
    if not seems_to_fit(chain, 1, settings, device_budget):
        return math.inf
    planner, room = _doubtful(chain, 1, settings, device_budget)
    remembered = Remembered(chain.device, 1, planner.profile, room, settings.limits, settings.swap.name, settings.early)
    if (seconds := remembered.get()) is None:
        (plan,) = planner.plans([planner.choose(0, POLICIES[settings.swap.name], room)])
        seconds = remembered.put([simulate([plan.training], planner.profile, [_FAST.rates])[0].seconds])
    return seconds[0]


def _doubtful(chain: Chain, ranks: int, settings: Settings, device_budget: int) -> tuple[Planner, Room]:
    profile = estimated_profile(chain, settings.limits, _FAST)
    room = _estimated_room(chain, settings.limits, profile, device_budget)
    return _planner(profile, ranks, settings), replace(room, workspace=int(room.workspace * _DOUBT), rates=_FAST.rates)


def _keeps_alike(guessed: Profile, measured: Profile) -> bool:
    """Whether the guess was so near that a second search would not be worth its seconds."""
    return all(
        math.isclose(a.kept_bytes, b.kept_bytes, rel_tol=_NEAR)
        and math.isclose(sum(a.keeping), sum(b.keeping), rel_tol=_NEAR)
        for a, b in zip(guessed.layers, measured.layers, strict=True)
    )


def _planner(profile: Profile, ranks: int, settings: Settings) -> Planner:
    owners = choose_owners(profile, ranks, settings.schedule.owners)
    return Planner(profile, owners, settings.limits.micro_batches, SCHEDULES[settings.schedule.name], settings.early)


def _estimated_room(chain: Chain, limits: Limits, profile: Profile, device_budget: int | None) -> Room:
    return Room(device_budget, _with_rounding(Workspace.around(estimated_temporaries(chain, limits, profile))))


def _with_rounding(workspace: Workspace) -> int:
    return workspace.large + workspace.small + _ROUNDING


def _without_unreadable_tables(profile: Profile, world: World) -> Profile:
    """A GPU cannot read unpinned memory in place. The failed attempt to pin has said so."""
    tables = any(bundle.gathered for bundle in profile.bundles)
    if not tables or world.device.type != "cuda" or all(world.gather(ops.can_pin())):
        return profile
    return replace(profile, bundles=tuple(replace(bundle, gathered=False) for bundle in profile.bundles))
