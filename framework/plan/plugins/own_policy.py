"""Checks a user's own policy against the rules that the passes take for granted."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any

from framework.errors import HeadraceError, require
from framework.plan.placement import MOST_PARTS, Placement, Policy, Request
from framework.plan.plugins.plugin import blaming, require_takes

_OF_BUNDLES = ("resident", "direct", "held", "relayed", "previewed", "deferred", "early")
_OF_BLOCKS = ("kept", "offloaded", "kept_matmuls", "kept_narrow")
_EXCLUSIVE = (
    *itertools.combinations(("resident", "relayed", "previewed", "deferred"), 2),
    ("resident", "direct"),
    ("previewed", "direct"),
    ("kept", "offloaded"),
    ("kept_matmuls", "kept_narrow"),
)


def checked_policy(name: str, policy: Policy) -> Policy:
    """Wraps a user's policy, so that each placement that it offers or asks about is checked first."""
    with blaming("swap", name):
        require_takes(policy, "request")
    return functools.partial(_offers, name, policy)


def _offers(name: str, policy: Policy, request: Request) -> Iterator[Placement]:
    def checking(question: Callable[[Placement], Any]) -> Callable[[Placement], Any]:
        return lambda placement: question(checked_placement(placement, request))

    spare, host_excess, seconds = map(checking, (request.spare, request.host_excess, request.seconds))
    with blaming("swap", name):
        offers = policy(replace(request, spare=spare, host_excess=host_excess, seconds=seconds))
        count = 0
        require(isinstance(offers, Iterable), f"it must yield placements, but returned {offers!r:.60}")
        for offer in offers:
            count += 1
            yield checked_placement(offer, request)
        require(count, f"it yields no placement for layers {request.layers}")


def checked_placement(offer: object, request: Request) -> Placement:
    """Validates an offer, and returns it with frozen sets and plain integers, since placements are hashed and saved."""
    if not isinstance(offer, Placement):
        raise HeadraceError(f"it gave {offer!r:.60}, which is not a Placement")
    values: dict[str, Any] = {
        **{key: _checked_indexes(offer, key, request.bundles, "bundles") for key in _OF_BUNDLES},
        **{key: _checked_indexes(offer, key, request.blocks, "blocks") for key in _OF_BLOCKS},
        "lookahead": _checked_count(offer, "lookahead", 0),
        "parts": _checked_count(offer, "parts", 1, MOST_PARTS),
        "wave": None if offer.wave is None else _checked_count(offer, "wave", 1),
        "wave_start": _checked_count(offer, "wave_start", 0, request.profile.head),
    }
    for one, other in _EXCLUSIVE:
        both = sorted(values[one] & values[other])
        require(not both, f"{both} cannot be both {one} and {other}")
    require(not offer.on_disk, "on_disk must be empty, since the planner chooses it from swap.host_memory")
    placement = Placement(**values)
    _require_sound(placement, request)
    return placement


def _checked_indexes(placement: Placement, key: str, known: list[int], what: str) -> frozenset[int]:
    given = getattr(placement, key)
    require(isinstance(given, Iterable), f"{key} is {given!r:.60}, but must be a set of {what}")
    given = list(given)
    unknown = [index for index in given if not isinstance(index, Integral) or index not in known]
    if unknown:
        raise HeadraceError(f"{key} names {unknown!r:.60}, but this rank's {what} are {sorted(known)}")
    return frozenset(map(int, given))


def _checked_count(placement: Placement, key: str, least: int, most: int | None = None) -> int:
    value = getattr(placement, key)
    limits = f"of {least} or more" if most is None else f"from {least} to {most}"
    fits = isinstance(value, Integral) and least <= int(value) and (most is None or int(value) <= most)
    require(fits, f"{key} is {value!r:.60}, but must be a whole number {limits}")
    return int(value)


def _require_sound(placement: Placement, request: Request) -> None:
    """Refuses a placement whose choices are well formed, but cannot run for this model and layout."""
    bundles = request.profile.bundles
    require(not placement.early, "early must be empty, since train.update decides it")
    not_kept = sorted((placement.kept_matmuls | placement.kept_narrow) - placement.kept)
    require(not not_kept, f"blocks {not_kept} save a part of their activations, so they must be in kept too")
    unreadable = sorted(bundle for bundle in placement.direct if not bundles[bundle].readable_in_place)
    require(
        not unreadable,
        f"direct names bundles {unreadable}, which cannot be read in place. Only an untied embedding on one rank can.",
    )
    for key in ("relayed", "previewed", "deferred"):
        frozen = sorted(bundle for bundle in getattr(placement, key) if not bundles[bundle].trainable)
        require(not frozen, f"{key} names bundles {frozen}, which are frozen and have no update")
    muons = sorted(bundle for bundle in placement.previewed if bundles[bundle].matrices)
    require(not muons, f"previewed names bundles {muons}, which are Muon's, so the CPU cannot update them")
    others = sorted(bundle for bundle in placement.deferred if not bundles[bundle].has_full_moments)
    require(not others, f"deferred names bundles {others}, but needs AdamW's full state, with fp32 or bf16 weights")
    # Shards of a resident bundle are still gathered into a slot.
    staying = placement.held | {bundle for bundle in placement.resident if bundles[bundle].shards == 1}
    moving = sorted(set(request.profile.bundles_of(placement.kept)) - staying)
    require(
        not moving,
        f"kept blocks need their weights to stay in place, but bundles {moving} are not held. "
        "Give held=request.profile.bundles_of(kept).",
    )
    require(
        placement.wave is None or request.allows_waves,
        "waves cannot run in a pipeline, in one stage or with a router loss. Ask request.allows_waves.",
    )
