"""The swap policy for a model that only generates: it keeps on the device as many weights as fit."""

import bisect
from collections.abc import Iterator

from framework.plan import fixed
from framework.plan.placement import Placement, Request

_CACHE_SHARE = 1 / 8  # of the device's room, which is left for the key-value cache
_MOST_FOR_CACHE = 4 << 30


def for_generation(request: Request) -> Iterator[Placement]:
    """Offers the placement with the most resident weights that leaves room for a cache, and then frugal ones."""
    bundles = request.profile.bundles
    # A token needs one row of an embedding, which is read in place.
    tables = frozenset(bundle for bundle in request.bundles if bundles[bundle].readable_in_place)
    # The largest come first, so that a head does not need a slot of its size.
    order = sorted(set(request.bundles) - tables, key=lambda bundle: (-bundles[bundle].state_bytes, _spread(bundle)))
    for_cache = min(_CACHE_SHARE * request.room, _MOST_FOR_CACHE)

    def placed(count: int) -> Placement:
        return Placement(resident=frozenset(order[:count]), direct=tables, lookahead=1)

    def is_too_many(count: int) -> bool:
        return request.spare(placed(count)) < for_cache

    if not is_too_many(len(order)):  # which needs no slots, and so may fit where fewer do not
        yield placed(len(order))
    elif count := bisect.bisect_left(range(len(order)), True, key=is_too_many):
        yield placed(count - 1)
    yield from fixed.direct(request)
    yield from fixed.on_demand(request)


def _spread(index: int) -> str:
    """Orders indexes by their reversed bits. Any first few then lie evenly, and the link works ahead during each."""
    return f"{index:016b}"[::-1]
