"""Plans a job for all its ranks from measurements, before any weights load."""

import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from framework import ops
from framework.console import waiting_for
from framework.distributed.links import Links
from framework.distributed.world import World
from framework.errors import require, warn_once
from framework.model.chain import Chain
from framework.objectives.objective import Objective
from framework.ops.device import has_unified_memory, held_memory, limit_memory
from framework.ops.newton_schulz import claim_workspace
from framework.plan.arrangement import Arrangement
from framework.plan.ownership import Owners
from framework.plan.passes.balance import choose_owners
from framework.plan.passes.spilling import bytes_spared, spillable
from framework.plan.placement import Placement
from framework.plan.planner import Plan, Planner, Room
from framework.plan.plugins.plugin import blaming_programs
from framework.plan.profile import Profile, Rates
from framework.plan.rounds import require_within_limit, round_sizes
from framework.plan.simulator import simulate
from framework.plan.simulator.outlook import Outlook
from framework.plan.timeline import Timeline
from framework.plan.tuning import tuned
from framework.profiling import budget
from framework.profiling.estimates import Hardware, estimated_profile
from framework.profiling.layer_profiler import LayerProfiler, Workspace, profiling
from framework.profiling.levels import (
    costs_alike,
    has_room_to_keep,
    merged_profile,
    scaled_like_head,
    unmeasured_levels,
    without_unmeasured_parts,
)
from framework.profiling.rates import measure_disk, measure_newton_schulz, measure_rates
from framework.profiling.remembered import remembering
from framework.profiling.round_size import first_that_fits, sparing_the_disk
from framework.profiling.settings import Settings
from framework.sizes import count_of
from framework.store.reserve import Reserve

log = logging.getLogger(__name__)
_WHILE_MEASURING = 16 << 30  # of host memory, which is left free for the compiler's processes and the rates' probes


@dataclass(frozen=True)
class Planned:
    """The result of planning: every rank's plan and room, and the planner that made them."""

    planner: Planner
    rooms: list[Room]  # by rank, like the plans
    plans: list[Plan]
    workspace: Workspace  # of this rank
    nccl_bytes: tuple[int, ...] = ()  # by rank, the part of its room's workspace that stands for NCCL's memory

    def device_bytes(self, rank: int) -> int:
        """Returns the device memory that the rank will take, with its workspace."""
        return self.plans[rank].footprint.device + self.rooms[rank].workspace

    def disk_bytes(self, rank: int) -> int:
        """Returns the size of the rank's weights that stay on disk."""
        bundles = self.planner.profile.bundles
        return sum(bundles[bundle].shard_bytes for bundle in self.plans[rank].training.placement.on_disk)

    @property
    def arrangement(self) -> Arrangement:
        """The choices that a checkpoint saves, so that a resumed job can repeat them."""
        planner = self.planner
        programs = (self.plans[rank].training for rank in planner.owners.first_replica)
        placements = tuple(replace(program.placement, on_disk=frozenset()) for program in programs)
        return Arrangement(planner.owners.positions, placements, planner.micro_batches if planner.rounds > 1 else None)

    @property
    def step_seconds(self) -> float:
        """The simulated time of a step. It is too high for a step in rounds, since it counts the update in each."""
        assert self.forecast is not None
        return self.planner.rounds * max(timeline.seconds for timeline in self.forecast)

    @property
    def rates(self) -> list[Rates]:
        """The speeds at each position, or none if they were neither measured nor described."""
        return [rates for rank in self.planner.owners.first_replica if (rates := self.rooms[rank].rates)]

    @property
    def outlook(self) -> Outlook:
        """The figures by which layouts are compared. It needs rates."""
        firsts = self.planner.owners.first_replica
        plans, rooms = [self.plans[rank] for rank in firsts], [self.rooms[rank] for rank in firsts]
        assert self.forecast is not None
        return Outlook.of(self.planner, plans, rooms, self.forecast)

    @cached_property
    def forecast(self) -> list[Timeline] | None:
        """The simulated timeline of one round at each position, if speeds were measured or described.

        All replicas of a position have the same.
        """
        if not self.rates:
            return None
        programs = [self.plans[rank].training for rank in self.planner.owners.first_replica]
        return simulate(programs, self.planner.profile, self.rates)


