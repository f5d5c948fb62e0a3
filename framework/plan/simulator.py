"""Predicts when each action of a step runs.

Copies in one direction form one queue, whatever their lanes. The CPU's updates and the two directions share the host's
memory, so each slows down while the others run.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from framework.plan.profile import Profile, Rates
from framework.plan.program import RELAYS, Action, Channel, Kind, Lane, Program, Role
from framework.plan.slots import size_of
from framework.plan.timeline import Span, Timeline

_ACTION_SECONDS = 1e-5  # the least that anything takes


class _Resource(Enum):
    OWN = auto()  # the lane's, which nothing competes for
    UP = auto()
    DOWN = auto()
    CPU = auto()


_Work = list[tuple[_Resource, float]]  # stages, each with the seconds that it would take alone


@dataclass
class _Task:
    members: list[tuple[int, int]]  # the index of a program, and the position of an action in it
    start: float
    resource: _Resource
    left: float
    later: _Work


def simulate(programs: Sequence[Program], profile: Profile, rates: Sequence[Rates]) -> list[Timeline]:
    """Given a single program, its peers are taken to be always ready."""
    queues: dict[tuple[int, Lane], deque[int]] = {}
    for index, program in enumerate(programs):
        for position, action in enumerate(program.actions):
            queues.setdefault((index, action.lane), deque()).append(position)
    spans: dict[tuple[int, int], Span] = {}
    idle = dict.fromkeys(queues)
    running: list[_Task] = []
    now = 0.0

    def ready(index: int, lane: Lane) -> bool:
        if (index, lane) not in idle:
            return False
        return all((index, wait) in spans for wait in programs[index].actions[queues[index, lane][0]].waits)

    while True:
        for index, lane in list(idle):
            party = lane.ranks if isinstance(lane, Channel) and len(programs) > 1 else (index,)
            if all(ready(member, lane) for member in party):
                members = [(member, queues[member, lane].popleft()) for member in party]
                for member in party:
                    del idle[member, lane]
                program = programs[party[0]]
                first, *later = _work(program, program.actions[members[0][1]], profile, rates[party[0]])
                running.append(_Task(members, now, *first, later))
        if not running:
            break
        speeds = _speeds(running, rates)
        elapsed = min(task.left / speed for task, speed in zip(running, speeds, strict=True) if speed)
        now += elapsed
        for task, speed in zip(list(running), speeds, strict=True):
            task.left -= elapsed * speed
            if task.left < 1e-12:
                running.remove(task)
                if task.later:
                    running.append(_Task(task.members, task.start, *task.later[0], task.later[1:]))
                    continue
                for index, position in task.members:
                    spans[index, position] = Span(task.start, now)
                    if queues[index, (lane := programs[index].actions[position].lane)]:
                        idle[index, lane] = None
    return [
        Timeline(program, tuple(spans[index, position] for position in range(len(program.actions))))
        for index, program in enumerate(programs)
    ]


def _speeds(running: list[_Task], rates: Sequence[Rates]) -> list[float]:
    served: dict[int, dict[_Resource, _Task]] = {}
    for task in running:
        if task.resource is not _Resource.OWN:
            served.setdefault(task.members[0][0], {}).setdefault(task.resource, task)

    def speed(task: _Task) -> float:
        if task.resource is _Resource.OWN:
            return 1.0
        index = task.members[0][0]
        if served[index][task.resource] is not task:
            return 0.0
        busy = rates[index].busy_update if task.resource is _Resource.CPU else rates[index].busy_link
        return 1 - (1 - busy) * (len(served[index]) - 1) / 2

    return [speed(task) for task in running]


def _work(program: Program, action: Action, profile: Profile, rates: Rates) -> _Work:
    kind = action.kind
    if kind in (Kind.FETCH, Kind.RESTORE):
        return [(_Resource.UP, size_of(action.writes[0], profile) / rates.upload)]
    if kind is Kind.OFFLOAD:
        return [(_Resource.DOWN, size_of(action.reads[0], profile) / rates.download)]
    if kind is Kind.RELAY:
        bundle = profile.bundles[action.index]
        up, down = (size / RELAYS for size in (bundle.state_bytes, bundle.state_bytes - bundle.weight_bytes))
        return [(_Resource.UP, up / rates.upload), (_Resource.DOWN, down / rates.download)]
    if kind in (Kind.UPDATE, Kind.EARLY_UPDATE) and action.index not in program.placement.resident:
        return [(_Resource.CPU, profile.bundles[action.index].state_bytes / rates.host_update)]
    return [(_Resource.OWN, _ACTION_SECONDS + _device_seconds(program, action, profile, rates))]


def _device_seconds(program: Program, action: Action, profile: Profile, rates: Rates) -> float:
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
    if kind in (Kind.SUM, Kind.FINISH):
        # An update both reads and writes each byte of state.
        return sum(size_of(buffer, profile) for buffer in action.reads + action.writes) / rates.device_update / 2
    if isinstance(action.lane, Channel):
        return size_of((action.reads + action.writes)[0], profile) / rates.upload
    return 0.0
