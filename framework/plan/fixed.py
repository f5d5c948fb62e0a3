"""The swap policies that need no measurements."""

import bisect
from collections.abc import Iterator
from dataclasses import replace

from framework.plan.placement import Placement, Policy, Request


def resident(request: Request) -> Iterator[Placement]:
    """Where ranks shard a bundle, its gathered weights stay for the backward pass if there is room."""
    everything = frozenset(request.bundles)
    yield Placement(resident=everything, held=everything, lookahead=2)
    yield Placement(resident=everything, lookahead=2)


def on_demand(request: Request) -> Iterator[Placement]:
    return _streamed(request, lookahead=0)


def prefetch(request: Request) -> Iterator[Placement]:
    yield from _streamed(request, lookahead=2)
    yield from _streamed(request, lookahead=1)


def direct(request: Request) -> Iterator[Placement]:
    tables = frozenset(bundle for bundle in request.bundles if request.profile.bundles[bundle].readable_in_place)
    yield from _streamed(request, lookahead=2, direct=tables)
    yield from _streamed(request, lookahead=1, direct=tables)


def most_frugal(policy: Policy, request: Request) -> Placement:
    """The last that it offers, found without laying any out."""
    return list(policy(replace(request, spare=lambda placement: 0)))[-1]


def _streamed(request: Request, lookahead: int, direct: frozenset[int] = frozenset()) -> Iterator[Placement]:
    """Offloads no inputs, the fewest that fit, then all. The earliest go first, since they wait longest."""

    def offloading(count: int) -> Placement:
        return Placement(direct=direct, offloaded=frozenset(request.blocks[:count]), lookahead=lookahead)

    most = len(request.blocks)
    yield offloading(0)
    if not request.fits(offloading(0)):
        yield offloading(bisect.bisect_left(range(most), True, key=lambda count: request.fits(offloading(count))))
    yield offloading(most)
