"""Keeps a profile's levels of saving up to date, as one after another turns from an estimate into a measurement.

Each level compiles graphs of its own, so it is measured only once a placement uses it.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from framework.distributed.world import World
from framework.plan.placement import Placement
from framework.plan.planner import Planner
from framework.plan.profile import Cost, LayerProfile, Passes, Profile
from framework.plan.saving import Saving
from framework.profiling.layer_profiler import LayerProfiler

_NEAR = 0.1  # how far an estimate of keeping may be off before the search is repeated


def has_room_to_keep(planner: Planner, device_budget: int | None) -> bool:
    """Whether the device holds, by estimate, all weights and fp32 gradients beside a micro-batch's activations."""
    profile = planner.profile
    if not device_budget or profile.pooled or not profile.layers[1].partial:
        return False
    weights = sum(bundle.weight_bytes + bundle.decoded_bytes for bundle in profile.bundles)
    gradients = sum(4 * bundle.count for bundle in profile.bundles if bundle.trainable)
    return weights + gradients + sum(layer.kept_bytes for layer in profile.layers) < device_budget


def scaled_like_head(estimated: Profile, measured: Profile, blocks: Sequence[int]) -> Profile:
    """Corrects the blocks' estimated times by as much as the head's turned out to be off."""
    layers = list(measured.layers)
    for block in blocks:
        slower = sum(measured.layers[-1].recomputing) / sum(estimated.layers[-1].recomputing)
        layers[block] = layers[block].scaled(slower)
    return replace(measured, layers=tuple(layers))


def unmeasured_levels(
    world: World, profiler: LayerProfiler, blocks: Sequence[int], placements: Sequence[Placement]
) -> list[Saving]:
    """Returns the levels of saving that some rank's placements use, and that it has not measured."""
    used = {(block, placement.saving(block)) for block in blocks for placement in placements}
    by_rank = world.gather([saving for block, saving in used if not profiler.has_measured(block, saving)])
    return [level for level in Saving if any(level in levels for levels in by_rank)]


def without_unmeasured_parts(profile: Profile, profiler: LayerProfiler, blocks: Sequence[int]) -> Profile:
    """Stops offering the partial levels that were not chosen at first, or a start might compile every one in turn."""
    layers = list(profile.layers)
    for block in blocks:
        partial = tuple(offer for offer in layers[block].partial if profiler.has_measured(block, offer[0]))
        layers[block] = replace(layers[block], partial=partial)
    return replace(profile, layers=tuple(layers))


def merged_profile(world: World, profile: Profile, measured: Sequence[int]) -> Profile:
    """Averages the ranks' measurements into one profile for all.

    Like layers stay exactly alike, so that noise does not break up a loop.
    """
    reports = world.gather({layer: profile.layers[layer] for layer in measured})

    def mean(costs: list[Cost]) -> Cost:
        passes = Passes(*map(statistics.fmean, zip(*(cost.passes for cost in costs), strict=True)))
        return Cost(passes, max(cost.kept_bytes for cost in costs))

    def merged(layer: int) -> LayerProfile:
        seen = [report[layer] for report in reports if layer in report]
        costs = {level: mean([report.cost(level) for report in seen]) for level in seen[0].costs}
        return replace(seen[0].with_costs(costs), decoding=statistics.fmean(report.decoding for report in seen))

    return replace(profile, layers=tuple(map(merged, range(len(profile.layers)))))


def costs_alike(guessed: Profile, measured: Profile, levels: Sequence[Saving]) -> bool:
    """Whether the guess was so near that a second search would not be worth its seconds."""
    return all(
        math.isclose(a.cost(level).kept_bytes, b.cost(level).kept_bytes, rel_tol=_NEAR)
        and math.isclose(sum(a.cost(level).passes), sum(b.cost(level).passes), rel_tol=_NEAR)
        for a, b in zip(guessed.layers, measured.layers, strict=True)
        for level in levels
    )
