"""Proves programs free of races, of use before arrival and of deadlock. It shares no logic with what built them."""

from collections import defaultdict, deque
from collections.abc import Sequence

from framework.plan.passes.slots import size_of
from framework.plan.profile import Profile
from framework.plan.program import IN_SLOTS, Buffer, Channel, Kind, Lane, Program, Role


class ProgramError(Exception):
    """A program would race, use data that is not there, or deadlock."""


def check(programs: Sequence[Program], profile: Profile) -> None:
    """Raises `ProgramError` unless the programs, one for each rank in order, are sound alone and together."""
    for program in programs:
        _check_contents(program, profile)
        _check_graphs(program)
        _check_halves(program)
        _check_parts(program)
        _check_shards(program, profile)
        _check_forms(program, profile)
        _check_previews(program)
        _check_moments(program)
        _check_order(program)
    _check_progress(programs)


def _name(program: Program, index: int) -> str:
    return f"rank {program.rank}, action {index}, {program.actions[index]}"


def _place(program: Program, buffer: Buffer) -> Buffer | int:
    """Returns the memory that a buffer is in: its slot, or the buffer itself if it has none."""
    return program.slot_of[buffer] if buffer.role in IN_SLOTS else buffer


def _check_contents(program: Program, profile: Profile) -> None:
    """Checks that, in the order of the list, each read finds its buffer, and each write finds room."""
    holds: dict[Buffer | int, Buffer] = {}
    for index, action in enumerate(program.actions):
        for buffer in action.reads:
            always_there = buffer.role in (Role.STORED_WEIGHTS, Role.STORED_GRADIENT, Role.STORED_ACCUMULATOR)
            if not always_there and holds.get(_place(program, buffer)) != buffer:
                raise ProgramError(f"{_name(program, index)}: reads {buffer}, which has not arrived or is gone")
        for buffer in action.writes:
            place = _place(program, buffer)
            if holds.setdefault(place, buffer) != buffer:
                raise ProgramError(f"{_name(program, index)}: overwrites {holds[place]}")
            if isinstance(place, int) and size_of(buffer, profile) > program.slots[place]:
                raise ProgramError(f"{_name(program, index)}: {buffer} is larger than its slot")
        for buffer in action.frees:
            holds.pop(_place(program, buffer), None)


def _check_graphs(program: Program) -> None:
    """Checks that the input and weights that kept activations refer to are still where the forward pass had them."""
    used: dict[tuple[int, int | None], set[Buffer]] = {}
    for index, action in enumerate(program.actions):
        graph = action.index, action.micro_batch
        if action.kind is Kind.FORWARD and action.index in program.placement.kept:
            used[graph] = set(action.reads)
        elif action.kind is Kind.BACKWARD and not used.get(graph, set()).issubset(action.reads):
            raise ProgramError(f"{_name(program, index)}: its graph has outlived a slot")


def _check_halves(program: Program) -> None:
    """Checks that a pass which makes only the input's gradient is followed by one for the weights, on the same data."""
    owed: dict[tuple[int, int | None], set[Buffer]] = {}
    for index, action in enumerate(program.actions):
        graph = action.index, action.micro_batch
        if action.kind is Kind.BACKWARD_INPUT:
            owed[graph] = {buffer for buffer in action.reads if buffer.role in (Role.INPUT, Role.INPUT_GRADIENT)}
        elif action.kind is Kind.BACKWARD and not owed.pop(graph, set()).issubset(action.reads):
            raise ProgramError(f"{_name(program, index)}: does not read what its first half did")
    if owed:
        raise ProgramError(f"rank {program.rank} never makes the weights' gradients of layer {min(owed)[0]}")


def _check_parts(program: Program) -> None:
    """Checks that each part of a gradient is summed once, and so is an accumulator that has been started."""
    open_terms: set[Buffer] = set()
    for index, action in enumerate(program.actions):
        if action.kind in (Kind.SUM, Kind.FINISH):
            terms = {buffer for buffer in open_terms if buffer.owner == action.index}
            if terms != set(action.reads):
                raise ProgramError(f"{_name(program, index)}: does not sum what is waiting")
            open_terms -= terms
        open_terms.update(buffer for buffer in action.writes if buffer.role in (Role.PART, Role.ACCUMULATOR))
    if open_terms:
        raise ProgramError(f"rank {program.rank} never sums {min(open_terms)}")


def _check_shards(program: Program, profile: Profile) -> None:
    """Checks that weights are gathered before use, and that a gradient is scattered before it is finished."""
    partial: set[Buffer] = set()
    for index, action in enumerate(program.actions):
        if action.kind in (Kind.GATHER, Kind.SCATTER):
            partial -= set(action.reads)
        elif action.kind is not Kind.SUM and (early := partial.intersection(action.reads)):
            raise ProgramError(f"{_name(program, index)}: reads {min(early)}, which lacks the other ranks' part")
        else:
            written = (buffer for buffer in action.writes if buffer.role in (Role.WEIGHTS, Role.ACCUMULATOR))
            partial.update(buffer for buffer in written if profile.bundles[buffer.owner].shards > 1)


