"""Made-up profiles."""

from dataclasses import replace

from framework.plan.passes.balance import choose_owners
from framework.plan.planner import Planner, Room
from framework.plan.profile import BundleProfile, LayerProfile, Passes, Profile
from framework.plan.schedules import SCHEDULES, ScheduleConfig


def profile_of(blocks, tied=False, head_seconds=4):
    """A block's forward pass takes a second, and its backward pass two, or three with recomputation."""
    head = blocks + 1
    bundles = [BundleProfile((0, head) if tied else (0,), 3072, 2, gathered=not tied), BundleProfile((head,), 3072, 2)]
    bundles += [BundleProfile((layer,), 1024, 2) for layer in range(1, head)]
    block = LayerProfile(512, Passes(1, 3), Passes(1, 2), kept_bytes=8192)
    return Profile((LayerProfile(0), *[block] * blocks, LayerProfile(512, Passes(0, head_seconds))), tuple(bundles))


def planner_of(profile, depth=1, micro_batches=2, schedule="looped", replicas=1, owners=None, head=None):
    chosen = choose_owners(profile, ScheduleConfig(schedule, owners, head), depth, replicas, micro_batches)
    return Planner(profile, chosen, micro_batches, SCHEDULES[schedule])


def plans_of(planner, policy, room=None):
    return planner.plans([planner.choose(rank, policy, room or Room()) for rank in planner.owners.first_replica])


def with_frozen_bases(profile, packed=True):
    """Gives each block a frozen bundle beside its trained one, as LoRA does."""
    base = BundleProfile((), 4096, 1, False, decoded_bytes=16384) if packed else BundleProfile((), 8192, 2, False)
    bases = [replace(base, layers=(layer,)) for layer in range(1, profile.head)]
    layers = (replace(layer, decoding=0.25 * packed) for layer in profile.layers)
    return replace(profile, layers=tuple(layers), bundles=(*profile.bundles, *bases))
