"""Proves programs free of races, of use before arrival and of deadlock. It shares no logic with what built them."""

from collections import defaultdict, deque
from collections.abc import Sequence

from framework.plan.passes.slots import size_of
from framework.plan.profile import Profile
from framework.plan.program import IN_SLOTS, Buffer, Channel, Kind, Lane, Program, Role


class ProgramError(Exception):
    pass


def check(programs: Sequence[Program], profile: Profile) -> None:
    for program in programs:
        _check_contents(program, profile)
        _check_graphs(program)
        _check_parts(program)
        _check_shards(program, profile)
        _check_order(program)
    _check_progress(programs)


def _name(program: Program, at: int) -> str:
    return f"rank {program.rank}, action {at}, {program.actions[at]}"


def _place(program: Program, buffer: Buffer) -> Buffer | int:
    return program.slot_of[buffer] if buffer.role in IN_SLOTS else buffer


def _check_contents(program: Program, profile: Profile) -> None:
    """In the order of the list, each read finds its buffer, and each write finds room."""
    holds: dict[Buffer | int, Buffer] = {}
    for at, action in enumerate(program.actions):
        for buffer in action.reads:
            always_there = buffer.role in (Role.STORED_WEIGHTS, Role.STORED_GRADIENT, Role.STORED_ACCUMULATOR)
            if not always_there and holds.get(_place(program, buffer)) != buffer:
                raise ProgramError(f"{_name(program, at)}: reads {buffer}, which has not arrived or is gone")
        for buffer in action.writes:
            place = _place(program, buffer)
            if holds.setdefault(place, buffer) != buffer:
                raise ProgramError(f"{_name(program, at)}: overwrites {holds[place]}")
            if isinstance(place, int) and size_of(buffer, profile) > program.slots[place]:
                raise ProgramError(f"{_name(program, at)}: {buffer} is larger than its slot")
        for buffer in action.frees:
            holds.pop(_place(program, buffer), None)


def _check_graphs(program: Program) -> None:
    """Kept activations refer to the input and weights of their forward pass, which must still be where they were."""
    used: dict[tuple[int, int | None], set[Buffer]] = {}
    for at, action in enumerate(program.actions):
        graph = action.index, action.micro_batch
        if action.kind is Kind.FORWARD and action.index in program.placement.kept:
            used[graph] = set(action.reads)
        elif action.kind is Kind.BACKWARD and not used.get(graph, set()).issubset(action.reads):
            raise ProgramError(f"{_name(program, at)}: its graph has outlived a slot")


def _check_parts(program: Program) -> None:
    """Each part of a gradient is summed once, and so is an accumulator that has been started."""
    open_terms: set[Buffer] = set()
    for at, action in enumerate(program.actions):
        if action.kind in (Kind.SUM, Kind.FINISH):
            terms = {buffer for buffer in open_terms if buffer.owner == action.index}
            if terms != set(action.reads):
                raise ProgramError(f"{_name(program, at)}: does not sum what is waiting")
            open_terms -= terms
        open_terms.update(buffer for buffer in action.writes if buffer.role in (Role.PART, Role.ACCUMULATOR))
    if open_terms:
        raise ProgramError(f"rank {program.rank} never sums {min(open_terms)}")


def _check_shards(program: Program, profile: Profile) -> None:
    """Weights are whole before they are used, and a gradient is summed over its ranks before it is finished."""
    partial: set[Buffer] = set()
    for at, action in enumerate(program.actions):
        if action.kind in (Kind.GATHER, Kind.SCATTER):
            partial -= set(action.reads)
        elif action.kind is not Kind.SUM and (early := partial.intersection(action.reads)):
            raise ProgramError(f"{_name(program, at)}: reads {min(early)}, which lacks the other ranks' part")
        else:
            written = (buffer for buffer in action.writes if buffer.role in (Role.WEIGHTS, Role.ACCUMULATOR))
            partial.update(buffer for buffer in written if profile.bundles[buffer.owner].shards > 1)


def _check_order(program: Program) -> None:
    """Lanes and waits keep the order of the list between any two actions that conflict. Sets are bit masks."""
    before: list[int] = []  # per action, itself and those that are sure to be done
    on_lane: dict[Lane, int] = defaultdict(int)
    wrote: dict[Buffer | int, int] = defaultdict(int)
    touched: dict[Buffer | int, int] = defaultdict(int)
    for at, action in enumerate(program.actions):
        done = on_lane[action.lane] | 1 << at
        for earlier in action.waits:
            if earlier >= at:
                raise ProgramError(f"{_name(program, at)}: waits for action {earlier}, which is not before it")
            done |= before[earlier]
        before.append(done)
        on_lane[action.lane] = done
        for buffer in action.reads + action.writes + action.frees:
            place, changes = _place(program, buffer), buffer in action.writes + action.frees
            if racing := (touched if changes else wrote)[place] & ~done:
                other = program.actions[racing.bit_length() - 1]
                raise ProgramError(f"{_name(program, at)}: races with {other} over {buffer}")
            touched[place] |= 1 << at
            wrote[place] |= changes << at


def _check_progress(programs: Sequence[Program]) -> None:
    """Runs all lanes of all ranks, where a message moves only when everyone on its channel is at it."""
    queues: dict[tuple[int, Lane], deque[int]] = defaultdict(deque)
    for program in programs:
        for at, action in enumerate(program.actions):
            queues[program.rank, action.lane].append(at)
    done: set[tuple[int, int]] = set()

    def ready(rank: int, lane: Lane) -> bool:
        queue = queues.get((rank, lane))
        return bool(queue) and all((rank, wait) in done for wait in programs[rank].actions[queues[rank, lane][0]].waits)

    progress = True
    while progress:
        progress = False
        for rank, lane in queues:
            party = lane.ranks if isinstance(lane, Channel) else (rank,)
            while all(ready(member, lane) for member in party):
                heads = [(member, queues[member, lane].popleft()) for member in party]
                if isinstance(lane, Channel):
                    _check_match(programs, heads)
                done.update(heads)
                progress = True
    if stuck := [_name(programs[rank], queue[0]) for (rank, _), queue in queues.items() if queue]:
        raise ProgramError(f"deadlock at {'; '.join(stuck[:4])}")


def _check_match(programs: Sequence[Program], heads: list[tuple[int, int]]) -> None:
    actions = [programs[rank].actions[at] for rank, at in heads]
    kinds = [action.kind for action in actions]
    paired = kinds == [Kind.SEND, Kind.RECEIVE] or set(kinds) in ({Kind.GATHER}, {Kind.SCATTER})
    # Each rank numbers its own visits.
    if not paired or len({(action.reads + action.writes)[0]._replace(visit=0) for action in actions}) > 1:
        raise ProgramError(f"messages do not match: {'; '.join(_name(programs[rank], at) for rank, at in heads)}")
