"""Predicts when each action of a step runs.

Copies in one direction form one queue, whatever their lanes. The CPU's updates and the two directions share the host's
memory, so each slows down while the others run. A rank takes part in one message or collective at a time.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from framework.plan.passes.slots import size_of
from framework.plan.passes.spilling import needless_reads
from framework.plan.profile import Profile, Rates
from framework.plan.program import RELAYS, Action, Channel, Kind, Lane, Program, Role
from framework.plan.timeline import Span, Timeline

_ACTION_SECONDS = 1e-5  # the least that anything takes


class _Resource(Enum):
    """What a stage of an action's work competes for: a direction of the link, the CPU, or nothing."""

    OWN = auto()  # the lane's, which nothing competes for
    UP = auto()
    DOWN = auto()
    CPU = auto()


_Work = list[tuple[_Resource, float]]  # stages, each with the seconds that it would take alone


@dataclass(eq=False)
class _Running:
    """An action in progress. A message is one task, with a member on each of its ranks."""

    members: list[tuple[int, int]]  # a rank, and where an action is in its program
    start: float
    resource: _Resource
    left: float  # the seconds that this stage would still take alone
    later: _Work


def simulate(programs: Sequence[Program], profile: Profile, rates: Sequence[Rates]) -> list[Timeline]:
    """Plays the programs against a clock, and returns a timeline for each.

    Ranks whose programs are not given are taken to be always ready.
    """
    program_of = {program.rank: program for program in programs}
    rates_of = dict(zip(program_of, rates, strict=True))
    queues: dict[int, dict[Lane, deque[int]]] = {rank: {} for rank in program_of}
    for rank, program in program_of.items():
        for index, action in enumerate(program.actions):
            queues[rank].setdefault(action.lane, deque()).append(index)
    needless = {(rank, index) for rank, program in program_of.items() for index in needless_reads(program)}
    spans: dict[tuple[int, int], Span] = {}
    idle = {rank: dict.fromkeys(lanes) for rank, lanes in queues.items()}
    in_message: set[int] = set()
    running: list[_Running] = []
    now, woken = 0.0, list(program_of)

    def ready(rank: int, lane: Lane) -> bool:
        if lane not in idle[rank] or (rank in in_message and isinstance(lane, Channel)):
            return False
        action = program_of[rank].actions[queues[rank][lane][0]]
        return all((rank, wait) in spans for wait in action.waits)

    def start(lane: Lane, party: list[int]) -> None:
        members = [(member, queues[member][lane].popleft()) for member in party]
        for member in party:
            del idle[member][lane]
        if isinstance(lane, Channel):
            in_message.update(party)
        program = program_of[party[0]]
        work = _work(program, program.actions[members[0][1]], profile, rates_of[party[0]])
        first, *later = [(_Resource.OWN, _ACTION_SECONDS)] if members[0] in needless else work
        running.append(_Running(members, now, *first, later))

    def end(task: _Running) -> None:
        for rank, index in task.members:
            spans[rank, index] = Span(task.start, now)
            woken.append(rank)
            lane = program_of[rank].actions[index].lane
            if isinstance(lane, Channel):
                in_message.remove(rank)
            if queues[rank][lane]:
                idle[rank][lane] = None

    # Start all that is ready, and then move the clock to the next end of a stage.
    while True:
        for rank in woken:
            for lane in list(idle[rank]):
                party = [other for other in lane.ranks if other in program_of] if isinstance(lane, Channel) else [rank]
                if all(ready(member, lane) for member in party):
                    start(lane, party)
        woken.clear()
        if not running:
            break
        speeds = _speeds(running, rates_of)
        elapsed = min(task.left / speed for task, speed in zip(running, speeds, strict=True) if speed)
        now += elapsed
        for task, speed in zip(list(running), speeds, strict=True):
            task.left -= elapsed * speed
            if task.left < 1e-12:
                running.remove(task)
                if task.later:
                    running.append(_Running(task.members, task.start, *task.later[0], task.later[1:]))
                else:
                    end(task)
    timelines = []
    for program in programs:
        in_order = tuple(spans[program.rank, index] for index in range(len(program.actions)))
        timelines.append(Timeline(program, in_order))
    return timelines


