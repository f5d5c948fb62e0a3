"""Puts plans and timelines into words."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from framework.model.batch import Limits
from framework.plan.timeline import Delay, Timeline
from framework.profiling.flops import Flops
from framework.profiling.planning import Planned
from framework.sizes import format_size

_NOTABLE = 0.05  # of a step


def describe_rank(planned: Planned, rank: int) -> Iterator[str]:
    profile, room, plan = planned.planner.profile, planned.rooms[rank], planned.plans[rank]
    placement, footprint = plan.training.placement, plan.footprint
    owners = planned.planner.owners
    layers = owners.layers_of(rank)
    bundles = set(profile.bundles_of(layers))
    blocks = set(profile.blocks_of(layers))
    trained = {bundle for bundle in bundles if profile.bundles[bundle].trainable}

    # A layer goes by its largest bundle, so that a norm does not speak for the head.
    main = {n: max(own, key=lambda b: profile.bundles[b].count) for n in layers if (own := profile.bundles_of([n]))}

    def of_bundles(groups: Mapping[str, Collection[int]]) -> str:
        return of_layers({how: [layer for layer in main if main[layer] in some] for how, some in groups.items()})

    def of_layers(groups: Mapping[str, Iterable[int]]) -> str:
        own = {how: sorted(some) for how, some in groups.items()}
        return "; ".join(f"{_ranges(some, profile.head)} {how}" for how, some in own.items() if some) or "none"

    budget = "" if room.budget is None else f" of {format_size(room.budget)}"
    parts = {
        "resident": footprint.resident,
        "slots": footprint.slots,
        "kept": footprint.kept,
        "workspace": room.workspace,
    }
    device, host = format_size(planned.device_bytes(rank)), format_size(footprint.host)
    who = f"Rank {rank}" if owners.replicas == 1 else f"Ranks {rank}-{rank + owners.replicas - 1}, each"
    yield f"{who}: {device}{budget} on the device, {host} on the host"
    yield "  device       " + ", ".join(f"{format_size(size)} {name}" for name, size in parts.items() if size)
    yield "  weights      " + of_bundles(
        {
            "resident": placement.resident,
            "read in place": placement.direct,
            "streamed once": placement.held - placement.direct - placement.resident,
            "streamed": bundles - placement.resident - placement.direct - placement.held,
        }
    )
    if counts := sorted({profile.bundles[bundle].shards for bundle in bundles} - {1}):
        alike = {count: [bundle for bundle in bundles if profile.bundles[bundle].shards == count] for count in counts}
        yield "  sharded      " + of_bundles({f"over {count} ranks": some for count, some in alike.items()})
    yield "  updates      " + of_bundles(
        {
            "on the device": trained & placement.resident,
            "relayed through the device": placement.relayed,
            "early on the CPU": placement.early,
            "on the CPU": trained - placement.resident - placement.relayed - placement.early,
        }
    )
    yield "  activations  " + of_layers(
        {
            "recomputed from inputs on the host": placement.offloaded,
            "recomputed": blocks - placement.offloaded - placement.kept,
            "kept" + (f", {placement.wave} micro-batch(es) at a time" if placement.wave else ""): placement.kept,
        }
    )
    if (rounds := planned.planner.rounds) > 1:
        size = planned.planner.micro_batches
        yield f"  gradients    summed on the host, to fit the batch: {rounds} rounds of {size} micro-batch(es)"


def lost_shares(timelines: Sequence[Timeline]) -> dict[Delay, float]:
    """As shares of the step, over all ranks. One that ends early waits for the pipeline."""
    seconds, shares = max(timeline.seconds for timeline in timelines), dict.fromkeys(Delay, 0.0)
    for timeline in timelines:
        lost = timeline.lost()
        lost[Delay.PIPELINE] += seconds - timeline.seconds
        for delay in Delay:
            shares[delay] += lost[delay] / seconds / len(timelines)
    return shares


def describe_losses(shares: Mapping[Delay, float]) -> str:
    return ", ".join(f"{share:.1%} to {delay}" for delay, share in shares.items())


def describe_forecast(planned: Planned, flops: Flops, limits: Limits, batch_size: int) -> Iterator[str]:
    assert planned.forecast is not None
    tokens = batch_size * limits.length
    seconds, shares = planned.step_seconds, lost_shares(planned.forecast)
    del shares[Delay.LAUNCHES]  # the layers' times include them
    tflops = flops.step(tokens, tokens * limits.length) / seconds / len(planned.plans) / 1e12
    speed = f"{tokens / seconds:,.0f} tokens/s, {tflops:.3g} model TFLOP/s on each rank"
    yield f"Predicted for full rows: {seconds:.3g} s a step, {speed}"
    yield f"  lost         {describe_losses(shares)}"
    worst = max(shares, key=lambda delay: shares[delay])
    delay = worst if shares[worst] > _NOTABLE else None
    yield f"  bottleneck   {delay or 'compute'}. What would lift it: {_remedies(planned, delay, limits.rows)}"


def _remedies(planned: Planned, delay: Delay | None, micro_batch_rows: int) -> str:
    """Those that the job has not taken already."""
    planner = planned.planner
    larger = "a larger train.batch_size" if planner.rounds == 1 else ""
    kept = {block for plan in planned.plans for block in plan.training.placement.kept}
    recomputes = len(kept) < planner.profile.head - 1
    smaller = "a smaller train.micro_batch_size" if micro_batch_rows > 1 else ""
    remedies = {
        Delay.UPDATES: ["more cores", "more GPU memory", larger, "" if planner.early else "train.update=early"],
        Delay.TRANSFERS: [larger, "more GPU memory", "a faster link"],
        Delay.PIPELINE: [larger, smaller, "a larger parallel.data"],
        None: ["more GPU memory, to recompute less" if recomputes else "", "more or faster GPUs"],
    }
    return "; ".join(filter(None, remedies[delay]))


def _ranges(some: Sequence[int], head: int) -> str:
    """Blocks count from 0, as in the model's own names."""
    runs = [list(run) for chosen, run in itertools.groupby(range(1, head), lambda layer: layer in some) if chosen]
    spans = [f"{run[0] - 1}" if len(run) == 1 else f"{run[0] - 1}-{run[-1] - 1}" for run in runs]
    count = sum(map(len, runs))
    named = f"{count} blocks" if len(spans) > 5 else f"block{'s' * (count > 1)} {','.join(spans)}"
    present = {"stem": 0 in some, named: count > 0, "head": head in some}
    return ", ".join(name for name in present if present[name])
