from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from framework.errors import HeadraceError
from framework.plan.checker import ProgramError, check
from framework.plan.ownership import choose_owners, layers_of
from framework.plan.planner import Room, make_plan, make_plans
from framework.plan.policies import POLICIES, Placement, prefetch, resident
from framework.plan.profile import BundleProfile, LayerProfile, Profile
from framework.plan.program import COMPUTE, UPLOAD, Channel, Kind
from framework.plan.schedules import looped


def profile_of(blocks, tied=False, head_cost=3):
    head = blocks + 1
    ends = [(0, head), (head,)] if tied else [(0,), (head,)]
    bundles = [BundleProfile(layers, 3072, 2) for layers in ends] + [
        BundleProfile((n,), 1024, 2) for n in range(1, head)
    ]
    layers = [LayerProfile(0, 0), *[LayerProfile(1, 512)] * blocks, LayerProfile(head_cost, 512)]
    return Profile(tuple(layers), tuple(bundles))


def programs_of(profile, ranks, micro_batches=2, policy=prefetch):
    plans = make_plans(profile, choose_owners(profile, ranks), micro_batches, looped, policy, [Room()] * ranks)
    return [plan.training for plan in plans]


def changed(program, position, **changes):
    actions = list(program.actions)
    actions[position] = replace(actions[position], **changes)
    return replace(program, actions=tuple(actions))


@given(st.data(), st.integers(1, 12), st.integers(1, 6), st.integers(1, 5), st.booleans())
def test_every_placement_on_any_owners_gives_sound_programs(data, blocks, ranks, micro_batches, tied):
    profile, ranks = profile_of(blocks, tied), min(ranks, blocks + 2)
    others = data.draw(st.lists(st.integers(0, ranks - 1), min_size=blocks + 2 - ranks, max_size=blocks + 2 - ranks))
    owners = tuple(data.draw(st.permutations([*range(ranks), *others])))
    plans = []
    for rank in range(ranks):
        offered = [placement for policy in POLICIES.values() for placement in policy(profile, layers_of(owners, rank))]
        plans.append(make_plan(profile, owners, rank, micro_batches, looped, data.draw(st.sampled_from(offered))))
    check([plan.training for plan in plans], profile)
    check([plan.evaluation for plan in plans], profile)
    backwards = [(a.index, a.micro_batch) for plan in plans for a in plan.training.actions if a.kind is Kind.BACKWARD]
    assert sorted(backwards) == [(layer, micro) for layer in range(blocks + 1) for micro in range(micro_batches)]


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("lookahead", [0, 1, 2])
def test_the_checker_misses_no_wait_that_is_taken_out(ranks, lookahead):
    profile = profile_of(7, tied=True)
    placement = Placement(offloaded=frozenset({1, 2, 7}), lookahead=lookahead)
    programs = programs_of(profile, ranks, policy=lambda profile, layers: iter([placement]))
    waits = [(p.rank, at, wait) for p in programs for at, action in enumerate(p.actions) for wait in action.waits]
    assert len(waits) > 30
    for rank, at, wait in waits:
        broken = changed(programs[rank], at, waits=tuple(set(programs[rank].actions[at].waits) - {wait}))
        with pytest.raises(ProgramError, match="races with"):
            check([*programs[:rank], broken, *programs[rank + 1 :]], profile)


def test_the_checker_finds_a_use_before_arrival():
    profile = profile_of(3)
    (program,) = programs_of(profile, 1)
    fetch = next(at for at, action in enumerate(program.actions) if action.kind is Kind.FETCH)
    with pytest.raises(ProgramError, match="has not arrived"):
        check([changed(program, fetch, writes=())], profile)


def test_the_checker_finds_that_one_line_between_two_ranks_cannot_work():
    profile, line = profile_of(5), Channel("everything", (0, 1))
    programs = [
        replace(p, actions=tuple(replace(a, lane=line) if isinstance(a.lane, Channel) else a for a in p.actions))
        for p in programs_of(profile, 2)
    ]
    with pytest.raises(ProgramError, match=r"deadlock|do not match"):
        check(programs, profile)


def test_the_checker_finds_a_message_that_nobody_takes():
    profile = profile_of(5)
    first, second = programs_of(profile, 2)
    with pytest.raises(ProgramError, match="deadlock"):
        check([first, replace(second, actions=())], profile)


def test_weights_cross_the_link_at_most_twice_and_gradients_once():
    (program,) = programs_of(profile_of(10), 1, micro_batches=8)
    for bundle in range(12):
        kinds = [action.kind for action in program.actions if action.index == bundle and action.micro_batch is None]
        assert 1 <= kinds.count(Kind.FETCH) <= 2
        assert kinds.count(Kind.OFFLOAD) == 1


@pytest.mark.parametrize(("policy", "lanes"), [("prefetch", {UPLOAD}), ("on_demand", {COMPUTE}), ("resident", set())])
def test_the_policy_decides_who_uploads(policy, lanes):
    (program,) = programs_of(profile_of(4), 1, policy=POLICIES[policy])
    assert {action.lane for action in program.actions if action.kind is Kind.FETCH} == lanes


def test_every_budget_is_kept_or_refused():
    profile = profile_of(20)
    owners, offloaded = choose_owners(profile, 1), []
    for budget in range(100_000, 0, -4000):
        try:
            (plan,) = make_plans(profile, owners, 4, looped, prefetch, [Room(budget, workspace=1000)])
        except HeadraceError:
            break
        assert plan.device_bytes + 1000 <= budget
        offloaded.append(len(plan.training.placement.offloaded))
    assert budget > 4000
    assert offloaded[0] == 0 and max(offloaded) > 10
    with pytest.raises(HeadraceError, match="use swap=prefetch"):
        make_plans(profile, owners, 4, looped, resident, [Room(100_000)])


def test_owners_follow_cost():
    assert choose_owners(profile_of(6, head_cost=1), 3) == (0, 1, 2, 0, 1, 2, 0, 1)
    uneven = Profile(tuple(LayerProfile(cost, 1) for cost in (0, 3, 1, 1, 1, 1)), ())
    assert choose_owners(uneven, 2) == (0, 1, 0, 0, 0, 1)


def test_a_tied_stem_joins_its_head():
    owners = choose_owners(profile_of(6, tied=True), 3)
    assert owners[0] == owners[-1]


def test_more_ranks_than_layers_is_refused():
    assert sorted(choose_owners(profile_of(2, tied=True), 4)) == [0, 1, 2, 3]
    with pytest.raises(HeadraceError, match="5 ranks, but the model has only 4 layers"):
        choose_owners(profile_of(2), 5)
    with pytest.raises(HeadraceError, match="use every rank"):
        choose_owners(profile_of(2), 2, [0, 0, 0, 0])
