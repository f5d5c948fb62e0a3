"""Deals the layers out to the positions of a pipeline, by what they cost."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from framework.errors import HeadraceError, require
from framework.plan.ownership import Owners
from framework.plan.profile import Profile
from framework.plan.schedules import Schedule, ScheduleConfig
from framework.sizes import count_of

_SPREADS = (2, 3, 4, 6, 8, 12, 16, 24, 32)  # the numbers of positions that may share the head
_STATE_SHARE = 0.5  # of a device's memory: about what slots and temporaries leave for optimizer state
_WORTH_SPREADING = 2  # a spread stem costs memory too, so it must spare this many times the seconds of its transfers
_NEAR = 1.01  # a wider head costs memory on more ranks, so it must be faster by more than this


def choose_owners(
    profile: Profile,
    config: ScheduleConfig,
    depth: int,
    replicas: int,
    micro_batches: int,
    peer_rate: float = math.inf,
    state_room: float = math.inf,
    update_rate: float = 0.0,
) -> Owners:
    """Decides which positions run each layer: as the config says, or else so that their work is even.

    `state_room` is the device memory in which a rank might keep weights and optimizer state. `update_rate` is the
    bytes of state that a rank's CPU updates in a second, or 0 if that is unknown.
    """
    count, schedule = len(profile.layers), config.schedule
    layers = f"{count} layers (a stem, {count - 2} blocks and a head)"
    require(
        depth <= count,
        f"The pipeline has {depth} ranks, but the model has only {layers}. Use fewer ranks, or raise parallel.data.",
    )
    if config.owners is not None:
        given = Owners.of(config.owners, config.head_owners or (), replicas)
        require(
            len(config.owners) == count and set(itertools.chain(*given.positions)) == set(range(depth)),
            f"schedule.owners must give a position for each of the {layers}, and use every one from 0 to {depth - 1}",
        )
        require(
            len(given.positions[-1]) <= micro_batches,
            f"schedule.head_owners spreads the head over {len(given.positions[-1])} positions, but a pipeline has only "
            f"{count_of(micro_batches, 'micro-batch', 'micro-batches')} in a step. Lower train.micro_batch_size.",
        )
        return given
    costs = [sum(layer.recomputing) for layer in profile.layers]
    if schedule.one_stage:
        return Owners.of(_runs(costs, depth), replicas=replicas)

    # Blocks that keep their activations are cheaper beside the head, and it is not known yet whether they will.
    fills_bubbles = schedule.fills_bubbles and 1 < depth <= count - 2
    profiles = [profile, _as_if_kept(profile)] if fills_bubbles else [profile]

    def seconds(owners: Owners) -> float:
        """Estimates a step's time. Beyond a few for each position, more micro-batches only repeat the pattern."""
        few = min(micro_batches, 4 * depth)
        computing = fmean(_makespan(each, schedule, owners, few) for each in profiles) * micro_batches / few
        return computing + _shared_bytes(profile, owners) / peer_rate

    narrow, *spread = (_rings if fills_bubbles else _loops)(profile, costs, depth, micro_batches)
    times = {narrow: seconds(narrow)}
    for owners in spread:
        with contextlib.suppress(HeadraceError):  # a user's schedule need not know of spread heads
            times[owners] = seconds(owners)
    fastest = min(times.values())
    narrowest = next(owners for owners in times if times[owners] <= _NEAR * fastest)
    chosen = replace(narrowest, replicas=replicas)
    if fills_bubbles and _stem_holds_up_the_start(profile, chosen, state_room):
        shared = replace(chosen, positions=(chosen.positions[-1], *chosen.positions[1:]))
        spared = _trained_state(profile, [0]) * (1 - 1 / len(shared.positions[0])) / replicas
        sending = (_shared_bytes(profile, shared) - _shared_bytes(profile, chosen)) / peer_rate
        if not update_rate or spared > _WORTH_SPREADING * sending * update_rate:
            return shared
    return chosen


def _runs(costs: Sequence[float], depth: int) -> list[int]:
    """Returns each layer's position, for one run of layers at each. The costliest run is as cheap as can be."""
    ends = [0.0, *itertools.accumulate(costs)]
    # For each number of layers dealt so far: the costliest run, the sum of the runs' squared costs, which breaks
    # ties in favour of even runs, and the layers' positions.
    best: dict[int, tuple[float, float, list[int]]] = {0: (0.0, 0.0, [])}
    for position in range(depth):
        earlier, best = best, {}
        for (start, (most, squares, dealt)), end in itertools.product(earlier.items(), range(1, len(ends))):
            if start < end:
                cost = ends[end] - ends[start]
                score = max(most, cost), squares + cost**2
                if end not in best or score < best[end][:2]:
                    best[end] = *score, dealt + [position] * (end - start)
    return best[len(costs)][2]


