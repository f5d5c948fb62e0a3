"""Works out what another batch size would do for a plan that waits for its weights."""

import math

from framework.plan.passes.spilling import bytes_spared
from framework.profiling.planning import Planned


def micro_batches_to_hide_uploads(planned: Planned) -> int | None:
    """Returns how many micro-batches a step needs for every rank's forward passes to outlast its uploads of weights.

    That includes their reads from the disk. It is None if no number would do, since a micro-batch's saved inputs
    send more weights to the disk than can be read while it computes.
    """
    planner, counts = planned.planner, [1.0]
    profile = planner.profile
    for rank in planner.owners.first_replica:
        rates, placement = planned.rooms[rank].rates, planned.plans[rank].training.placement
        blocks = profile.blocks_of(planner.owners.layers_of(rank))
        forward = sum(profile.layers[block].recomputing.forward for block in blocks)
        if not rates or not forward:
            continue
        streamed = set(profile.bundles_of(blocks)) - placement.resident
        size = sum(profile.bundles[bundle].shard_bytes for bundle in streamed)
        counts.append(size / (rates.upload * rates.busy_link) / forward)
        if placement.on_disk:
            gain = rates.disk * forward - _input_bytes(planned, rank)
            if gain <= 0:
                return None
            counts.append(_on_disk_for_any_batch(planned, rank) / gain)
    return math.ceil(max(counts))


def spills_only_for_inputs(planned: Planned) -> bool:
    """Whether the weights would all fit in memory but for the saved inputs. A smaller batch is then the faster."""
    return all(_on_disk_for_any_batch(planned, rank) <= 0 for rank in planned.planner.owners.first_replica)


def _on_disk_for_any_batch(planned: Planned, rank: int) -> int:
    """Returns the bytes that a pass would read with no saved inputs. What the buffers still hold is not read again."""
    read = bytes_spared(planned.planner.profile, planned.plans[rank].training.placement.on_disk)
    return read - planned.planner.micro_batches * _input_bytes(planned, rank)


def _input_bytes(planned: Planned, rank: int) -> int:
    """Returns the bytes that a micro-batch's saved inputs take from the weights: none while the GPU has room."""
    if not planned.plans[rank].training.placement.offloaded:
        return 0
    profile = planned.planner.profile
    blocks = profile.blocks_of(planned.planner.owners.layers_of(rank))
    return sum(profile.layers[block].input_bytes for block in blocks)
