"""Made-up profiles."""

from framework.plan.ownership import choose_owners
from framework.plan.planner import Planner, Room
from framework.plan.profile import BundleProfile, LayerProfile, Passes, Profile
from framework.plan.schedules import looped


def profile_of(blocks, tied=False, head_cost=3):
    """A block's forward pass takes a second, and its backward pass two, or three with recomputation."""
    head = blocks + 1
    bundles = [BundleProfile((0, head) if tied else (0,), 3072, 2, gathered=not tied), BundleProfile((head,), 3072, 2)]
    bundles += [BundleProfile((layer,), 1024, 2) for layer in range(1, head)]
    block = LayerProfile(1, 512, Passes(1, 3), Passes(1, 2), kept_bytes=8192)
    return Profile((LayerProfile(0, 0), *[block] * blocks, LayerProfile(head_cost, 512, Passes(0, 4))), tuple(bundles))


def planner_of(profile, ranks=1, micro_batches=2):
    return Planner(profile, choose_owners(profile, ranks), micro_batches, looped)


def plans_of(planner, policy, room=None):
    return planner.plans([planner.choose(rank, policy, room or Room()) for rank in range(max(planner.owners) + 1)])
