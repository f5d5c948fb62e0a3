"""Predicts when each action of a step runs.

Copies in one direction form one queue, whatever their lanes. The CPU's updates and the two directions share the host's
memory, so each slows down while the others run. A rank takes part in one message or collective at a time.
Muon's updates fill the device, so they take turns, and the compute lane stands still meanwhile.

With several ranks, a message shares the sender's and the receiver's links with their copies, unless it has a route of
its own. The copies, updates and messages of all a machine's ranks share the bandwidth of its memory.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from framework.plan.passes.slots import size_of
from framework.plan.passes.spilling import needless_reads
from framework.plan.profile import UPDATE_TRAFFIC, Profile, Rates, Route
from framework.plan.program import COMPUTE, Action, Channel, Kind, Lane, Program
from framework.plan.simulator.contention import Capacity, Demands, slow_to_capacity
from framework.plan.simulator.prices import ACTION_SECONDS, Resource, Work, work_of
from framework.plan.timeline import Span, Timeline


@dataclass(eq=False, slots=True)
class _Rank:
    """How far one rank has come through its program."""

    program: Program
    rates: Rates
    up: Capacity
    down: Capacity
    memory: Capacity  # the host's
    demands: dict[Resource, Demands] = field(default_factory=dict)  # of a copy or an update, if it has competitors
    lanes: dict[Lane, "_Lane"] = field(default_factory=dict)
    idle: dict["_Lane", None] = field(default_factory=dict)  # those with an action left, the longest idle first
    spans: dict[int, Span] = field(default_factory=dict)  # of the actions that have ended
    needless: set[int] = field(default_factory=set)
    in_message: bool = False

    def forget_lanes(self) -> None:
        """Breaks the reference cycles, which would keep every program of a search alive for the collector to scan."""
        for lane in self.lanes.values():
            lane.party = []
        self.lanes, self.idle = {}, {}


@dataclass(eq=False, slots=True)
class _Lane:
    rank: _Rank
    is_channel: bool
    is_compute: bool
    queue: deque[int] = field(default_factory=deque)  # where its actions are in the program
    party: list["_Lane"] = field(default_factory=list)  # the lanes that act as one: itself, or all ends of a channel

    def is_ready(self) -> bool:
        rank = self.rank
        if self not in rank.idle or (self.is_channel and rank.in_message):
            return False
        for awaited in rank.program.actions[self.queue[0]].waits:  # noqa: SIM110, since all() takes twice as long
            if awaited not in rank.spans:
                return False
        return True


@dataclass(eq=False, slots=True)
class _Running:
    """An action in progress. A message is one task, with a lane on each of its ranks."""

    party: list[_Lane]
    start: float
    resource: Resource
    left: float  # the seconds that this stage would still take alone
    later: Work
    demands: Demands = ()
    speed: float = 1.0  # its share of its full speed


def simulate(programs: Sequence[Program], profile: Profile, rates: Sequence[Rates]) -> list[Timeline]:
    """Plays the programs against a clock, and returns a timeline for each.

    Ranks whose programs are not given are taken to be always ready, and to use their shares of the host's memory.
    """
    ranks = _ranks(programs, rates)
    running: list[_Running] = []
    now, woken = 0.0, list(ranks)
    is_stale = True  # whether a task that bears on others' speeds has started or ended
    # Start all that is ready, and then move the clock to the next end of a stage.
    while True:
        for rank in woken:
            for lane in list(rank.idle):
                if lane.is_ready() and (len(lane.party) == 1 or all(map(_Lane.is_ready, lane.party))):
                    running.append(task := _start(lane.party, now, profile))
                    is_stale = is_stale or _competes(task)
        woken.clear()
        if not running:
            break
        if is_stale:
            is_stale = _share_resources(running)
        elapsed = min([task.left / task.speed for task in running if task.speed])
        now += elapsed
        for task in running.copy():
            task.left -= elapsed * task.speed
            if task.left < 1e-12:
                running.remove(task)
                is_stale = is_stale or _competes(task)
                if task.later:
                    running.append(_stage(task.party, task.start, task.later))
                else:
                    woken += _end(task, now)
    for rank in ranks:
        rank.forget_lanes()
    return [Timeline(rank.program, tuple(rank.spans[at] for at in range(len(rank.program.actions)))) for rank in ranks]


def _ranks(programs: Sequence[Program], rates: Sequence[Rates]) -> list[_Rank]:
    """Queues every action on its lane, and joins the ends of the channels."""
    memories = {own.machine: Capacity(0.0) for own in rates}
    ranks = {}
    for program, own in zip(programs, rates, strict=True):
        memories[own.machine].rate += own.host_bandwidth
        ranks[program.rank] = _Rank(program, own, Capacity(own.upload), Capacity(own.download), memories[own.machine])
    for rank in ranks.values():
        rank.demands = _demands(rank)
        rank.lanes = {name: _Lane(rank, isinstance(name, Channel), name == COMPUTE) for name in rank.program.lanes}
        rank.idle = dict.fromkeys(rank.lanes.values())
        rank.needless = needless_reads(rank.program)
        for index, action in enumerate(rank.program.actions):
            rank.lanes[action.lane].queue.append(index)
    for number, rank in ranks.items():
        for name, lane in rank.lanes.items():
            members = name.ranks if isinstance(name, Channel) else [number]
            lane.party = [ranks[member].lanes[name] for member in members if member in ranks]
    return list(ranks.values())


def _demands(rank: _Rank) -> dict[Resource, Demands]:
    """Returns what the rank's copies and updates ask of the capacities that messages or other ranks use too."""
    rates = rank.rates
    if rates.route is Route.APART and rank.memory.rate == math.inf:
        return {}
    return {
        Resource.UP: [(rank.up, rates.upload), (rank.memory, rates.upload)],
        Resource.DOWN: [(rank.down, rates.download), (rank.memory, rates.download)],
        Resource.CPU: [(rank.memory, UPDATE_TRAFFIC * rates.host_update)],
    }


