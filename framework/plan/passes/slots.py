"""Gives each device buffer a slot, and reuses slots once their buffers are dead."""

from collections import defaultdict, deque
from collections.abc import Iterable

from framework.plan.profile import Profile, shard_length
from framework.plan.program import COMPUTE, IN_SLOTS, RELAYS, Action, Buffer, Role

_PIECE = 1 << 23  # parameters that a relay takes at once
_HIDDEN_STATES = frozenset((Role.INPUT, Role.INPUT_GRADIENT, Role.STORED_INPUT))


def size_of(buffer: Buffer, profile: Profile) -> int:
    """Returns the bytes that a buffer takes."""
    if buffer.role in _HIDDEN_STATES:
        return profile.layers[buffer.owner].input_bytes
    bundle = profile.bundles[buffer.owner]
    if buffer.role is Role.STAGING:
        return bundle.scratch_bytes or bundle.state_bytes_of(min(shard_length(bundle.shard, RELAYS), _PIECE))
    if buffer.role is Role.DECODED:
        return bundle.decoded_bytes
    if buffer.role is Role.ACCUMULATOR:
        return bundle.shard * bundle.shards * 4
    if buffer.role is Role.STORED_ACCUMULATOR:
        return bundle.shard * 4
    return bundle.weight_bytes if buffer.role in (Role.WEIGHTS, Role.PART) else bundle.shard_bytes


def assign_slots(turns: list[list[Action]], profile: Profile) -> tuple[list[Action], list[int], dict[Buffer, int]]:
    """Assigns slots, and returns the actions with their `frees`, the size of each slot, and each buffer's slot.

    A slot that a transfer frees rests for the whole next turn. So compute seldom waits for a download, and never for a
    send of its own turn, which could deadlock a loop of ranks.
    """
    listed = [(turn, action, _in_slots(action)) for turn, actions in enumerate(turns) for action in actions]
    last_use = {buffer: order for order, (*_, buffers) in enumerate(listed) for buffer in buffers}
    exact = {buffer: size_of(buffer, profile) for buffer in last_use}
    rounded = _size_classes(exact.values())
    # Relays are listed first but run throughout, so whoever took their slots would wait long.
    dying = {buffer: order for buffer, order in last_use.items() if buffer.role is not Role.STAGING}
    sizes: list[int] = []
    slot_of: dict[Buffer, int] = {}
    free: dict[int, deque[int]] = defaultdict(deque)  # slots, by size
    resting: deque[tuple[int, int]] = deque()  # the turn that freed a slot, and the slot
    actions = []
    for order, (turn, action, buffers) in enumerate(listed):
        while resting and resting[0][0] < turn - 1:
            slot = resting.popleft()[1]
            free[sizes[slot]].append(slot)
        frees: tuple[Buffer, ...] = ()
        for buffer in buffers:
            if buffer not in slot_of:
                size = rounded[exact[buffer]]
                if not free[size]:
                    free[size].append(len(sizes))
                    sizes.append(size)
                slot_of[buffer] = free[size].popleft()
            if dying.get(buffer) == order and buffer not in frees:
                frees += (buffer,)
        for buffer in frees:
            slot = slot_of[buffer]
            if action.lane == COMPUTE:
                free[sizes[slot]].append(slot)
            else:
                resting.append((turn, slot))
        actions.append(action.ordered(frees, action.waits) if frees else action)
    return actions, sizes, slot_of


def _in_slots(action: Action) -> list[Buffer]:
    return [buffer for buffer in action.reads + action.writes if buffer.role in IN_SLOTS]


def _size_classes(sizes: Iterable[int]) -> dict[int, int]:
    """Maps each size to that of its slots. Buffers share slots if the smaller wastes under a quarter of one."""
    classes: dict[int, int] = {}
    largest = 0
    for size in sorted(set(sizes), reverse=True):
        if not classes or size < 0.75 * largest:
            largest = size
        classes[size] = largest
    return classes