def _check_forms(program: Program, profile: Profile) -> None:
    """Checks that weights on disk are read before they are uploaded, and that no pass reads packed ones."""
    staged: dict[Buffer, int] = {}
    for index, action in enumerate(program.actions):
        if action.kind is Kind.READ:
            staged[action.writes[0]] = action.index
        elif action.kind is Kind.FETCH and action.index in program.placement.on_disk:
            if staged.get(action.reads[0]) != action.index:
                raise ProgramError(f"{_name(program, index)}: uploads weights that have not come from the disk")
        elif action.kind in (Kind.FORWARD, Kind.BACKWARD, Kind.BACKWARD_INPUT, Kind.LOSS):
            for buffer in action.reads:
                if buffer.role in (Role.WEIGHTS, Role.STORED_WEIGHTS) and profile.bundles[buffer.owner].decoded_bytes:
                    raise ProgramError(f"{_name(program, index)}: reads {buffer}, which is still packed")


def _check_previews(program: Program) -> None:
    """Checks that a preview sees the state before its update, and that nothing else does."""
    updated: set[int] = set()
    behind: set[int] = set()  # the bundles whose store lacks an update that their weights on the device have had
    for index, action in enumerate(program.actions):
        if action.kind in (Kind.UPDATE, Kind.RELAY):
            updated.add(action.index)
            behind.discard(action.index)
        elif action.kind is Kind.PREVIEW:
            if action.index in updated:
                raise ProgramError(f"{_name(program, index)}: applies the update a second time")
            behind.add(action.index)
        elif behind:
            for buffer in action.reads + action.writes:
                if buffer.role in (Role.STORED_WEIGHTS, Role.STORED_GRADIENT) and buffer.owner in behind:
                    raise ProgramError(f"{_name(program, index)}: uses {buffer} before the store's update")


def _check_moments(program: Program) -> None:
    """Checks that deferred moments are written after their weights, and while the gradient is still the same."""
    owed: set[int] = set()
    for index, action in enumerate(program.actions):
        if action.kind is Kind.UPDATE and action.index in program.placement.deferred:
            owed.add(action.index)
        elif action.kind is Kind.MOMENTS:
            if action.index not in owed:
                raise ProgramError(f"{_name(program, index)}: changes moments that the weights' update needs")
            owed.remove(action.index)
        elif any(buffer.role is Role.STORED_GRADIENT and buffer.owner in owed for buffer in action.writes):
            raise ProgramError(f"{_name(program, index)}: overwrites a gradient that the moments need")


def _check_order(program: Program) -> None:
    """Checks that lanes and waits keep the order of the list between any two actions that conflict.

    Sets of actions are bit masks.
    """
    before: list[int] = []  # per action, itself and those that are sure to be done
    on_lane: dict[Lane, int] = defaultdict(int)
    wrote: dict[Buffer | int, int] = defaultdict(int)
    touched: dict[Buffer | int, int] = defaultdict(int)
    for index, action in enumerate(program.actions):
        done = on_lane[action.lane] | 1 << index
        for earlier in action.waits:
            if earlier >= index:
                raise ProgramError(f"{_name(program, index)}: waits for action {earlier}, which is not before it")
            done |= before[earlier]
        before.append(done)
        on_lane[action.lane] = done
        for buffer in action.reads + action.writes + action.frees:
            place = _place(program, buffer)
            changes = buffer in action.writes + action.frees
            conflicting = touched[place] if changes else wrote[place]
            racing = conflicting & ~done
            if racing:
                other = program.actions[racing.bit_length() - 1]
                raise ProgramError(f"{_name(program, index)}: races with {other} over {buffer}")
            touched[place] |= 1 << index
            wrote[place] |= changes << index


def _check_progress(programs: Sequence[Program]) -> None:
    """Checks for deadlock by running all lanes, where a message moves only when all its ranks have reached it."""
    queues: dict[tuple[int, Lane], deque[int]] = defaultdict(deque)
    for program in programs:
        for index, action in enumerate(program.actions):
            queues[program.rank, action.lane].append(index)
    done: set[tuple[int, int]] = set()

    def ready(rank: int, lane: Lane) -> bool:
        queue = queues.get((rank, lane))
        if not queue:
            return False
        action = programs[rank].actions[queue[0]]
        return all((rank, wait) in done for wait in action.waits)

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
    stuck = [_name(programs[rank], queue[0]) for (rank, _), queue in queues.items() if queue]
    if stuck:
        raise ProgramError(f"deadlock at {'; '.join(stuck[:4])}")


def _check_match(programs: Sequence[Program], heads: list[tuple[int, int]]) -> None:
    """Checks that the actions which meet on a channel are the two ends of one message, or one collective."""
    actions = [programs[rank].actions[index] for rank, index in heads]
    kinds = [action.kind for action in actions]
    paired = kinds == [Kind.SEND, Kind.RECEIVE] or set(kinds) in ({Kind.GATHER}, {Kind.SCATTER})
    # Each rank numbers its own visits.
    if not paired or len({(action.reads + action.writes)[0]._replace(visit=0) for action in actions}) > 1:
        raise ProgramError(f"messages do not match: {'; '.join(_name(programs[rank], index) for rank, index in heads)}")
