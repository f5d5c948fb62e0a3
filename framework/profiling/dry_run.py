"""Plans for ranks that are not running: to size the micro-batch, for described hardware, and to compare layouts."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.model.tokens import TokenChain
from framework.objectives.objective import Objective
from framework.ops.device import held_memory
from framework.plan.fixed import direct, most_frugal
from framework.plan.ownership import Owners
from framework.plan.placement import Placement
from framework.plan.planner import Planner, Room
from framework.plan.plugins.plugin import blaming_programs, plugin_of
from framework.plan.profile import Profile, Rates
from framework.plan.rounds import MOST_IN_A_ROUND
from framework.plan.saving import Saving
from framework.plan.schedules import SCHEDULES, ScheduleConfig
from framework.plan.simulator.outlook import Outlook, outlook_when_tuned
from framework.plan.tuning import tuned
from framework.profiling import budget
from framework.profiling.estimates import Hardware, estimated_profile, estimated_temporaries
from framework.profiling.layer_profiler import LayerProfiler, Workspace, profiling
from framework.profiling.planning import Planned, planners_for, rates_here, tightest
from framework.profiling.rates import measure_tflops
from framework.profiling.round_size import first_that_fits, sparing_the_disk
from framework.profiling.search_workers import search_workers
from framework.profiling.settings import Settings
from framework.profiling.stopwatch import TimingCache

_WORKSPACE_MARGIN = 1.15  # how far a measured workspace may exceed its estimate
_PROCESS = 3 << 30  # a guess at the host memory of a rank with CUDA and the compiler, before its store
_COMMUNICATOR = 512 << 20  # the most of a GPU's memory that one of NCCL's communicators takes
_MANY_RANKS = 4  # fewer are planned before other processes would have started
_FAST = Hardware(tflops=620, link="pcie5")  # where device memory is worth most
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Basis:
    """What any layout is planned from: the model, and the room on each rank."""

    profile: Profile
    room: Room
    workers: Executor | None = None  # that search for the positions' placements side by side
    rates_by_rank: tuple[Rates, ...] = ()  # in place of the room's, since links may be uneven
    counts_nccl: bool = False  # whether NCCL's memory is still to come out of the room's budget

    @staticmethod
    def estimated(chain: TokenChain, settings: Settings, hardware: Hardware, device_budget: int | None) -> "Basis":
        """Makes a basis from the model's shapes and a description of the hardware, with nothing measured."""
        profile = estimated_profile(chain, settings.limits, hardware, settings.optimizer)
        workspace = Workspace.around(estimated_temporaries(chain, settings.limits, profile))
        host = settings.swap.host_bytes and settings.swap.host_bytes // hardware.gpus
        spill_above = host - _PROCESS if host and settings.swap.disk else None
        room = Room(device_budget, workspace.total, host, hardware.rates, spill_above=spill_above)
        if hardware.gpus == 1:
            return Basis(profile, room)
        return Basis(profile, room, rates_by_rank=hardware.rates_by_rank, counts_nccl=True)

    def measured(self, chain: TokenChain, objective: Objective, settings: Settings, threads: int) -> "Basis":
        """Returns the basis with the layers' times and memory measured on the chain's device."""
        on_gpu = chain.device.type == "cuda"
        layers = list(range(chain.head + 1))
        with profiling(chain, threads, self.room.budget):
            profiler = LayerProfiler(chain, objective, settings.limits, timed=True)
            profile = profiler.run(self.profile, layers)
            for saving in (level for level in Saving if level in profile.layers[1].costs and level != Saving.NOTHING):
                profile = profiler.run(profile, profile.blocks_of(layers), saving)
        temporaries = profiler.workspace(layers, min(settings.limits.micro_batches, MOST_IN_A_ROUND)).total
        workspace = held_memory(chain.device) + temporaries if on_gpu else self.room.workspace
        return replace(self, profile=profile, room=replace(self.room, workspace=workspace))

    @contextlib.contextmanager
    def with_workers(self, settings: Settings, ranks: int) -> Iterator["Basis"]:
        """Yields the basis with processes to search in, if there are many ranks and the search is Headrace's own."""
        if ranks < _MANY_RANKS or settings.swap.name != "auto" or plugin_of(settings.schedule):
            yield self
            return
        with search_workers(2 * ranks) as workers:
            yield replace(self, workers=workers)

    def plan(self, settings: Settings, depth: int, replicas: int, only_figures: bool = False) -> Planned:
        """Plans every rank of a layout, or raises `HeadraceError` if it does not fit.

        With `only_figures`, replicas share one plan and nothing is proved sound. That is for comparing, not running.
        """
        with blaming_programs(swap=settings.swap, schedule=settings.schedule):
            planner, placements, by_position, nccl = self._placed(settings, depth, replicas)
            planner, placements = self._in_a_worker(
                tuned, planner, placements, by_position, settings.swap.name == "auto"
            )
            if only_figures:
                firsts = map(planner.plan, planner.owners.first_replica, placements)
                plans = [plan for plan in firsts for _ in range(replicas)]
            else:
                plans = planner.plans(placements)
        self._require_host(sum(self.room.host_need(plan.footprint) for plan in plans), planner, settings)
        rooms = [by_position[rank // replicas] for rank in planner.owners.ranks]
        return Planned(planner, rooms, plans, Workspace(), tuple(nccl))

    def outlook(self, settings: Settings, depth: int, replicas: int) -> Outlook:
        """Returns the figures that `plan` would give, with nearly all the work left to the workers."""
        if plugin_of(settings.swap):  # whose programs must be proved sound before they are simulated
            return self.plan(settings, depth, replicas).outlook
        planner, placements, rooms, _ = self._placed(settings, depth, replicas)
        outlook = self._in_a_worker(outlook_when_tuned, planner, placements, rooms, settings.swap.name == "auto")
        self._require_host(outlook.host_need, planner, settings)
        return outlook

    def _placed(
        self, settings: Settings, depth: int, replicas: int
    ) -> tuple[Planner, list[Placement], list[Room], list[int]]:
        """Returns a layout's planner, each position's placement and room, and each rank's bytes for NCCL."""
        slowest = Rates.slowest(self.rates_by_rank) if self.rates_by_rank else self.room.rates
        planners = planners_for(self.profile, settings, depth, replicas, slowest, self.room.budget)
        owners, host = planners[0].owners, self.room.host
        nccl = [_COMMUNICATOR * count * self.counts_nccl for count in communicators(self.profile, owners)]
        by_position = [self._room_at(range(rank, rank + replicas), nccl[rank]) for rank in owners.first_replica]

        def place(planner: Planner) -> list[Placement]:
            each = self.workers.map if self.workers else map
            return list(each(planner.choose, owners.first_replica, itertools.repeat(settings.swap.policy), by_position))

        def fits_host(planner: Planner, placements: list[Placement]) -> bool:
            footprints = map(planner.footprint, planner.owners.first_replica, placements)
            return host is None or sum(map(self.room.host_need, footprints)) <= host * depth

        def with_rooms(placements: list[Placement]) -> list[tuple[Room, Placement]]:
            return list(zip(by_position, placements, strict=True))

        if settings.weighs_rounds:
            return *sparing_the_disk(planners, place, fits_host, with_rooms), by_position, nccl
        return *first_that_fits(planners, place, fits_host), by_position, nccl

    def _in_a_worker(self, work: Callable[..., _Result], *arguments: object) -> _Result:
        return self.workers.submit(work, *arguments).result() if self.workers else work(*arguments)

    def _require_host(self, need: int, planner: Planner, settings: Settings) -> None:
        if self.room.host is not None:
            supply, spared = self.room.host * len(planner.owners.ranks), budget.savings(planner.profile, settings)
            budget.require_host_memory(need, held=0, supply=supply, host="the machine", by_config=True, spared=spared)

    def _room_at(self, ranks: range, nccl_bytes: int) -> Room:
        """Returns the room that the replicas of one position share."""
        room = replace(self.room, workspace=self.room.workspace + nccl_bytes)
        if not self.rates_by_rank:
            return room
        return tightest([replace(room, rates=self.rates_by_rank[rank]) for rank in ranks])


def bases_here(
    chain: TokenChain, settings: Settings, world: World, device_budget: int | None
) -> Callable[[Settings], Basis]:
    """Measures the running ranks' machines, and returns a function that gives a basis for any micro-batch size.

    Every rank calls this, and its function then gives the same as the others'. The layers are only estimated.
    """
    on_gpu = world.device.type == "cuda"
    rates = tuple(world.gather(rates_here(chain, world, settings)))
    hardware = Hardware(tflops=measure_tflops(world, chain.structure.inputs[1].dtype))
    host, spill_above = min(world.gather(budget.host_share(world, settings.swap.host_bytes))), None
    if settings.swap.disk:
        profile = estimated_profile(chain, settings.limits, hardware, settings.optimizer)
        spill_above = min(world.gather(budget.spill_threshold(world, settings.swap.host_bytes, profile)))
    if not on_gpu and device_budget is None and settings.swap.searches:
        device_budget = host // 2  # the "device" is host memory too

    def basis_for(settings: Settings) -> Basis:
        basis = Basis.estimated(chain, settings, hardware, device_budget)
        workspace = int(basis.room.workspace * _WORKSPACE_MARGIN) if on_gpu else 0
        room = Room(device_budget, workspace, host, Rates.slowest(rates), not on_gpu, spill_above)
        return Basis(basis.profile, room, rates_by_rank=rates, counts_nccl=on_gpu)

    return basis_for


def communicators(profile: Profile, owners: Owners) -> list[int]:
    """Returns how many of NCCL's communicators each rank is in: its pipeline's, and those that share its bundles."""
    groups = {owners.holders(bundle.layers) for bundle in profile.bundles}
    groups |= {tuple(owners.ranks[replica :: owners.replicas]) for replica in range(owners.replicas)}
    return [sum(rank in group and len(group) > 1 for group in groups) for rank in owners.ranks]


@dataclass(frozen=True)
class Option:
    """A layout: a way to use a number of ranks."""

    replicas: int
    schedule: str
    outlook: Outlook | None  # if it fits


def layouts(basis: Basis, settings: Settings, ranks: int, known: Option | None = None) -> Iterator[Option]:
    """Plans each way to split the ranks into replicas, under each built-in schedule.

    Without a pipeline only `looped` is tried, since it can do all that the others can. `known` is not planned again.
    """

    def planned(option: Option) -> Option:
        replicas, name = option.replicas, option.schedule
        if known and (known.replicas, known.schedule) == (replicas, name) and settings.schedule.owners is None:
            return known
        with contextlib.suppress(HeadraceError):
            tried = replace(settings, schedule=ScheduleConfig(name))
            return replace(option, outlook=basis.outlook(tried, ranks // replicas, replicas))
        return option

    counts = [count for count in range(1, ranks + 1) if ranks % count == 0]
    options = [Option(count, name, None) for count in counts for name in (SCHEDULES if count < ranks else ["looped"])]
    if not basis.workers:
        yield from map(planned, options)
        return
    # Tuning follows the search and keeps one worker for as long again, so the schedules that are tuned go first.
    in_order = sorted(options, key=lambda option: not SCHEDULES[option.schedule].fills_bubbles)
    with ThreadPoolExecutor(len(options)) as threads:  # which only wait for the workers, and so keep all of them busy
        started = {option: threads.submit(planned, option) for option in in_order}
        yield from (started[option].result() for option in options)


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
        planners = planners_for(basis.profile, settings, depth, replicas, basis.room.rates, device_budget)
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
    facts = basis.profile, basis.room, settings.limits, settings.swap.name, settings.schedule, settings.early, replicas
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
