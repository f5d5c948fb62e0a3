"""Plans for ranks that are not running: to size the micro-batch, for described hardware, and to compare layouts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from framework.errors import HeadraceError
from framework.model.tokens import TokenChain
from framework.objectives.objective import Objective
from framework.ops.device import held_memory
from framework.plan.fixed import direct, most_frugal
from framework.plan.placement import Placement
from framework.plan.planner import Planner, Room
from framework.plan.plugins.plugin import blaming_programs
from framework.plan.profile import Profile
from framework.plan.rounds import MOST_IN_A_ROUND
from framework.plan.schedules import SCHEDULES, ScheduleConfig
from framework.profiling import budget
from framework.profiling.estimates import Hardware, estimated_profile, estimated_temporaries
from framework.profiling.layer_profiler import LayerProfiler, Workspace, profiling
from framework.profiling.planning import Planned, first_that_fits, planners_for
from framework.profiling.settings import Settings
from framework.profiling.stopwatch import TimingCache

_WORKSPACE_MARGIN = 1.15  # how far a measured workspace may exceed its estimate
_PROCESS = 3 << 30  # a guess at the host memory of a rank with CUDA and the compiler, before its store
_FAST = Hardware(tflops=620, link="pcie5")  # where device memory is worth most


@dataclass(frozen=True)
class Basis:
    """What any layout is planned from: the model, and the room on each rank."""

    profile: Profile
    room: Room

    @staticmethod
    def estimated(chain: TokenChain, settings: Settings, hardware: Hardware, device_budget: int | None) -> "Basis":
        """Makes a basis from the model's shapes and a description of the hardware, with nothing measured."""
        profile = estimated_profile(chain, settings.limits, hardware, settings.optimizer.form)
        workspace = Workspace.around(estimated_temporaries(chain, settings.limits, profile))
        host = settings.swap.host_bytes and settings.swap.host_bytes // hardware.gpus
        spill_above = host - _PROCESS if host and settings.swap.disk else None
        return Basis(profile, Room(device_budget, workspace.total, host, hardware.rates, spill_above=spill_above))

    def measured(self, chain: TokenChain, objective: Objective, settings: Settings, threads: int) -> "Basis":
        """Returns the basis with the layers' times and memory measured on the chain's device."""
        on_gpu = chain.device.type == "cuda"
        layers = list(range(chain.head + 1))
        with profiling(chain, threads, self.room.budget):
            profiler = LayerProfiler(chain, objective, settings.limits, timed=True)
            profile = profiler.run(self.profile, layers)
            profile = profiler.run(profile, self.profile.blocks_of(layers), keep=True)
        temporaries = profiler.workspace(layers, min(settings.limits.micro_batches, MOST_IN_A_ROUND)).total
        workspace = held_memory(chain.device) + temporaries if on_gpu else self.room.workspace
        return Basis(profile, replace(self.room, workspace=workspace))

    def plan(self, settings: Settings, depth: int, replicas: int) -> Planned:
        """Plans every rank of a layout, or raises `HeadraceError` if it does not fit."""
        planners = planners_for(self.profile, settings, depth, replicas, self.room.rates)
        host = self.room.host

        def place(planner: Planner) -> list[Placement]:
            return [planner.choose(rank, settings.swap.policy, self.room) for rank in planner.owners.first_replica]

        def fits_host(planner: Planner, placements: list[Placement]) -> bool:
            footprints = map(planner.footprint, planner.owners.first_replica, placements)
            return host is None or sum(map(self.room.host_need, footprints)) <= host * depth

        with blaming_programs(swap=settings.swap, schedule=settings.schedule):
            planner, placements = first_that_fits(planners, place, fits_host)
            plans = planner.plans(placements)
        if self.room.host is not None:
            need = sum(self.room.host_need(plan.footprint) for plan in plans)
            supply = self.room.host * len(plans)
            spared = budget.savings(planner.profile, settings)
            budget.require_host_memory(need, held=0, supply=supply, host="the machine", by_config=True, spared=spared)
        return Planned(planner, [self.room] * len(plans), plans, Workspace())


@dataclass(frozen=True)
class Option:
    """A layout: a way to use a number of ranks."""

    replicas: int
    schedule: str
    planned: Planned | None  # if it fits


def layouts(basis: Basis, settings: Settings, ranks: int, known: Option | None = None) -> Iterator[Option]:
    """Plans each way to split the ranks into replicas, under each built-in schedule.

    Without a pipeline only `looped` is tried, since it can do all that the others can. `known` is not planned again.
    """
    for replicas in (count for count in range(1, ranks + 1) if ranks % count == 0):
        for name in SCHEDULES if replicas < ranks else ["looped"]:
            if known and (known.replicas, known.schedule) == (replicas, name) and settings.schedule.owners is None:
                yield known
                continue
            try:
                planned = basis.plan(replace(settings, schedule=ScheduleConfig(name)), ranks // replicas, replicas)
            except HeadraceError:
                planned = None
            yield Option(replicas, name, planned)


def seems_to_fit(
    chain: TokenChain, settings: Settings, depth: int, replicas: int, device_budget: int, in_rounds: bool = False
) -> bool:
    """Whether the step fits the device by estimate, in its longest round or, with `in_rounds`, in its shortest."""
    basis = _cautious_basis(chain, settings, device_budget)
    policy = direct if settings.swap.searches else settings.swap.policy
    # Any longer step has the same rounds, or is refused later for its length.
    count = min(settings.limits.micro_batches, 2 * MOST_IN_A_ROUND * replicas)
    settings = replace(settings, limits=replace(settings.limits, micro_batches=count))
    try:
        planners = planners_for(basis.profile, settings, depth, replicas, basis.room.rates)
        planner = planners[-1] if in_rounds else planners[0]
        for rank in planner.owners.first_replica:
            planner.choose(rank, lambda request: iter([most_frugal(policy, request)]), basis.room)
    except HeadraceError:
        return False
    return True


def likely_seconds(chain: TokenChain, settings: Settings, replicas: int, device_budget: int) -> float:
    """Estimates the time of a step with no pipeline, or returns infinity if it does not seem to fit.

    The estimate is for one fixed machine, so that a choice made by it does not follow the noise of timings.
    """
    if not seems_to_fit(chain, settings, 1, replicas, device_budget):
        return math.inf
    basis = _cautious_basis(chain, settings, device_budget)
    facts = basis, settings.limits, settings.swap.name, settings.schedule, settings.early, replicas
    cache = TimingCache(chain.device, 1, *facts)
    seconds = cache.get()
    if seconds is None:
        seconds = cache.put([basis.plan(settings, 1, replicas).step_seconds])
    return seconds[0]


def _cautious_basis(chain: TokenChain, settings: Settings, device_budget: int) -> Basis:
    """Returns an estimated basis with a margin on the workspace, and no limit on host memory."""
    basis = Basis.estimated(chain, settings, _FAST, device_budget)
    room = replace(basis.room, workspace=int(basis.room.workspace * _WORKSPACE_MARGIN), host=None, spill_above=None)
    return replace(basis, room=room)
