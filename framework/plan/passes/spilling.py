"""Chooses the frozen weights that stay on disk, and adds their reads to a program.

A read fills one of a few pinned buffers, from which the upload takes it. The disk has a lane of its own, which waits
only for a buffer to be free, and so runs ahead. The bundles take the buffers in turn, here A, B and A again:

    disk     r2→A r4→B  r6→A                    r2→A
    upload   w1  w2  w3  w4  w5  w6      w5  w4  w3  w2  w1
    compute      F1  F2  F3  F4  F5  F6  B6  B5  B4  B3  B2  B1

What a buffer holds already is not read again. That spares the first reads of the backward pass, and of the next step.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from framework.plan.profile import Profile
from framework.plan.program import DISK, Action, Buffer, Kind, Program, Role

_MOST_BUFFERS = 3


def spillable(profile: Profile, layers: Iterable[int]) -> list[int]:
    """Returns the bundles that may stay on disk, in the order of use: each block's largest frozen one."""
    found = []
    for block in profile.blocks_of(layers):
        own = [bundle for bundle in profile.bundles_of([block]) if profile.bundles[bundle].layers == (block,)]
        if frozen := [bundle for bundle in own if not profile.bundles[bundle].trainable]:
            found.append(max(frozen, key=lambda bundle: profile.bundles[bundle].shard_bytes))
    return found


def bytes_spared(profile: Profile, on_disk: Iterable[int]) -> int:
    """Returns the host memory that is saved by having these bundles on disk: their size, less that of the buffers."""
    buffer_of = _buffers(profile, on_disk)
    buffers = sum(profile.bundles[buffer.owner].shard_bytes for buffer in set(buffer_of.values()))
    return sum(profile.bundles[bundle].shard_bytes for bundle in buffer_of) - buffers


def fewest_to_spill(profile: Profile, candidates: Sequence[int], excess: int) -> frozenset[int]:
    """Returns the fewest candidates that spare `excess` bytes, or all of them if no fewer do.

    They lie evenly among the others, so that the disk reads ahead while those run.
    """
    for count in range(len(candidates)):
        chosen = frozenset(candidates[at * len(candidates) // count] for at in range(count))
        if bytes_spared(profile, chosen) >= excess:
            return chosen
    return frozenset(candidates)


def with_reads(program: Program, profile: Profile, on_disk: frozenset[int]) -> Program:
    """Returns the program with these bundles on disk. It must have no waits yet."""
    if not on_disk:
        return program
    buffer_of = _buffers(profile, on_disk)
    holds: dict[Buffer, int] = {}
    actions = []
    for action in program.actions:
        if action.kind is Kind.FETCH and action.index in on_disk:
            buffer = buffer_of[action.index]
            if holds.get(buffer) != action.index:
                holds[buffer] = action.index
                actions.append(Action(Kind.READ, DISK, action.index, reads=action.reads, writes=(buffer,)))
            action = replace(action, reads=(buffer,))
        actions.append(action)
    return replace(program, placement=replace(program.placement, on_disk=on_disk), actions=tuple(actions))


def needless_reads(program: Program) -> set[int]:
    """Returns where the reads are that have nothing to do when the program repeats, since it left their bytes there."""
    reads = {index: action for index, action in enumerate(program.actions) if action.kind is Kind.READ}
    left = {action.writes[0]: action.index for action in reads.values()}
    return {index for index, action in reads.items() if left.pop(action.writes[0], None) == action.index}


def _buffers(profile: Profile, on_disk: Iterable[int]) -> dict[int, Buffer]:
    """Gives each bundle its buffer, which goes by the name of the largest that uses it."""
    bundles = sorted(on_disk)
    count = min(_MOST_BUFFERS, max(len(bundles) // 2, 1))  # or the buffers would take most of what is saved
    buffer_of: dict[int, Buffer] = {}
    for sharing in filter(None, (bundles[first::count] for first in range(count))):
        largest = max(sharing, key=lambda bundle: profile.bundles[bundle].shard_bytes)
        buffer_of |= dict.fromkeys(sharing, Buffer(Role.STAGED_WEIGHTS, largest))
    return buffer_of
