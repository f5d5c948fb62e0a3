"""Works out what another batch size would do for a plan that waits for its weights."""

import math

from framework.plan.passes.spilling import bytes_spared, spillable
from framework.plan.rounds import MOST_IN_A_ROUND
from framework.profiling.planning import Planned

_NOTABLE = 0.15  # the share of a forward pass that another batch must save, to be advised


def micro_batches_to_hide_uploads(planned: Planned) -> int | None:
    """Returns how many micro-batches a step needs for every rank's forward passes to outlast its uploads of weights.

    That includes their reads from the disk. It is None if no number would do, since saved inputs send weights to the
    disk too, and must themselves fit in memory.
    """
    ranks = planned.planner.owners.first_replica
    for count in range(1, MOST_IN_A_ROUND + 1):
        if all(_fetching(planned, rank, count) <= _computing(planned, rank) for rank in ranks):
            return count
    return None


def is_faster_with(planned: Planned, factor: float) -> bool:
    """Whether a round of `factor` times the rows would wait notably less for its weights.

    More rows share each read, but their saved inputs send more weights to the disk.
    """
    ranks, now = planned.planner.owners.first_replica, planned.planner.micro_batches

    def seconds(count: float) -> float:
        return max(max(_fetching(planned, rank, count), _computing(planned, rank)) for rank in ranks)

    return seconds(factor * now) < (1 - _NOTABLE) * seconds(now)


def _computing(planned: Planned, rank: int) -> float:
    """Returns the seconds of a micro-batch's forward pass through the rank's blocks."""
    profile = planned.planner.profile
    blocks = profile.blocks_of(planned.planner.owners.layers_of(rank))
    return sum(profile.layers[block].recomputing.forward for block in blocks)


def _fetching(planned: Planned, rank: int, count: float) -> float:
    """Returns each of `count` micro-batches' share of the seconds that the blocks' weights take to arrive."""
    profile, rates = planned.planner.profile, planned.rooms[rank].rates
    if not rates or not _computing(planned, rank):
        return 0
    blocks = profile.blocks_of(planned.planner.owners.layers_of(rank))
    streamed = set(profile.bundles_of(blocks)) - planned.plans[rank].training.placement.resident
    uploading = sum(profile.bundles[bundle].shard_bytes for bundle in streamed) / (rates.upload * rates.busy_link)
    read = _read_in_a_pass(planned, rank, count)
    return max(uploading, read and read / rates.disk) / count


def _read_in_a_pass(planned: Planned, rank: int, count: float) -> float:
    """Returns the bytes that a pass would read with `count` micro-batches, or infinity if they do not fit."""
    room, plan, profile = planned.rooms[rank], planned.plans[rank], planned.planner.profile
    if room.spill_above is None:
        return 0
    placement = plan.training.placement
    streamed = set(spillable(profile, planned.planner.owners.layers_of(rank))) - placement.resident
    most = bytes_spared(profile, streamed)
    need = (
        room.host_need(plan.footprint) + bytes_spared(profile, placement.on_disk) + _more_inputs(planned, rank, count)
    )
    if room.host is not None and need - most > room.host:
        return math.inf
    return min(max(need - room.spill_above, 0), most)


def _more_inputs(planned: Planned, rank: int, count: float) -> float:
    """Returns how much more host memory the saved inputs of `count` micro-batches take: none while the GPU has room."""
    planner, budget = planned.planner, planned.rooms[rank].budget
    layers = planner.profile.layers
    each = sum(layers[block].input_bytes for block in planner.profile.blocks_of(planner.owners.layers_of(rank)))
    more = (count - planner.micro_batches) * each
    if offloaded := planned.plans[rank].training.placement.offloaded:
        return max(more, -planner.micro_batches * sum(layers[block].input_bytes for block in offloaded))
    return 0 if budget is None or planned.device_bytes(rank) + more <= budget else count * each
