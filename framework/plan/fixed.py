"""The swap policies that need no measurements. Each offers its placements from fastest to most frugal."""

import bisect
from collections.abc import Iterator
from dataclasses import replace

from framework.plan.placement import Placement, Policy, Request


def resident(request: Request) -> Iterator[Placement]:
    """Keeps all weights and optimizer state on the device.

    Where ranks shard a bundle, its gathered weights stay for the backward pass if there is room.
    """
    everything = frozenset(request.bundles)
    yield Placement(resident=everything, held=everything, lookahead=2)
    yield Placement(resident=everything, lookahead=2)


def on_demand(request: Request) -> Iterator[Placement]:
    """Uploads each layer's weights when it is about to run, with no overlap."""
    return _streamed(request, lookahead=0)


def prefetch(request: Request) -> Iterator[Placement]:
    """Uploads weights two turns ahead of their use, or one if memory is short."""
    yield from _streamed(request, lookahead=2)
    yield from _streamed(request, lookahead=1)


def direct(request: Request) -> Iterator[Placement]:
    """Prefetches, except that kernels read embedding tables in place from host memory."""
    tables = frozenset(bundle for bundle in request.bundles if request.profile.bundles[bundle].readable_in_place)
    yield from _streamed(request, lookahead=2, direct=tables)
    yield from _streamed(request, lookahead=1, direct=tables)


def most_frugal(policy: Policy, request: Request) -> Placement:
    """Returns the last placement that the policy offers, without building a program for any."""
    return list(policy(replace(request, spare=lambda placement: 0)))[-1]


def _streamed(request: Request, lookahead: int, direct: frozenset[int] = frozenset()) -> Iterator[Placement]:
    """Offloads no inputs, the fewest that fit, then all. The earliest go first, since they wait longest."""

    def offloading(count: int) -> Placement:
        return Placement(direct=direct, offloaded=frozenset(request.blocks[:count]), lookahead=lookahead)

    most = len(request.blocks)
    yield offloading(0)
    if not request.fits(offloading(0)):
        fewest = bisect.bisect_left(range(most), True, key=lambda count: request.fits(offloading(count)))
        yield offloading(fewest)
    yield offloading(most)