def planners_for(
    profile: Profile,
    settings: Settings,
    depth: int,
    replicas: int,
    rates: Rates | None,
    device_budget: int | None = None,
) -> list[Planner]:
    """Returns one planner for each way to split the step into rounds, best first. All have the same owners."""
    count = settings.limits.shared_by(replicas).micro_batches
    require_within_limit(count, profile.pooled)
    if settings.earlier:
        owners = Owners(settings.earlier.positions, replicas)
    else:
        widest = 1 if profile.head_has_state and not settings.schedule.owners else count
        peer_rate, update_rate = (rates.peer, rates.host_update) if rates else (math.inf, 0.0)
        state_room = device_budget if device_budget and settings.swap.searches else math.inf
        owners = choose_owners(profile, settings.schedule, depth, replicas, widest, peer_rate, state_room, update_rate)
    schedule = settings.schedule.schedule
    require(
        not profile.pooled or schedule.forwards_first(owners, max(count, depth + 1)),
        "The router loss needs all of a step's forward passes before its first backward pass, which "
        f"schedule={settings.schedule.name} does not give. Use looped or gpipe, or set model.router_loss=0.",
    )
    sizes = round_sizes(count, settings.limits.rows * settings.limits.length, owners, profile.pooled)
    if settings.earlier and settings.earlier.round_size:
        sizes.insert(0, settings.earlier.round_size)
    early, trains = settings.early, settings.trains
    return [Planner(profile, owners, size, schedule, early, math.ceil(count / size), trains) for size in sizes]


@waiting_for("Placing the layers")
def plan_here(
    chain: Chain,
    objective: Objective,
    world: World,
    settings: Settings,
    timed: bool,
    stack: ExitStack,
    reserve: Reserve | None = None,
) -> tuple[Planned, Links]:
    """Measures this machine, plans all ranks, and opens the links between them.

    Every rank calls this, and is then held to its budget. With `timed`, speeds are measured under any policy.
    The links stay open until `stack` closes. `reserve` is filled with host memory that the store is sure to need.
    """
    device_budget = _enforce_device_budget(world, settings)
    with (
        profiling(chain, world.threads, device_budget),
        blaming_programs(swap=settings.swap, schedule=settings.schedule),
    ):
        timed = timed or (settings.swap.searches and settings.trains)
        planners, profiler, rates = _measure_and_assign_owners(
            chain, objective, world, settings, device_budget, timed, reserve
        )
        reserved = reserve.wait() if reserve else 0
        settings = replace(settings, host_in_use=settings.host_in_use + reserved)
        channels = planners[0].channels() if world.size > 1 else ()
        links = stack.enter_context(closing(Links(world, channels)))
        if world.size > 1:  # only now is it known how much of the GPU goes to NCCL
            device_budget = _enforce_device_budget(world, settings)
        planned = _choose_placements(planners, profiler, world, settings, device_budget, rates)
    need = max(planned.rooms[world.rank].host_need(planned.plans[world.rank].footprint) - settings.host_credit, 0)
    spared = budget.savings(planned.planner.profile, settings)
    budget.check_host_budget(world, need, settings.swap.host_bytes, spared, reserved)
    _warn_of_waste(planned.planner, settings)
    return planned, links


def _enforce_device_budget(world: World, settings: Settings) -> int | None:
    """Limits torch's allocator to this rank's budget, and returns that."""
    size = budget.device_budget(world, settings.swap.gpu_bytes)
    limit_memory(world.device, size)
    return size


