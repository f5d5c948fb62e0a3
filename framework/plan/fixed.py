"""The swap policies that need no measurements."""

from collections.abc import Iterator
from dataclasses import replace

from framework.plan.placement import Placement, Request


def resident(request: Request) -> Iterator[Placement]:
    yield Placement(resident=frozenset(request.bundles))


def on_demand(request: Request) -> Iterator[Placement]:
    return _streamed(request, lookahead=0)


def prefetch(request: Request) -> Iterator[Placement]:
    yield from _streamed(request, lookahead=2)
    yield from _streamed(request, lookahead=1)


def direct(request: Request) -> Iterator[Placement]:
    tables = frozenset(bundle for bundle in request.bundles if request.profile.bundles[bundle].gathered)
    return (replace(placement, direct=tables) for placement in prefetch(request))


def _streamed(request: Request, lookahead: int) -> Iterator[Placement]:
    """The earliest inputs are offloaded first, since they wait longest."""
    for count in range(len(request.blocks) + 1):
        yield Placement(offloaded=frozenset(request.blocks[:count]), lookahead=lookahead)
