"""The simulator against steps that can be worked out by hand."""

import gc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest

from framework.plan.fixed import on_demand, prefetch, resident
from framework.plan.placement import Placement
from framework.plan.profile import Rates, Route
from framework.plan.program import DOWNLOAD, OPTIMIZER, UPLOAD, Action, Buffer, Channel, Kind, Program, Role
from framework.plan.simulator import simulate
from framework.plan.simulator.contention import Capacity, slow_to_capacity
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


def test_a_program_is_freed_without_the_collector():
    """A search simulates hundreds while the collector is paused."""
    gc.disable()
    try:
        program = weakref.ref(step(prefetch, INSTANT, planner_of(profile_of(4), 2))[0].program)
        assert program() is None
    finally:
        gc.enable()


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


HIDDEN, FORWARD = Buffer(Role.INPUT, 2, 0), Channel("forward", (0, 1))  # 512 bytes
SEND, RECEIVE = Action(Kind.SEND, FORWARD, 2, 0, (HIDDEN,)), Action(Kind.RECEIVE, FORWARD, 2, 0, (), (HIDDEN,))
UP = Action(Kind.RESTORE, UPLOAD, 2, 0, (HIDDEN,), (HIDDEN,))
DOWN = Action(Kind.OFFLOAD, DOWNLOAD, 2, 0, (HIDDEN,), (HIDDEN,))
UPDATE = Action(Kind.UPDATE, OPTIMIZER, 2)
GATHER = Action(Kind.GATHER, Channel("gather", (0, 1)), 2, None, (HIDDEN,))
SECOND = Rates(512, 512, 14 * 1024, 1e12, peer=512, route=Route.LINKS)  # for each action alone, but half for a gather


def ends(first, second, rates, second_rates=None):
    """Returns when two ranks' actions end, which all start at once."""
    programs = [Program(rank, Placement(), tuple(own), (), {}, 1) for rank, own in enumerate((first, second))]
    timelines = simulate(programs, profile_of(4), [rates, second_rates or rates])
    return [[round(span.end, 2) for span in timeline.spans] for timeline in timelines]


@pytest.mark.parametrize("route", [Route.LINKS, Route.HOST])
def test_a_message_shares_the_senders_download_and_the_receivers_upload(route):
    rates = replace(SECOND, route=route)
    assert ends([SEND, UP], [RECEIVE, DOWN], rates) == [[1, 1], [1, 1]]
    assert ends([SEND, DOWN], [RECEIVE, DOWN], rates) == [[2, 2], [2, 1]]
    assert ends([SEND, UP], [RECEIVE, UP], rates) == [[2, 1], [2, 2]]


def test_a_message_on_a_connection_of_its_own_shares_nothing():
    assert ends([SEND, DOWN], [RECEIVE, UP], replace(SECOND, route=Route.APART, peer=1024)) == [[0.5, 1], [0.5, 1]]


def test_a_collective_takes_both_directions_of_every_link():
    assert ends([GATHER, UP], [GATHER, DOWN], SECOND) == [[1, 1.5], [1, 1.5]]


def test_a_message_goes_at_the_pace_of_the_slower_link_and_leaves_the_rest_of_the_other():
    narrow = replace(SECOND, upload=128, download=128)
    assert ends([SEND], [RECEIVE], SECOND, narrow) == ends([SEND], [RECEIVE], narrow, SECOND) == [[4], [4]]
    assert ends([SEND, DOWN], [RECEIVE], SECOND, narrow) == [[4.25, 1.25], [4.25]]


def test_the_ranks_of_a_machine_share_its_memory():
    rates = replace(SECOND, host_bandwidth=256)
    assert ends([UP], [DOWN], rates) == [[2], [2]]
    assert ends([UP], [], rates) == [[1], []]
    assert ends([UP], [], rates, replace(rates, machine=1)) == [[2], []]
    assert ends([UPDATE], [UPDATE], replace(SECOND, host_bandwidth=14 * 1024)) == [[2], [2]]


def test_without_peer_to_peer_a_message_crosses_the_hosts_memory_twice():
    rates = replace(SECOND, host_bandwidth=256)
    assert ends([SEND], [RECEIVE], rates) == [[1], [1]]
    assert ends([SEND], [RECEIVE], replace(rates, route=Route.HOST)) == [[2], [2]]


def test_what_a_flow_cannot_use_goes_to_the_others():
    narrow, wide = Capacity(1), Capacity(10)
    both = SimpleNamespace(demands=[(narrow, 10), (wide, 10)], speed=1.0)
    other = SimpleNamespace(demands=[(wide, 10)], speed=1.0)
    slow_to_capacity([both, other])
    assert (both.speed, other.speed) == pytest.approx((0.1, 0.9))