def _measure_and_assign_owners(
    chain: Chain,
    objective: Objective,
    world: World,
    settings: Settings,
    device_budget: int | None,
    timed: bool,
    reserve: Reserve | None,
) -> tuple[list[Planner], LayerProfiler, Rates | None]:
    """Measures the layers and the machine, and settles who owns what."""
    device, limits = world.device, settings.limits.shared_by(world.replicas)
    profile = estimated_profile(chain, limits, Hardware(), settings.optimizer)
    profile = _without_unreadable_tables(profile, world)
    planner = planners_for(profile, settings, world.depth, world.replicas, None)[0]
    # A hopeless job is refused before the minute that measuring may take.
    may_be_resident = device.type == "cuda" and (settings.swap.searches or settings.swap.name == "resident")
    on_device = device_budget if may_be_resident and not has_unified_memory(device) else 0
    frozen = spillable(profile, planner.owners.layers_of(world.rank)) if settings.swap.disk else []
    least = max(planner.least_state(world.rank) - bytes_spared(planner.profile, frozen) - (on_device or 0), 0)
    least = max(least - settings.host_credit, 0)
    budget.check_host_budget(world, least, settings.swap.host_bytes, budget.savings(profile, settings))

    if reserve and _pins_ahead(world, settings):
        limit = min(least, budget.host_share(world, settings.swap.host_bytes) - _WHILE_MEASURING)
        reserve.begin(_host_sizes_last_first(chain, profile, settings), limit)
    pinned = reserve.wait if reserve else lambda: 0

    log.info("Measuring the layers, and placing them")
    choosing_owners = world.depth > 1 and settings.schedule.owners is None
    profiler = LayerProfiler(chain, objective, limits, timed or choosing_owners, world.rank, settings.trains, pinned)
    with world.together(), budget.explaining_out_of_memory(device_budget):
        layers = list(range(chain.head + 1)) if choosing_owners else planner.owners.layers_of(world.rank)
        # Blocks that will never be recomputed need no graphs for that.
        may_keep_all = world.depth == 1 and settings.swap.name == "auto" and has_room_to_keep(planner, device_budget)
        blocks = profile.blocks_of(layers) if may_keep_all else []
        profile = profiler.run(profile, [layer for layer in layers if layer not in blocks])
        profile = scaled_like_head(planner.profile, profile, blocks)
    pinned()
    held_memory(device)
    if settings.optimizer.is_muon:
        claim_workspace(device)
    rates = rates_here(chain, world, settings) if timed or choosing_owners else None
    profile = merged_profile(world, profile, layers)
    slowest = rates and Rates.slowest(world.gather(rates))  # so that all ranks choose the same owners
    least_budget = min(filter(None, world.gather(device_budget)), default=None)
    return planners_for(profile, settings, world.depth, world.replicas, slowest, least_budget), profiler, rates


def _pins_ahead(world: World, settings: Settings) -> bool:
    """Whether the sizes of the host's shards are known before the layers are measured, and pinning them takes time."""
    is_plain = world.size == 1 and not settings.swap.disk
    return is_plain and world.device.type == "cuda" and not has_unified_memory(world.device)


def _host_sizes_last_first(chain: Chain, profile: Profile, settings: Settings) -> list[int]:
    """Returns what each of the blocks' bundles would take on the host. The last are least often resident."""
    bundles = (chain.bundles[bundle] for bundle in reversed(profile.bundles_of(range(1, chain.head))))
    form = settings.optimizer.form
    return [bundle.form(form).size_of(bundle.stored.shard(0, 1), not settings.early) for bundle in bundles]


@waiting_for("Timing transfers and updates")
def rates_here(chain: Chain, world: World, settings: Settings) -> Rates:
    """Measures all of this rank's rates that the job depends on. Every rank calls this."""
    rates = measure_rates(world, chain.structure.inputs[1].dtype, settings.optimizer.form)
    if settings.optimizer.is_muon:
        rates = replace(rates, newton_schulz=measure_newton_schulz(world))
    if settings.swap.disk:
        rates = replace(rates, disk=measure_disk(world, Path(settings.swap.disk)))
    return rates


