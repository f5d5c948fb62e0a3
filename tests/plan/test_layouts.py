"""Schedules, and who owns what."""

from dataclasses import replace

import pytest

from framework.errors import HeadraceError
from framework.plan.fixed import prefetch, resident
from framework.plan.ownership import Owners
from framework.plan.passes.balance import choose_owners
from framework.plan.profile import LayerProfile, Passes, Profile, Rates
from framework.plan.program import COMPUTE, Kind
from framework.plan.schedules import SCHEDULES, ScheduleConfig
from framework.plan.simulator import simulate
from tests.plan.models import planner_of, plans_of, profile_of

INSTANT = Rates(1e12, 1e12, 1e12, 1e12)


def positions(profile, depth, schedule="looped", micro_batches=16, **more):
    return choose_owners(profile, ScheduleConfig(schedule), depth, 1, micro_batches, **more).positions


def costing(*seconds):
    return Profile(tuple(LayerProfile(1, Passes(0, each)) for each in seconds), ())


def step_of(planner, rates=INSTANT):
    programs = [plan.training for plan in plans_of(planner, resident)]
    return simulate(programs, planner.profile, [rates] * len(programs))


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [("gpipe", "F0 F1 F2 B0 B1 B2", "F0 F1 F2 F0 B0 F1 B1 F2 B2"), ("1f1b", "F0 F1 B0 F2 B1 B2", "F0 B0 F1 B1 F2 B2")],
)
def test_the_order_of_turns(name, first, last):
    turns = [SCHEDULES[name].turns(Owners.of([0, 0, 1, 1]), rank, 3) for rank in (0, 1)]
    assert [" ".join(f"{'BF'[t.forward]}{t.micro_batches[0]}" for t in own) for own in turns] == [first, last]


@pytest.mark.parametrize("name", ["gpipe", "1f1b"])
def test_an_even_pipeline_has_the_textbook_bubble(name):
    planner = planner_of(profile_of(4, head_seconds=0), 4, 8, name, owners=[0, 0, 1, 2, 3, 3])
    assert max(timeline.seconds for timeline in step_of(planner)) == pytest.approx((8 + 4 - 1) * 4, abs=0.01)


def test_1f1b_saves_as_many_inputs_whatever_the_batch():
    def slots(name, micro_batches):
        return plans_of(planner_of(profile_of(8), 2, micro_batches, name), prefetch)[0].footprint.slots

    assert slots("1f1b", 8) == slots("1f1b", 32) < slots("gpipe", 8) < slots("gpipe", 32)


def test_like_blocks_go_round_and_unlike_ones_by_their_cost():
    assert positions(profile_of(8), 3) == tuple((layer % 3,) for layer in range(10))
    assert positions(costing(0, 3, 1, 1, 1, 1), 2, micro_batches=1) == ((0,), (1,), (0,), (0,), (0,), (1,))


def test_one_stage_each_is_split_where_the_costliest_is_cheapest():
    assert positions(costing(0, 1, 1, 1, 1, 1, 1, 3), 3, "1f1b") == tuple((at,) for at in (0, 0, 0, 0, 1, 1, 1, 2))


def test_a_costly_head_is_spread_unless_the_ranks_are_too_far_apart():
    profile = profile_of(8, head_seconds=12)
    spread = planner_of(profile, 4, 16)
    alone = planner_of(profile, 4, 16, owners=[own[0] for own in spread.owners.positions])
    assert len(spread.owners.positions[-1]) == 4
    assert step_of(spread)[0].seconds < 0.7 * step_of(alone)[0].seconds
    assert len(positions(profile, 4, peer_rate=1)[-1]) == 1
    assert len(positions(profile, 4, micro_batches=2)[-1]) <= 2


def test_a_tied_stem_joins_its_head():
    stem, *_, head = positions(profile_of(6, tied=True), 3)
    assert stem[0] in head


def test_replicas_move_a_gradient_once_a_step_while_they_compute():
    planner = planner_of(profile_of(8), 1, 4, replicas=2)
    timeline = step_of(planner, replace(INSTANT, peer=2048))[0]
    scatters = [
        (a, span) for a, span in zip(timeline.program.actions, timeline.spans, strict=True) if a.kind is Kind.SCATTER
    ]
    assert sorted(action.index for action, _ in scatters) == list(range(10))
    assert all(action.lane != COMPUTE for action, _ in scatters)
    moving = sum(span.seconds for _, span in scatters)
    assert timeline.seconds - step_of(planner)[0].seconds < 0.6 * moving


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("replicas", [1, 2, 4])
def test_all_ranks_together_store_the_model_once(name, replicas):
    def host(*layout):
        return sum(plan.footprint.host for plan in plans_of(planner_of(profile_of(8, True, 12), *layout), prefetch))

    assert host(4 // replicas, 8, name, replicas) == host(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"depth": 5}, "5 ranks, but the model has only 4 layers"),
        ({"owners": [0, 0, 0, 0]}, "use every one from 0 to 1"),
        ({"owners": [0, 1, 0]}, "each of the 4 layers"),
        ({"owners": [0, 1, 0, 1], "head": [-1]}, "use every one"),
        ({"owners": [0, 1, 0, 1], "head": [0], "micro_batches": 1}, "only 1 micro-batch"),
        ({"owners": [0, 1, 0, 1], "schedule": "1f1b"}, "must never fall"),
        ({"owners": [0, 0, 1, 1], "head": [0], "schedule": "gpipe"}, "head_owners must be null"),
        ({"head": [0]}, "needs schedule.owners"),
        ({"owners": []}, "is empty"),
    ],
)
def test_an_impossible_split_is_refused(arguments, message):
    with pytest.raises(HeadraceError, match=message):
        planner_of(profile_of(2), **{"depth": 2} | arguments)


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_rank_gets_a_layer(name):
    assert {own[0] for own in positions(profile_of(2, tied=True), 4, name)} == {0, 1, 2, 3}
