"""The simulator against steps that can be worked out by hand."""

from dataclasses import replace

import pytest

from framework.plan.fixed import on_demand, prefetch, resident
from framework.plan.profile import Rates
from framework.plan.simulator import simulate
from framework.plan.timeline import Delay
from tests.plan.models import planner_of, plans_of, profile_of

INSTANT = Rates(1e12, 1e12, 1e12, 1e12)
COMPUTE = 2 * (4 * (1 + 3) + 4)  # two micro-batches, four blocks and a head


def step(policy, rates, planner=None):
    planner = planner or planner_of(profile_of(4))
    programs = [plan.training for plan in plans_of(planner, policy)]
    return simulate(programs, planner.profile, [rates] * len(programs))


def assert_lost(timeline, **seconds):
    assert timeline.lost() == pytest.approx(dict.fromkeys(Delay, 0) | seconds, abs=0.01)


def test_with_a_fast_machine_a_step_is_its_compute():
    (timeline,) = step(prefetch, INSTANT)
    assert timeline.seconds == pytest.approx(COMPUTE, abs=0.01)
    assert_lost(timeline)


def test_on_demand_pays_for_every_upload_and_prefetch_for_the_first():
    rates = replace(INSTANT, upload=2048 / 0.5)  # a block in half a second, and the stem or head in three halves
    assert_lost(step(on_demand, rates)[0], transfers=8 * 0.5 + 3 * 1.5)
    assert_lost(step(prefetch, rates)[0], transfers=1.5 + 0.5)


def test_a_slow_cpu_holds_the_forward_pass_up():
    (timeline,) = step(prefetch, replace(INSTANT, host_update=14 * 1024 / 5))
    # All ten blocks' worth of updates pass before the head can start, with only the forward passes under them.
    assert timeline.seconds == pytest.approx(50 + COMPUTE - 8, abs=0.01)
    assert_lost(timeline, updates=50 - 8)


def test_the_link_and_the_cpu_slow_each_other_down():
    rates = replace(INSTANT, upload=2048, host_update=14 * 1024)
    assert step(prefetch, replace(rates, busy_link=0.5, busy_update=0.5))[0].seconds > step(prefetch, rates)[0].seconds


def test_a_pipeline_with_one_micro_batch_takes_turns():
    planner = planner_of(profile_of(4), 2, micro_batches=1, owners=[0, 0, 0, 1, 1, 1])
    first, _ = step(resident, INSTANT, planner)
    assert first.seconds == pytest.approx(COMPUTE / 2, abs=0.01)
    assert_lost(first, pipeline=2 * (1 + 3) + 4)


def test_an_action_of_an_unknown_kind_is_not_free():
    planner = planner_of(profile_of(4))
    (program,) = (plan.training for plan in plans_of(planner, prefetch))
    unknown = replace(program, actions=(replace(program.actions[0], kind="new"),))
    with pytest.raises(NotImplementedError, match="no price for the action new"):
        simulate([unknown], planner.profile, [INSTANT])
