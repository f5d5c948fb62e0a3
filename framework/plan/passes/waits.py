"""Derives who waits for whom from what each action reads and writes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from framework.plan.program import Action, Buffer, Lane


def add_waits(actions: Sequence[Action], slot_of: Mapping[Buffer, int]) -> tuple[Action, ...]:
    """Returns the actions with the waits that keep conflicting ones in the order of the list.

    Only waits that no others imply are added, so every one of them is needed.
    """
    clocks: list[dict[Lane, int]] = []  # per action, the last action of each lane that is sure to be done
    latest: dict[Lane, dict[Lane, int]] = {}
    result = []
    for index, (action, conflicts) in enumerate(zip(actions, _conflicts(actions, slot_of), strict=True)):
        clock = {**latest.get(action.lane, {}), action.lane: index}
        waits = []
        for earlier in sorted(conflicts, reverse=True):
            if clock.get(actions[earlier].lane, -1) < earlier:
                waits.append(earlier)
                for lane, done in clocks[earlier].items():
                    clock[lane] = max(clock.get(lane, -1), done)
        clocks.append(clock)
        latest[action.lane] = clock
        result.append(replace(action, waits=tuple(waits)) if waits else action)
    return tuple(result)


def _conflicts(actions: Sequence[Action], slot_of: Mapping[Buffer, int]) -> Iterator[set[int]]:
    """Yields, for each action, the earlier actions that it must follow.

    A read follows the last write of its memory. A write, or a freeing, also follows the reads since.
    """
    writer: dict[Buffer | int, int] = {}
    readers: dict[Buffer | int, list[int]] = defaultdict(list)
    for index, action in enumerate(actions):
        written = {slot_of.get(buffer, buffer) for buffer in action.writes + action.frees}
        read = {slot_of.get(buffer, buffer) for buffer in action.reads} - written
        conflicts = {writer[place] for place in read | written if place in writer}
        for place in written:
            conflicts.update(readers.pop(place, ()))
            writer[place] = index
        for place in read:
            readers[place].append(index)
        yield conflicts