def _loops(profile: Profile, costs: Sequence[float], depth: int, micro_batches: int) -> Iterator[Owners]:
    """Yields looped layouts, with the head on the least loaded position, then on the two least loaded, and so on.

    Each other layer goes to the position with the least work so far, so that like blocks go round in turn.
    """
    dealt, idlest = _dealt(costs[:-1], depth)
    # The stem costs next to nothing to run, and beside a tied head it needs no messages for the table.
    tied = any({0, profile.head} <= set(bundle.layers) for bundle in profile.bundles)
    if tied and dealt[0] in dealt[1:]:
        dealt[0] = idlest[0]
    for width in (1, *_SPREADS):
        if width <= min(depth, micro_batches):
            yield Owners.of([*dealt, idlest[0]], idlest[:width])


def _rings(profile: Profile, costs: Sequence[float], depth: int, micro_batches: int) -> Iterator[Owners]:
    """Yields layouts in which the blocks alone go round the positions, with the head on ever more of the least loaded.

    The last position waits longest for its first block, and is the first to be done. So a stem with a large table goes
    there, and adds up that table's gradients while the other positions finish.
    """
    dealt, idlest = _dealt(costs[1:-1], depth)
    tied = any({0, profile.head} <= set(bundle.layers) for bundle in profile.bundles)
    untied_stem = depth - 1 if _trained_state(profile, [0]) > _trained_state(profile, [1]) else 0
    short_of_a_block = depth - len(dealt) % depth
    for width in sorted({1, short_of_a_block, *_SPREADS}):
        if width <= min(depth, micro_batches):
            head = idlest[:width]
            yield Owners.of([max(head) if tied else untied_stem, *dealt, head[0]], head)


def _dealt(costs: Sequence[float], depth: int) -> tuple[list[int], list[int]]:
    """Gives each layer to the position with the least work so far. Also returns the positions, least loaded first."""
    loads = [(0.0, 0)] * depth  # each position's cost, and its number of layers
    dealt = []
    for cost in costs:
        position = loads.index(min(loads))
        dealt.append(position)
        load, layers = loads[position]
        loads[position] = load + cost, layers + 1
    return dealt, sorted(range(depth), key=loads.__getitem__)


def _stem_holds_up_the_start(profile: Profile, owners: Owners, state_room: float) -> bool:
    """Whether the stem is a large table that the CPU will update, which every position would wait for.

    Exact clipping lets no update start before the step ends. Cut into shards, this one runs on several ranks at once.
    """
    stem = _trained_state(profile, [0])
    only_tables = all(profile.bundles[bundle].gathered for bundle in profile.bundles_of([0]))
    state = (stem + _trained_state(profile, range(1, profile.head + 1)) / owners.depth) / owners.replicas
    is_spread = len(owners.positions[-1]) > 1
    return is_spread and only_tables and stem > _trained_state(profile, [1]) and state > _STATE_SHARE * state_room


def _trained_state(profile: Profile, layers: Iterable[int]) -> int:
    bundles = (profile.bundles[bundle] for bundle in profile.bundles_of(layers))
    return sum(bundle.state_bytes for bundle in bundles if bundle.trainable)


def _as_if_kept(profile: Profile) -> Profile:
    """Returns the profile with each block's passes taking the time that they do when it keeps its activations."""
    stem, *blocks, head = profile.layers
    return replace(profile, layers=(stem, *(replace(block, recomputing=block.keeping) for block in blocks), head))


def _shared_bytes(profile: Profile, owners: Owners) -> float:
    """What a rank sends in a step for the bundles that span positions: their weights, and their fp32 gradients."""
    shares = ((bundle, 1 - 1 / len(owners.holders(bundle.layers))) for bundle in profile.bundles)
    return sum(bundle.count * (bundle.itemsize + 4 * bundle.trainable) * share for bundle, share in shares)


def _makespan(profile: Profile, schedule: Schedule, owners: Owners, micro_batches: int) -> float:
    """Returns the seconds that a step would take if transfers and updates were free."""
    queues = [
        deque(
            (turn.forward, layer, micro)
            for turn in schedule.turns(owners, rank, micro_batches)
            for micro in turn.micro_batches
            for layer in turn.layers
        )
        for rank in owners.ranks
    ]
    clocks = [0.0] * len(queues)
    ready = {(True, 0, micro): 0.0 for micro in range(micro_batches)}
    while ready:
        for rank, queue in enumerate(queues):
            while queue and queue[0] in ready:
                forward, layer, micro = current = queue.popleft()
                passes = profile.layers[layer].recomputing
                onward = forward and layer != profile.head
                seconds = passes.forward if onward else passes.backward
                clocks[rank] = max(clocks[rank], ready.pop(current)) + seconds
                if onward or layer > 0:
                    ready[onward, layer + (1 if onward else -1), micro] = clocks[rank]
    return max(clocks)
