"""Derives who waits for whom from what each action reads and writes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from framework.plan.program import Action, Buffer


def add_waits(actions: Sequence[Action], slot_of: Mapping[Buffer, int]) -> tuple[Action, ...]:
    """Returns the actions with the waits that keep conflicting ones in the order of the list.

    Only waits that no others imply are added, so every one of them is needed.
    """
    numbers = {lane: number for number, lane in enumerate(dict.fromkeys(action.lane for action in actions))}
    lanes = [numbers[action.lane] for action in actions]
    clocks: list[list[int]] = []  # per action, the last action of each lane that is sure to be done
    latest = [[-1] * len(numbers) for _ in numbers]  # the clock of each lane's last action
    result = []
    for index, (action, conflicts) in enumerate(zip(actions, _conflicts(actions, slot_of), strict=True)):
        clock = latest[lanes[index]].copy()
        clock[lanes[index]] = index
        waits = []
        for earlier in sorted(conflicts, reverse=True):
            if clock[lanes[earlier]] < earlier:
                waits.append(earlier)
                clock = list(map(max, clock, clocks[earlier]))
        clocks.append(clock)
        latest[lanes[index]] = clock
        result.append(action.ordered(action.frees, tuple(waits)) if waits else action)
    return tuple(result)


def _conflicts(actions: Sequence[Action], slot_of: Mapping[Buffer, int]) -> Iterator[set[int]]:
    """Yields, for each action, the earlier actions that it must follow.

    A read follows the last write of its memory. A write, or a freeing, also follows the reads since.
    """
    writer: dict[Buffer | int, int] = {}
    readers: dict[Buffer | int, list[int]] = defaultdict(list)
    for index, action in enumerate(actions):
        conflicts: set[int] = set()
        for buffer in action.writes + action.frees:
            place = slot_of.get(buffer, buffer)
            conflicts.add(writer.get(place, index))
            conflicts.update(readers.pop(place, ()))
            writer[place] = index
        for buffer in action.reads:
            place = slot_of.get(buffer, buffer)
            conflicts.add(writer.get(place, index))
            readers[place].append(index)
        conflicts.discard(index)
        yield conflicts
