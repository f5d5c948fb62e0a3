"""Sets a model against the memory that there is, before any weights load."""

import contextlib
import math
import socket
from collections.abc import Iterator

import torch

from framework.errors import HeadraceError, warn_once
from framework.model.batch import Limits
from framework.model.chain import Chain
from framework.ops.device import free_memory
from framework.plan.profile import BundleProfile, LayerProfile, Profile
from framework.runtime import machine
from framework.runtime.world import World
from framework.sizes import format_size

_HEADROOM = 1 << 30  # for NCCL's buffers and for kernels that load later, which torch's allocator does not see


def profile_of(chain: Chain, limits: Limits) -> Profile:
    """A layer's cost is its parameter count, as the matmuls' is. The stem only looks rows up."""
    bundles = [
        BundleProfile(b.layers, b.layout.count, b.layout.dtype.itemsize, b.layout.trainable) for b in chain.bundles
    ]
    layers = [LayerProfile(cost=0, input_bytes=0)]
    for layer, boundary in sorted(chain.structure.inputs.items()):
        size = limits.rows * limits.length * math.prod(boundary.features) * boundary.dtype.itemsize
        layers.append(LayerProfile(sum(bundle.count for bundle in bundles if layer in bundle.layers), size))
    return Profile(tuple(layers), tuple(bundles))


def device_budget(world: World, asked: int | None) -> int | None:
    free = free_memory(world.device)
    if free is None:
        return asked
    share = max(free // world.gpu_sharers - _HEADROOM, 0)
    if asked is not None and asked > share:
        warn_once(f"swap.gpu_memory is {format_size(asked)}, but only {format_size(share)} is free; using that.")
    return share if asked is None else min(asked, share)


def check_host_budget(world: World, need: int, asked: int | None) -> None:
    """The budget is per machine, and covers what the ranks' processes hold already."""
    reports = world.gather((socket.gethostname(), need, machine.used_host_memory(), machine.free_host_memory()))
    for host in dict.fromkeys(report[0] for report in reports):
        _, needs, held, free = zip(*(report for report in reports if report[0] == host), strict=True)
        total, possible = sum(needs) + sum(held), min(free) + sum(held)
        by_config = asked is not None and asked < possible
        supply = possible if asked is None else min(asked, possible)
        if total > supply:
            remedy = "Raise swap.host_memory" if by_config else "Free some memory, add machines"
            raise HeadraceError(
                f"The job needs {format_size(total)} of host memory on {host} ({format_size(sum(needs))} for the store "
                f"and {format_size(sum(held))} for the processes), but has {format_size(supply)}. "
                f"{remedy}, or train a smaller model."
            )


@contextlib.contextmanager
def explaining_out_of_memory(budget: int | None) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise HeadraceError(
            f"The GPU ran out of memory within its budget of {format_size(budget or 0)}. "
            "Lower train.micro_batch_size or data.seq_len, or raise swap.gpu_memory."
        ) from error