def _start(party: list[_Lane], now: float, profile: Profile) -> _Running:
    for lane in party:
        del lane.rank.idle[lane]
        lane.rank.in_message |= lane.is_channel
    rank, index = party[0].rank, party[0].queue[0]
    if index in rank.needless:
        return _Running(party, now, Resource.OWN, ACTION_SECONDS, [])
    action = rank.program.actions[index]
    if party[0].is_channel:
        return _message(party, now, action, profile)
    return _stage(party, now, work_of(rank.program, action, profile, rank.rates))


def _stage(party: list[_Lane], start: float, work: Work) -> _Running:
    """Returns the task for the first stage of the work."""
    resource, seconds = work[0]
    return _Running(party, start, resource, seconds, work[1:], party[0].rank.demands.get(resource, ()))


def _message(party: list[_Lane], now: float, action: Action, profile: Profile) -> _Running:
    """Returns the task for a message or a collective, which goes at the pace of the slowest link on its way.

    A collective is a ring, in which each rank sends and receives all shards but one.
    """
    assert isinstance(action.lane, Channel)
    members = action.lane.ranks
    is_collective = action.kind not in (Kind.SEND, Kind.RECEIVE)
    size = size_of((action.reads + action.writes)[0], profile) * (1 - 1 / len(members) if is_collective else 1)
    rate, latency, crossed = math.inf, 0.0, []
    for lane in party:
        rank, rates = lane.rank, lane.rank.rates
        rate, latency = min(rate, rates.peer), max(latency, rates.latency)
        if rates.route is not Route.APART:
            is_sender = rank.program.rank == members[0]
            for link in (rank.down, rank.up) if is_collective else (rank.down if is_sender else rank.up,):
                rate = min(rate, link.rate)
                crossed += [link, rank.memory] if rates.route is Route.HOST else [link]
    seconds = ACTION_SECONDS + (latency * len(members) / 2 + size / rate)
    # Spreading the bytes over the latency too saves a stage. Beside a copy, both still end when they would have.
    return _Running(party, now, Resource.OWN, seconds, [], [(capacity, size / seconds) for capacity in crossed])


def _competes(task: _Running) -> bool:
    return task.resource is not Resource.OWN or bool(task.demands)


def _end(task: _Running, now: float) -> list[_Rank]:
    """Records the task's span, frees its lanes, and returns their ranks.

    A receiver comes first. Its other messages have queued for its lock meanwhile, so they go before the sender's next.
    """
    for lane in task.party:
        lane.rank.spans[lane.queue.popleft()] = Span(task.start, now)
        if lane.is_channel:
            lane.rank.in_message = False
        if lane.queue:
            lane.rank.idle[lane] = None
    return [lane.rank for lane in reversed(task.party)]


def _share_resources(running: list[_Running]) -> bool:
    """Sets each task's speed. A resource serves its first task, and the others wait at 0.

    Returns whether an update fills a device, in which case even a new pass needs its speed set.
    """
    served: dict[_Rank, dict[Resource, _Running]] = {}
    updating: dict[_Rank, _Running] = {}
    for task in running:
        if task.resource is Resource.DEVICE:
            task.speed = float(updating.setdefault(task.party[0].rank, task) is task)
        elif task.resource is not Resource.OWN:
            task.speed = 0.0
            served.setdefault(task.party[0].rank, {}).setdefault(task.resource, task)
    for rank, tasks in served.items():
        for resource, task in tasks.items():
            busy = rank.rates.busy_update if resource is Resource.CPU else rank.rates.busy_link
            task.speed = 1 - (1 - busy) * (len(tasks) - 1) / 2
    for task in running:
        if task.resource is Resource.OWN and task.party[0].is_compute:
            task.speed = float(task.party[0].rank not in updating)
        elif task.resource is Resource.OWN:
            task.speed = 1.0
    slow_to_capacity([task for task in running if task.demands and task.speed])
    return bool(updating)
