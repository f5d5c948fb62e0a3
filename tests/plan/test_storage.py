"""Plans for weights that are packed, or on disk."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from framework.plan.passes.checker import ProgramError, check
from framework.plan.passes.spilling import needless_reads
from framework.plan.placement import Placement
from framework.plan.planner import Room
from framework.plan.policies import POLICIES
from framework.plan.profile import Rates
from framework.plan.program import Kind, Role
from framework.plan.simulator import simulate
from framework.plan.timeline import Delay
from tests.plan.models import planner_of, plans_of, profile_of, with_frozen_bases
from tests.plan.test_soundness import any_placement, planners

FAST = Rates(upload=1e9, download=1e9, host_update=1e9, device_update=1e9)
PACKED, DECODED = 4096, 16384


def only(**choices):
    return lambda request: iter([Placement(**choices)])


def blocks_of(program, profile, kind):
    return [profile.bundles[action.index].layers[0] for action in program.actions if action.kind is kind]


def spilling(planner, policy, short_by):
    """The plan when host memory lacks so many bytes."""
    need = plans_of(planner, policy)[0].footprint.host
    return plans_of(planner, policy, Room(spill_above=need - short_by))[0], need - short_by


@given(planners(most_ranks=8), st.booleans())
def test_any_placement_is_sound_with_packed_weights_and_a_disk(drawn, packed):
    planner, random = drawn
    planner = replace(planner, profile=with_frozen_bases(planner.profile, packed))

    trained = {index for index, bundle in enumerate(planner.profile.bundles) if bundle.trainable}

    def policy(request):
        for placement in any_placement(random)(request):
            yield replace(
                placement, **{key: getattr(placement, key) & trained for key in ("relayed", "previewed", "deferred")}
            )

    for plan in plans_of(planner, policy, Room(spill_above=random.choice([0, 50_000, 100_000]))):  # which checks them
        for program in (plan.training, plan.evaluation):
            bound = Counter()
            for action in program.actions:
                if any(buffer.role is Role.BINDING for buffer in action.writes):
                    bound[action.index] += -1 if action.kind is Kind.RELEASE else 1
                    assert bound[action.index] in (0, 1)
            assert not +bound


@pytest.mark.parametrize("policy", ["on_demand", "prefetch", "resident"])
def test_a_block_is_decoded_once_each_way_and_one_at_a_time(policy):
    planner = planner_of(with_frozen_bases(profile_of(4)), micro_batches=5)
    program = plans_of(planner, POLICIES[policy])[0].training
    assert blocks_of(program, planner.profile, Kind.DECODE) == [1, 2, 3, 4, 3, 2, 1]
    uses = [a.kind for a in program.actions if any(b.role is Role.DECODED for b in a.writes + a.frees)]
    assert uses == [Kind.DECODE, Kind.RELEASE] * 7


def test_kept_blocks_are_decoded_once_for_all_waves():
    planner = planner_of(with_frozen_bases(profile_of(4)), micro_batches=5)
    held = frozenset(planner.profile.bundles_of([3, 4]))
    program = plans_of(planner, only(kept=frozenset({3, 4}), held=held, wave=1, wave_start=3))[0].training
    assert blocks_of(program, planner.profile, Kind.DECODE) == [1, 2, 3, 4, 2, 1]


def test_the_store_and_the_link_have_packed_bytes_and_decoding_is_priced():
    plain, packed = (planner_of(with_frozen_bases(profile_of(4), packed)) for packed in (False, True))
    plans = [plans_of(planner, POLICIES["prefetch"])[0] for planner in (plain, packed)]
    assert plans[0].footprint.host - plans[1].footprint.host == 4 * (DECODED - PACKED)
    seconds = [
        simulate([plan.training], each.profile, [FAST])[0].seconds
        for plan, each in zip(plans, (plain, packed), strict=True)
    ]
    assert seconds[1] - seconds[0] == pytest.approx(7 * 0.25, abs=1e-3)


@pytest.mark.parametrize(
    ("short_by", "blocks"),
    [(0, []), (1, [1, 7]), (PACKED + 1, [1, 5, 9]), (3 * PACKED + 1, [1, 2, 4, 6, 7, 9, 11])],
)
def test_the_fewest_blocks_go_to_the_disk_and_lie_evenly(short_by, blocks):
    planner = planner_of(with_frozen_bases(profile_of(12)))
    plan, room = spilling(planner, POLICIES["prefetch"], short_by)
    assert sorted(planner.profile.bundles[bundle].layers[0] for bundle in plan.training.placement.on_disk) == blocks
    assert plan.footprint.host <= room


def test_trained_and_resident_weights_never_go_to_the_disk():
    planner = planner_of(with_frozen_bases(profile_of(4)))
    first, *others = (index for index, bundle in enumerate(planner.profile.bundles) if not bundle.trainable)
    plan = plans_of(planner, only(resident=frozenset({first})), Room(spill_above=0))[0]
    assert plan.training.placement.on_disk == set(others)


def test_what_a_buffer_holds_is_not_read_again():
    planner = planner_of(with_frozen_bases(profile_of(8)))
    program = plans_of(planner, POLICIES["prefetch"], Room(spill_above=0))[0].training
    assert blocks_of(program, planner.profile, Kind.READ) == [1, 2, 3, 4, 5, 6, 7, 8, 5, 4, 3, 2, 1]
    needless = [program.actions[at].index for at in sorted(needless_reads(program))]
    assert [planner.profile.bundles[bundle].layers[0] for bundle in needless] == [1, 2, 3]


@pytest.mark.parametrize(("micro_batches", "hidden"), [(1, False), (4, True)])
def test_a_larger_batch_hides_the_disk(micro_batches, hidden):
    planner = planner_of(with_frozen_bases(profile_of(12)), micro_batches=micro_batches)
    program = plans_of(planner, POLICIES["prefetch"], Room(spill_above=0))[0].training
    timeline = simulate([program], planner.profile, [replace(FAST, disk=PACKED / 4)])[0]  # 4 s for a block
    assert (timeline.lost()[Delay.DISK] < 0.01) == hidden


@pytest.mark.parametrize("kind", [Kind.READ, Kind.DECODE])
def test_a_lost_read_or_decoding_is_caught(kind):
    planner = planner_of(with_frozen_bases(profile_of(8)))
    program = plans_of(planner, POLICIES["prefetch"], Room(spill_above=0))[0].training
    for at in (at for at, action in enumerate(program.actions) if action.kind is kind):
        actions = list(program.actions)
        actions[at] = replace(actions[at], kind=Kind.RELEASE, reads=(), writes=())
        with pytest.raises(ProgramError):
            check([replace(program, actions=tuple(actions))], planner.profile)
