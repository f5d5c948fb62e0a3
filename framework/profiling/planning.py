"""Plans a job for all its ranks from measurements, before any weights load."""

import itertools
import logging
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from framework import ops
from framework.distributed.links import Links
from framework.distributed.world import World
from framework.errors import HeadraceError, require, warn_once
from framework.model.chain import Chain
from framework.objectives.objective import Objective
from framework.ops.device import held_memory, limit_memory
from framework.plan.arrangement import Arrangement
from framework.plan.ownership import Owners
from framework.plan.passes.balance import choose_owners
from framework.plan.placement import Placement
from framework.plan.planner import Plan, Planner, Room
from framework.plan.plugins.plugin import blaming_programs
from framework.plan.profile import LayerProfile, Passes, Profile, Rates
from framework.plan.rounds import require_within_limit, round_sizes
from framework.plan.simulator import simulate
from framework.plan.timeline import Timeline
from framework.profiling import budget
from framework.profiling.estimates import Hardware, estimated_profile
from framework.profiling.layer_profiler import LayerProfiler, Workspace, profiling
from framework.profiling.rates import measure_rates
from framework.profiling.settings import Settings

log = logging.getLogger(__name__)

_NEAR = 0.1

Placed = TypeVar("Placed")


@dataclass(frozen=True)
class Planned:
    planner: Planner
    rooms: list[Room]  # by rank, like the plans
    plans: list[Plan]
    workspace: Workspace  # of this rank

    def device_bytes(self, rank: int) -> int:
        return self.plans[rank].footprint.device + self.rooms[rank].workspace

    @property
    def arrangement(self) -> Arrangement:
        planner = self.planner
        placements = tuple(self.plans[rank].training.placement for rank in planner.owners.first_replica)
        return Arrangement(planner.owners.positions, placements, planner.micro_batches if planner.rounds > 1 else None)

    @property
    def step_seconds(self) -> float:
        """By the forecast. It errs high for rounds, since it counts the update in each."""
        assert self.forecast is not None
        return self.planner.rounds * max(timeline.seconds for timeline in self.forecast)

    @cached_property
    def forecast(self) -> list[Timeline] | None:
        """One round at each position, if speeds were measured or described. All replicas take the same."""
        ranks = self.planner.owners.first_replica
        rates = [rates for rank in ranks if (rates := self.rooms[rank].rates)]
        return simulate([self.plans[rank].training for rank in ranks], self.planner.profile, rates) if rates else None


def planners_for(profile: Profile, settings: Settings, depth: int, replicas: int, rates: Rates | None) -> list[Planner]:
    """One planner for each way to split the step into rounds, best first. All have the same owners."""
    count = settings.limits.shared_by(replicas).micro_batches
    require_within_limit(count, profile.pooled)
    if settings.earlier:
        owners = Owners(settings.earlier.positions, replicas)
    else:
        widest = 1 if profile.head_has_state and not settings.schedule.owners else count
        owners = choose_owners(profile, settings.schedule, depth, replicas, widest, rates.peer if rates else math.inf)
    schedule = settings.schedule.schedule
    require(
        not profile.pooled or schedule.forwards_first(owners, max(count, depth + 1)),
        "The router loss needs all of a step's forward passes before its first backward pass, which "
        f"schedule={settings.schedule.name} does not give. Use looped or gpipe, or set model.router_loss=0.",
    )
    sizes = round_sizes(count, settings.limits.rows * settings.limits.length, owners, profile.pooled)
    if settings.earlier and settings.earlier.round_size:
        sizes.insert(0, settings.earlier.round_size)
    return [Planner(profile, owners, size, schedule, settings.early, math.ceil(count / size)) for size in sizes]