def _speeds(running: list[_Running], rates: Mapping[int, Rates]) -> list[float]:
    """Returns each task's share of its full speed. A resource serves its first task, and the others wait at 0."""
    served: dict[int, dict[_Resource, _Running]] = {}
    for task in running:
        if task.resource is not _Resource.OWN:
            served.setdefault(task.members[0][0], {}).setdefault(task.resource, task)

    def speed(task: _Running) -> float:
        if task.resource is _Resource.OWN:
            return 1.0
        rank = task.members[0][0]
        if served[rank][task.resource] is not task:
            return 0.0
        busy = rates[rank].busy_update if task.resource is _Resource.CPU else rates[rank].busy_link
        return 1 - (1 - busy) * (len(served[rank]) - 1) / 2

    return [speed(task) for task in running]


def _work(program: Program, action: Action, profile: Profile, rates: Rates) -> _Work:
    """Returns the resources that an action uses in turn, each with the seconds that it would take alone."""
    kind = action.kind
    if kind is Kind.FETCH and action.index not in program.placement.resident:
        return [(_Resource.UP, profile.bundles[action.index].shard_bytes / rates.upload)]
    if kind is Kind.RESTORE:
        return [(_Resource.UP, size_of(action.reads[0], profile) / rates.upload)]
    if kind is Kind.OFFLOAD:
        return [(_Resource.DOWN, size_of(action.writes[0], profile) / rates.download)]
    if kind is Kind.RELAY:
        bundle = profile.bundles[action.index]
        up = bundle.state_bytes / RELAYS
        down = (bundle.state_bytes - bundle.shard_bytes) / RELAYS  # the gradient does not come back
        return [(_Resource.UP, up / rates.upload), (_Resource.DOWN, down / rates.download)]
    if kind in (Kind.UPDATE, Kind.EARLY_UPDATE) and action.index not in program.placement.resident:
        bundle = profile.bundles[action.index]
        return [(_Resource.CPU, (bundle.state_bytes + bundle.spared * bundle.shard) / rates.host_update)]
    return [(_Resource.OWN, _ACTION_SECONDS + _device_seconds(program, action, profile, rates))]


def _device_seconds(program: Program, action: Action, profile: Profile, rates: Rates) -> float:
    """Returns the time of an action that shares neither the host's link nor the CPU."""
    kind = action.kind
    if kind in (Kind.FORWARD, Kind.BACKWARD, Kind.LOSS):
        layer = profile.layers[action.index]
        passes = layer.keeping if action.index in program.placement.kept else layer.recomputing
        tables = [
            b.owner for b in action.reads if b.role is Role.STORED_WEIGHTS and b.owner in program.placement.direct
        ]
        in_place = len(tables) * profile.layers[action.index + 1].input_bytes / rates.upload if tables else 0
        return in_place + (passes.forward if kind is Kind.FORWARD else passes.backward)
    if kind is Kind.UPDATE:
        return profile.bundles[action.index].state_bytes / rates.device_update
    if kind is Kind.FETCH:
        return profile.bundles[action.index].shard_bytes / rates.device_update
    if kind is Kind.READ:
        return profile.bundles[action.index].shard_bytes / rates.disk
    if kind is Kind.DECODE:
        first_user = profile.bundles[action.index].layers[0]
        whole = sum(profile.bundles[bundle].decoded_bytes for bundle in profile.bundles_of([first_user]))
        return profile.layers[first_user].decoding * profile.bundles[action.index].decoded_bytes / whole
    if kind in (Kind.SUM, Kind.FINISH):
        # An update both reads and writes each byte of state.
        return sum(size_of(buffer, profile) for buffer in action.reads + action.writes) / rates.device_update / 2
    if isinstance(action.lane, Channel):
        ranks = len(action.lane.ranks)
        share = 1 if kind in (Kind.SEND, Kind.RECEIVE) else 1 - 1 / ranks
        return rates.latency * ranks / 2 + share * size_of((action.reads + action.writes)[0], profile) / rates.peer
    if kind in (Kind.ACQUIRE, Kind.RELEASE):  # these only change where parameters point
        return 0.0
    raise NotImplementedError(f"The simulator has no price for the action {kind}")
