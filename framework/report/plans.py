"""Describes a plan for the console: where each rank's layers live, the predicted speed, and the bottleneck."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

from framework.model.batch import Limits
from framework.plan.placement import Placement
from framework.plan.profile import Profile
from framework.plan.timeline import Delay, lost_shares
from framework.profiling.flops import Flops
from framework.profiling.planning import Planned
from framework.report.batch_advice import is_faster_with, micro_batches_to_hide_uploads
from framework.sizes import count_of, format_size

_NOTABLE = 0.05  # the share of a step that a delay must take to be called the bottleneck
_MOST_RANGES = 5  # more ranges of blocks than this are only counted
DELAYS = {
    Delay.TRANSFERS: "transfers",
    Delay.UPDATES: "optimizer updates",
    Delay.PIPELINE: "pipeline bubbles",
    Delay.LAUNCHES: "Python overhead",
    Delay.DISK: "the disk",
}

Groups = Mapping[str, Collection[int]]  # a phrase, and the layers or bundles that it is true of


def describe_rank(planned: Planned, rank: int, *, on_gpu: bool = False, lora: bool = False) -> Iterator[str]:
    """Yields lines on one rank's memory, and on where its weights, updates and activations are.

    `on_gpu` and `lora` only choose words: "GPU" for "device", and "adapters" for "weights".
    """
    profile, owners = planned.planner.profile, planned.planner.owners
    placement = planned.plans[rank].training.placement
    layers = owners.layers_of(rank)
    device = "GPU" if on_gpu else "device"

    yield from _memory(planned, rank, device)
    topics = {
        "weights": _weights(profile, layers, placement, device),
        "packed": _packing(profile, layers),
        "sharded": _sharding(profile, layers),
        "optimizer": _updates(profile, layers, placement, device, "adapters" if lora else "weights"),
        "activations": _activations(profile, layers, placement),
    }
    for topic, groups in topics.items():
        phrases = [f"{phrase} ({_name_layers(some, profile.head)})" for phrase, some in groups.items() if some]
        if topic == "optimizer" and not phrases:
            phrases = ["has nothing to update, since this rank's layers are frozen"]
        for at, phrase in enumerate(phrases):
            yield _line("" if at else topic, phrase)
    if (rounds := planned.planner.rounds) > 1:
        size = count_of(planned.planner.micro_batches, "micro-batch", "micro-batches")
        cause = "to fit the batch" if planned.rooms[rank].spill_above is None else "to fit the batch or spare the disk"
        yield _line("gradients", f"accumulate in host memory, {cause}: {rounds} rounds of {size}")


def _line(topic: str, text: str) -> str:
    return f"  {topic:13}{text}"


def _memory(planned: Planned, rank: int, device: str) -> Iterator[str]:
    room, footprint = planned.rooms[rank], planned.plans[rank].footprint
    replicas = planned.planner.owners.replicas
    who = f"Rank {rank}" if replicas == 1 else f"Ranks {rank}-{rank + replicas - 1}, each"
    used = format_size(planned.device_bytes(rank))
    budget = "" if room.budget is None else f" of {format_size(room.budget)}"
    yield f"{who}: {used}{budget} on the {device}, {format_size(footprint.host)} offloaded to host memory"
    nccl = planned.nccl_bytes[rank] if planned.nccl_bytes else 0
    parts = {
        "weights and optimizer state": footprint.resident,
        "streaming buffers": footprint.slots,
        "activations": footprint.kept,
        "workspace": room.workspace - nccl,
        "for NCCL": nccl,
    }
    yield _line(device, ", ".join(f"{format_size(size)} {name}" for name, size in parts.items() if size))
    if room.spill_above is not None:
        on_disk = planned.disk_bytes(rank)
        use = f"{format_size(on_disk)} of frozen weights" if on_disk else "not needed for the model that trains"
        yield _line("disk", f"{use}; it reads {room.rates.disk / 1e9:.2g} GB/s" if room.rates else use)


def _weights(profile: Profile, layers: list[int], placement: Placement, device: str) -> Groups:
    bundles = set(profile.bundles_of(layers))
    streamed = bundles - placement.resident - placement.direct - placement.on_disk
    groups = {
        f"stay on the {device}": placement.resident,
        "are read in place from host memory": placement.direct,
        "stream from host memory, and stay for the backward pass": streamed & placement.held,
        "stream from host memory for each pass": streamed - placement.held,
        "stream from the disk": placement.on_disk,
    }
    return _by_layer(profile, layers, groups, among=bundles)


def _packing(profile: Profile, layers: list[int]) -> Groups:
    packed = [layer for layer in layers if any(profile.bundles[at].decoded_bytes for at in profile.bundles_of([layer]))]
    return {"until just before a pass": packed}


def _sharding(profile: Profile, layers: list[int]) -> Groups:
    bundles = profile.bundles_of(layers)
    counts = sorted({profile.bundles[bundle].shards for bundle in bundles} - {1})
    groups = {
        f"over {count} ranks": [bundle for bundle in bundles if profile.bundles[bundle].shards == count]
        for count in counts
    }
    return _by_layer(profile, layers, groups, among=bundles)


def _updates(profile: Profile, layers: list[int], placement: Placement, device: str, what: str) -> Groups:
    trained = {bundle for bundle in profile.bundles_of(layers) if profile.bundles[bundle].trainable}
    groups = {
        f"{what} update on the {device}": placement.resident,
        f"{what} update on the {device}, with state streamed from host memory": placement.relayed,
        f"{what} update in a copy on the {device}, and on the CPU after the forward pass": placement.previewed,
        f"{what} update on the CPU, and their moments after the forward pass": placement.deferred,
        f"{what} update on the CPU, during the backward pass": placement.early,
    }
    groups[f"{what} update on the CPU"] = frozenset(trained).difference(*groups.values())
    # Only trained bundles count here. Under LoRA, a block's largest bundle is its frozen base.
    return _by_layer(profile, layers, groups, among=trained)


def _activations(profile: Profile, layers: list[int], placement: Placement) -> Groups:
    blocks = set(profile.blocks_of(layers))
    waves = f", for {count_of(placement.wave, 'micro-batch', 'micro-batches')} at a time" if placement.wave else ""
    return {
        "are recomputed from inputs offloaded to host memory": placement.offloaded,
        "are recomputed": blocks - placement.offloaded - placement.kept,
        f"are kept only from attention and narrow matmuls{waves}": placement.kept_narrow,
        f"are kept only from attention and matmuls{waves}": placement.kept_matmuls,
        f"are kept{waves}": placement.kept - placement.kept_narrow - placement.kept_matmuls,
    }


def _by_layer(profile: Profile, layers: Iterable[int], groups: Groups, among: Collection[int]) -> Groups:
    """Turns groups of bundles into groups of layers.

    A layer goes with the largest of its bundles that are `among` those given, so a norm does not speak for the head.
    """
    largest = {}
    for layer in layers:
        if own := [bundle for bundle in profile.bundles_of([layer]) if bundle in among]:
            largest[layer] = max(own, key=lambda bundle: profile.bundles[bundle].count)
    return {phrase: [layer for layer in largest if largest[layer] in some] for phrase, some in groups.items()}


def describe_losses(shares: Mapping[Delay, float]) -> str:
    """Words the shares of a step that compute lost, as in "0.3% to transfers, 0.2% to optimizer updates"."""
    return ", ".join(f"{share:.1%} to {DELAYS[delay]}" for delay, share in shares.items())


def describe_forecast(
    planned: Planned,
    flops: Flops,
    limits: Limits,
    batch_size: int,
    group_size: int = 1,
    other_passes: Mapping[str, float] | None = None,
) -> Iterator[str]:
    """Yields lines on the predicted speed, the bottleneck and its remedies, for rows that all have the full length.

    `batch_size` counts groups of `group_size` rows. `other_passes` are the seconds that the objective adds, by purpose.
    """
    assert planned.forecast is not None
    tokens = batch_size * group_size * limits.length
    other_passes = other_passes or {}
    seconds, shares = planned.step_seconds + sum(other_passes.values()), lost_shares(planned.forecast)
    del shares[Delay.LAUNCHES]  # the layers' times include them
    step_flops = flops.step(tokens, tokens * limits.length)
    tflops = step_flops / seconds / len(planned.plans) / 1e12
    speed = f"{tokens / seconds:,.0f} tokens/s ({tflops:.3g} model TFLOP/s on each rank)"
    yield f"Predicted for full rows: {seconds:.3g} s a step, {speed}"
    if other_passes:
        parts = ", ".join(f"{some:.3g} s for {purpose}" for purpose, some in other_passes.items())
        yield _line("other passes", f"take {parts}. The lines below are about the rest of the step")
    yield _line("time lost", describe_losses(shares))
    worst = max(shares, key=lambda delay: shares[delay])
    delay = worst if shares[worst] > _NOTABLE else None
    bottleneck = DELAYS[delay] if delay else "compute"
    yield _line("bottleneck", f"{bottleneck}. To go faster: {_remedies(planned, delay, limits.rows // group_size)}")
    if delay in (Delay.TRANSFERS, Delay.DISK) and planned.planner.rounds == 1:
        micro_batches = micro_batches_to_hide_uploads(planned) or 0
        hiding = micro_batches * limits.rows * planned.planner.owners.replicas // group_size
        factor = micro_batches / planned.planner.micro_batches
        if hiding > batch_size and (delay is Delay.TRANSFERS or is_faster_with(planned, factor)):
            what = "the disk" if delay is Delay.DISK else "the weights' uploads"
            yield _line("", f"a train.batch_size of about {hiding} would hide {what} behind compute")


def _remedies(planned: Planned, delay: Delay | None, micro_batch_rows: int) -> str:
    """Lists what would shorten that delay, or compute itself for None. Options that are in use are left out."""
    planner = planned.planner
    larger = "a larger train.batch_size" if planner.rounds == 1 else ""
    placements = [plan.training.placement for plan in planned.plans]
    kept = {block for placement in placements for block in placement.kept - placement.kept_narrow}
    recomputes = len(kept) < planner.profile.head - 1
    smaller = "a smaller train.micro_batch_size" if micro_batch_rows > 1 else ""
    may_be_early = not planner.early and not any(bundle.matrices for bundle in planner.profile.bundles)  # Muon's
    batch_for_disk = _batch_for_disk(planned, larger, smaller) if delay is Delay.DISK else []
    remedies = {
        Delay.UPDATES: ["more CPU cores", "more GPU memory", larger, "train.update=early" * may_be_early],
        Delay.TRANSFERS: [larger, "more GPU memory", "a faster PCIe link"],
        Delay.DISK: [*batch_for_disk, "more host memory", "a faster disk"],
        Delay.PIPELINE: [larger, smaller, "a larger parallel.data"],
        None: ["more GPU memory, to recompute less" if recomputes else "", "more or faster GPUs"],
    }
    return "; ".join(filter(None, remedies[delay]))


def _batch_for_disk(planned: Planned, larger_batch: str, smaller_micro_batch: str) -> list[str]:
    """Returns the changes of batch that would shorten the wait for the disk. An empty phrase is not an option."""
    planner, advice = planned.planner, []
    if is_faster_with(planned, 2):
        advice.append(larger_batch)
    lower = "a smaller train.batch_size" if planner.rounds == 1 else smaller_micro_batch * (planner.micro_batches == 1)
    if lower and is_faster_with(planned, 1 / 2):
        advice.append(f"{lower}, whose saved inputs leave more memory to the weights")
    return advice


def _name_layers(layers: Collection[int], head: int) -> str:
    """Names layers as in "embedding, blocks 0-3,7, head". Blocks count from 0, as in the model's own names."""
    blocks = [layer - 1 for layer in range(1, head) if layer in layers]
    # Consecutive numbers have the same distance from their place in the list.
    runs = [[block for _, block in run] for _, run in itertools.groupby(enumerate(blocks), lambda at: at[1] - at[0])]
    ranges = [f"{run[0]}" if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    names = ["embedding"] if 0 in layers else []
    if len(ranges) > _MOST_RANGES:
        names.append(f"{len(blocks)} blocks")
    elif blocks:
        names.append(f"{'blocks' if len(blocks) > 1 else 'block'} {','.join(ranges)}")
    if head in layers:
        names.append("head")
    return ", ".join(names)