def first_that_fits(
    planners: Sequence[Planner], place: Callable[[Planner], Placed], fits_host: Callable[[Planner, Placed], bool]
) -> tuple[Planner, Placed]:
    """The first planner that `place` does not refuse and that fits the host, with what `place` gave for it.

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


def plan_here(
    chain: Chain, objective: Objective, world: World, settings: Settings, timed: bool, stack: ExitStack
) -> tuple[Planned, Links]:
    """Every rank calls this, and is then held to its budget. With `timed`, speeds are measured under any policy.

    The links stay open until `stack` closes.
    """
    device_budget = _held_to_budget(world, settings)
    with (
        profiling(chain, world.threads, device_budget),
        blaming_programs(swap=settings.swap, schedule=settings.schedule),
    ):
        timed = timed or settings.swap.searches
        planners, profiler, rates = _dealt(chain, objective, world, settings, device_budget, timed)
        links = stack.enter_context(closing(Links(world, planners[0].channels() if world.size > 1 else ())))
        if world.size > 1:  # only now is it known how much of the GPU goes to NCCL
            device_budget = _held_to_budget(world, settings)
        planned = _placed(planners, profiler, world, settings, device_budget, rates)
    need = planned.rooms[world.rank].host_need(planned.plans[world.rank].footprint)
    budget.check_host_budget(world, need, settings.swap.host_bytes, budget.savings(planned.planner.profile, settings))
    _warn_of_waste(planned.planner, settings)
    return planned, links


def _held_to_budget(world: World, settings: Settings) -> int | None:
    limit_memory(world.device, size := budget.device_budget(world, settings.swap.gpu_bytes))
    return size


def _dealt(
    chain: Chain, objective: Objective, world: World, settings: Settings, device_budget: int | None, timed: bool
) -> tuple[list[Planner], LayerProfiler, Rates | None]:
    """Measures the layers and the machine, and settles who owns what."""
    device, limits = world.device, settings.limits.shared_by(world.replicas)
    profile = _without_unreadable_tables(estimated_profile(chain, limits, Hardware(), settings.optimizer.form), world)
    planner = planners_for(profile, settings, world.depth, world.replicas, None)[0]
    # A hopeless job is refused before the minute that measuring may take.
    stays = device.type == "cuda" and (settings.swap.searches or settings.swap.name == "resident")
    on_device = device_budget if stays else 0
    least = max(planner.least_state(world.rank) - (on_device or 0), 0)
    budget.check_host_budget(world, least, settings.swap.host_bytes, budget.savings(profile, settings))

    log.info("Measuring the layers, and placing them")
    dealing = world.depth > 1 and settings.schedule.owners is None
    profiler = LayerProfiler(chain, objective, limits, timed or dealing, world.rank)
    with world.together(), budget.explaining_out_of_memory(device_budget):
        layers = list(range(chain.head + 1)) if dealing else planner.owners.layers_of(world.rank)
        profile = profiler.run(profile, layers)
    held_memory(device)
    rates = measure_rates(world, chain.structure.inputs[1].dtype, settings.optimizer.form) if timed or dealing else None
    profile = _agreed(world, profile, layers)
    return planners_for(profile, settings, world.depth, world.replicas, world.gather(rates)[0]), profiler, rates


def _placed(
    planners: Sequence[Planner],
    profiler: LayerProfiler,
    world: World,
    settings: Settings,
    device_budget: int | None,
    rates: Rates | None,
) -> Planned:
    device, profile, layers = world.device, planners[0].profile, planners[0].owners.layers_of(world.rank)
    host = budget.host_share(world, settings.swap.host_bytes)
    if device.type == "cpu" and device_budget is None and settings.swap.searches:
        device_budget = host // 2  # the "device" is host memory too

    def choose(planner: Planner, *preferred: Placement) -> tuple[Room, Placement]:
        """Replicas choose alike, since they are given the same."""
        temporaries = profiler.workspace(layers, planner.micro_batches).total
        workspace = held_memory(device) + temporaries if device.type == "cuda" else 0
        room = tightest(world.gather_replicas(Room(device_budget, workspace, host, rates, device.type == "cpu")))
        policy = settings.swap.policy
        with world.together():
            return room, planner.choose(world.rank, lambda request: itertools.chain(preferred, policy(request)), room)

    def fits_host(planner: Planner, chosen: tuple[Room, Placement]) -> bool:
        room, placement = chosen
        need = room.host_need(planner.footprint(world.rank, placement))
        return budget.fits_host_budget(world, need, settings.swap.host_bytes)

    earlier = [settings.earlier.placements[world.position]] if settings.earlier else []
    planner, (room, placement) = first_that_fits(planners, lambda planner: choose(planner, *earlier), fits_host)
    if any(world.gather(any(each.kept for each in (placement, *earlier)))):
        # Keeping compiles graphs of its own, so it is estimated until it turns out to be of use.
        guessed = profile
        with world.together(), budget.explaining_out_of_memory(device_budget):
            profile = profiler.run(profile, profile.blocks_of(layers), keep=True)
        profile = _agreed(world, profile, layers)
        unchanged = [placement] if _keeps_alike(guessed, profile) else []
        planner = replace(planner, profile=profile)
        room, placement = choose(planner, *earlier, *unchanged)

    rooms, placements = zip(*world.gather((room, placement)), strict=True)
    plans = planner.plans(placements[:: world.replicas])
    planned = Planned(planner, list(rooms), plans, profiler.workspace(layers, planner.micro_batches))
    if settings.earlier and settings.earlier != planned.arrangement:
        log.warning("The checkpoint's placement no longer fits, so results may differ by rounding.")
    return planned


def tightest(rooms: Sequence[Room]) -> Room:
    """What fits this one fits them all."""
    budgets, hosts = (
        [size for room in rooms if (size := getattr(room, key)) is not None] for key in ("budget", "host")
    )
    workspace = max(room.workspace for room in rooms)
    return replace(rooms[0], budget=min(budgets, default=None), host=min(hosts, default=None), workspace=workspace)


def _agreed(world: World, profile: Profile, measured: Sequence[int]) -> Profile:
    """One profile for all ranks. Like layers stay exactly alike, so that noise does not break up a loop."""
    reports = world.gather({layer: profile.layers[layer] for layer in measured})

    def mean(passes: list[Passes]) -> Passes:
        return Passes(*map(statistics.fmean, zip(*passes, strict=True)))

    def merged(layer: int) -> LayerProfile:
        seen = [report[layer] for report in reports if layer in report]
        recomputing, keeping = mean([each.recomputing for each in seen]), mean([each.keeping for each in seen])
        return LayerProfile(seen[0].input_bytes, recomputing, keeping, max(each.kept_bytes for each in seen))

    return replace(profile, layers=tuple(map(merged, range(len(profile.layers)))))


def _keeps_alike(guessed: Profile, measured: Profile) -> bool:
    """Whether the guess was so near that a second search would not be worth its seconds."""
    return all(
        math.isclose(a.kept_bytes, b.kept_bytes, rel_tol=_NEAR)
        and math.isclose(sum(a.keeping), sum(b.keeping), rel_tol=_NEAR)
        for a, b in zip(guessed.layers, measured.layers, strict=True)
    )


def _without_unreadable_tables(profile: Profile, world: World) -> Profile:
    """A GPU cannot read unpinned memory in place. The failed attempt to pin has said so."""
    tables = any(bundle.gathered for bundle in profile.bundles)
    if not tables or world.device.type != "cuda" or all(world.gather(ops.can_pin())):
        return profile
    return replace(profile, bundles=tuple(replace(bundle, gathered=False) for bundle in profile.bundles))


def _warn_of_waste(planner: Planner, settings: Settings) -> None:
    replicas, count = planner.owners.replicas, settings.limits.micro_batches
    if count % replicas:
        warn_once(
            f"A step's {count} micro-batch(es) do not divide among {replicas} replicas, so some wait for the others. "
            "Change train.batch_size or train.micro_batch_size."
        )
    if settings.swap.name == "direct" and any(b.gathered and not b.readable_in_place for b in planner.profile.bundles):
        warn_once("With parallel.data no rank has a whole embedding to read in place, so swap=direct streams it.")
