"""Choices that only a simulation of the whole pipeline can make: paced updates, and giving up relays."""

from dataclasses import replace

import pytest

from framework.plan.ownership import Owners
from framework.plan.placement import Placement
from framework.plan.planner import Planner, Room
from framework.plan.profile import BundleProfile, Rates, Route
from framework.plan.program import Kind
from framework.plan.schedules import SCHEDULES
from framework.plan.simulator import simulate
from framework.plan.tuning import tuned
from tests.plan.models import planner_of, profile_of

_PROFILE = profile_of(16, head_seconds=0)
PLANNER = planner_of(_PROFILE, 4, 8, "zero_bubble", owners=[0, *[0, 1, 2, 3] * 4, 0])
STREAMED = [Placement(lookahead=2)] * 4
# Each rank's CPU alone could fill the memory that all four share, and that their messages cross.
MANY_CORES = Rates(1e4, 1e4, 4e4, 1e9, peer=5e3, route=Route.HOST, host_bandwidth=1e4)


def timelines_of(planner, placements, rates):
    return simulate([plan.training for plan in planner.plans(placements)], planner.profile, [rates] * 4)


def seconds_of(*arguments):
    return max(timeline.seconds for timeline in timelines_of(*arguments))


def test_updates_are_paced_where_they_would_starve_the_messages():
    planner, placements = tuned(PLANNER, STREAMED, [Room(rates=MANY_CORES)] * 4, True)
    assert planner.paces_updates
    assert seconds_of(planner, placements, MANY_CORES) < seconds_of(PLANNER, STREAMED, MANY_CORES) - 1


def test_later_positions_start_a_paced_update_later_in_the_turn_before_its_use():
    for position, timeline in enumerate(timelines_of(replace(PLANNER, paces_updates=True), STREAMED, MANY_CORES)):
        timed = list(zip(timeline.program.actions, timeline.spans, strict=True))
        (bundle,) = PLANNER.profile.bundles_of([position + 9])
        (start,) = (span.start for action, span in timed if (action.kind, action.index) == (Kind.UPDATE, bundle))
        done = [(a.index, a.micro_batch) for a, span in timed if a.kind is Kind.FORWARD and span.end <= start]
        assert done[-1] == (position + 5, position)


def test_updates_are_not_paced_where_the_cpu_is_the_limit():
    few_cores = replace(MANY_CORES, host_update=2e3)
    assert not tuned(PLANNER, STREAMED, [Room(rates=few_cores)] * 4, True)[0].paces_updates


@pytest.mark.parametrize("may_change", [True, False])
def test_relays_that_hold_up_the_start_are_given_up(may_change):
    relaying = [replace(STREAMED[0], relayed=frozenset(_PROFILE.bundles_of([rank + 5]))) for rank in range(4)]
    placements = tuned(PLANNER, relaying, [Room(rates=MANY_CORES)] * 4, may_change)[1]
    assert placements == (STREAMED if may_change else relaying)


def test_other_schedules_and_unknown_rates_are_left_alone():
    looped = replace(PLANNER, schedule=SCHEDULES["looped"])
    assert tuned(looped, STREAMED, [Room(rates=MANY_CORES)] * 4, True) == (looped, STREAMED)
    assert tuned(PLANNER, STREAMED, [Room()] * 4, True) == (PLANNER, STREAMED)


def test_a_spread_head_is_gathered_in_one_order_though_only_one_rank_paces_it():
    profile = profile_of(4)
    profile = replace(profile, bundles=(*profile.bundles, BundleProfile((5,), 1024, 2, trainable=False)))
    planner = Planner(profile, Owners.of([0, 0, 1, 0, 1, 0], [1]), 4, SCHEDULES["zero_bubble"], paces_updates=True)
    plans = planner.plans([STREAMED[0], replace(STREAMED[0], resident=frozenset({1}))])  # which checks them
    updates = [next(a for a in plan.training.actions if (a.kind, a.index) == (Kind.UPDATE, 1)) for plan in plans]
    assert [bool(update.frees) for update in updates] == [True, False]
