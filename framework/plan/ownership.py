"""Which rank owns each layer."""

from collections.abc import Sequence

from framework.errors import require
from framework.plan.profile import Profile

Owners = tuple[int, ...]


def choose_owners(profile: Profile, ranks: int, chosen: Sequence[int] | None = None) -> Owners:
    count = len(profile.layers)
    require(
        ranks <= count,
        f"There are {ranks} ranks, but the model has only {count} layers (a stem, {count - 2} blocks and a head). "
        f"Use at most {count} ranks.",
    )
    if chosen is None:
        return _keep_ties_together(profile, _deal(profile, ranks))
    require(
        len(chosen) == count and set(chosen) == set(range(ranks)),
        f"schedule.owners must give a rank for each of the {count} layers (a stem, {count - 2} blocks and a head), "
        f"and use every rank from 0 to {ranks - 1}",
    )
    return tuple(chosen)


def layers_of(owners: Owners, rank: int) -> list[int]:
    return [layer for layer, owner in enumerate(owners) if owner == rank]


def holders(profile: Profile, owners: Owners, bundle: int) -> tuple[int, ...]:
    """The ranks that have a copy of the bundle."""
    return tuple(sorted({owners[layer] for layer in profile.bundles[bundle].layers}))


def _deal(profile: Profile, ranks: int) -> Owners:
    """Each layer goes to the rank with the least work so far, so that like blocks go round in turn."""
    loads = [(0.0, 0)] * ranks
    owners = []
    for layer in profile.layers:
        rank = loads.index(min(loads))
        loads[rank] = (loads[rank][0] + layer.cost, loads[rank][1] + 1)
        owners.append(rank)
    return tuple(owners)


def _keep_ties_together(profile: Profile, owners: Owners) -> Owners:
    """The stem costs next to nothing to run, and beside a tied head it saves a copy of the table and a reduction."""
    tied = any({0, profile.head} <= set(bundle.layers) for bundle in profile.bundles)
    return (owners[-1], *owners[1:]) if tied and owners[0] in owners[1:] else owners