def _choose_placements(
    planners: Sequence[Planner],
    profiler: LayerProfiler,
    world: World,
    settings: Settings,
    device_budget: int | None,
    rates: Rates | None,
) -> Planned:
    """Has each rank choose its placement, and builds all ranks' plans from those."""
    device, profile = world.device, planners[0].profile
    layers = planners[0].owners.layers_of(world.rank)
    host = budget.host_share(world, settings.swap.host_bytes) + settings.host_credit
    device_is_host = device.type == "cpu" or has_unified_memory(device)
    if device.type == "cpu" and device_budget is None and settings.swap.searches:
        device_budget = host // 2  # the "device" is host memory too

    def choose(planner: Planner, *preferred: Placement) -> tuple[Room, Placement]:
        """Tries the preferred placements, then the policy's. Replicas share a room, and so choose alike."""
        temporaries = profiler.workspace(layers, planner.micro_batches, settings.least_workspace).total
        workspace = held_memory(device) + temporaries if device.type == "cuda" else 0
        # Anew each time, since compiling makes the process grow.
        spill_above = None
        if settings.swap.disk:
            spill_above = budget.spill_threshold(world, settings.swap.host_bytes, profile)
            spill_above -= settings.host_to_leave + settings.host_promised
        local_room = Room(device_budget, workspace, host, rates, device_is_host, spill_above)
        room = tightest(world.gather_replicas(local_room))
        policy = remembering(settings, planner, room, device)
        with world.together():
            return room, planner.choose(world.rank, lambda request: itertools.chain(preferred, policy(request)), room)

    def fits_host(planner: Planner, chosen: tuple[Room, Placement]) -> bool:
        room, placement = chosen
        need = room.host_need(planner.footprint(world.rank, placement)) - settings.host_credit
        return budget.fits_host_budget(world, need, settings.swap.host_bytes)

    def by_position(chosen: tuple[Room, Placement]) -> list[tuple[Room, Placement]]:
        return world.gather(chosen)[:: world.replicas]

    earlier = [settings.earlier.placements[world.position]] if settings.earlier and settings.earlier.placements else []
    if settings.weighs_rounds:
        planner, (room, placement) = sparing_the_disk(planners, choose, fits_host, by_position)
    else:
        planner, (room, placement) = first_that_fits(planners, lambda planner: choose(planner, *earlier), fits_host)
    blocks = profile.blocks_of(layers)
    while levels := unmeasured_levels(world, profiler, blocks, [placement, *earlier]):
        guessed = profile
        with world.together(), budget.explaining_out_of_memory(device_budget):
            for level in levels:
                profile = profiler.run(profile, blocks, level)
        profile = merged_profile(world, without_unmeasured_parts(profile, profiler, blocks), layers)
        unchanged = [placement] if costs_alike(guessed, profile, levels) else []
        planner = replace(planner, profile=profile)
        room, placement = choose(planner, *earlier, *unchanged)

    rooms, placements = zip(*world.gather((room, placement)), strict=True)
    is_searched = settings.swap.name == "auto" and not earlier
    planner, final = tuned(planner, placements[:: world.replicas], rooms[:: world.replicas], is_searched)
    plans = planner.plans(final)
    workspace = profiler.workspace(layers, planner.micro_batches, settings.least_workspace)
    planned = Planned(planner, list(rooms), plans, workspace)
    if earlier and settings.earlier != planned.arrangement:
        log.warning("The checkpoint's placement no longer fits, so results may differ by rounding.")
    return planned


def tightest(rooms: Sequence[Room]) -> Room:
    """Returns a room such that what fits it fits all of these, and whose rates are their slowest."""

    def least(limits: Iterable[int | None]) -> int | None:
        return min((limit for limit in limits if limit is not None), default=None)

    rates = [room.rates for room in rooms if room.rates]
    return replace(
        rooms[0],
        rates=Rates.slowest(rates) if rates else None,
        budget=least(room.budget for room in rooms),
        host=least(room.host for room in rooms),
        spill_above=least(room.spill_above for room in rooms),
        workspace=max(room.workspace for room in rooms),
    )


def _without_unreadable_tables(profile: Profile, world: World) -> Profile:
    """Stops tables from being read in place if a rank cannot pin memory, which a GPU needs for that.

    The failed attempt to pin has warned the user.
    """
    tables = any(bundle.gathered for bundle in profile.bundles)
    if not tables or world.device.type != "cuda" or all(world.gather(ops.can_pin())):
        return profile
    return replace(profile, bundles=tuple(replace(bundle, gathered=False) for bundle in profile.bundles))


def _warn_of_waste(planner: Planner, settings: Settings) -> None:
    """Warns of settings that work, but leave replicas idle or have no effect."""
    replicas, count = planner.owners.replicas, settings.limits.micro_batches
    if count % replicas:
        warn_once(
            f"A step's {count_of(count, 'micro-batch does', 'micro-batches do')} not divide among {replicas} replicas, "
            "so some wait for the others. Change train.batch_size or train.micro_batch_size."
        )
    if settings.swap.disk and not (settings.shares_disk or spillable(planner.profile, range(planner.profile.head))):
        warn_once("swap.disk holds only the blocks' frozen weights, and there are none, so it has no effect.")
    if settings.swap.name == "direct" and any(b.gathered and not b.readable_in_place for b in planner.profile.bundles):
        warn_once("With parallel.data no rank has a whole embedding to read in place, so swap=direct streams it.")
