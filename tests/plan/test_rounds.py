"""A step's length is limited, and within that limit it costs no device memory."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.errors import HeadraceError
from framework.plan.fixed import most_frugal
from framework.plan.ownership import Owners
from framework.plan.policies import POLICIES
from framework.plan.rounds import MOST_IN_A_ROUND, require_within_limit, round_sizes
from tests.plan.models import planner_of, plans_of, profile_of


def least_device_bytes(planner, name):
    plans = plans_of(planner, lambda request: iter([most_frugal(POLICIES[name], request)]))
    return max(plan.footprint.device for plan in plans)


@settings(max_examples=25)
@given(st.sampled_from(["on_demand", "prefetch", "direct"]), st.integers(3, 10_000), st.booleans(), st.integers(1, 2))
def test_more_micro_batches_never_need_more_of_the_device(policy, count, tied, depth):
    short = planner_of(profile_of(6, tied), depth, micro_batches=2)
    size = round_sizes(count, 8192, short.owners, pooled=False)[-1]
    long = replace(short, micro_batches=size, rounds=-(-count // size))
    assert least_device_bytes(long, policy) <= least_device_bytes(short, policy)


def test_a_step_is_tried_whole_and_then_in_ever_shorter_even_rounds():
    alone, spread = Owners.of([0, 0, 0]), Owners.of([0, 1, 2], head=[0, 1])
    assert round_sizes(1, 8192, alone, pooled=False) == [1]
    assert round_sizes(20, 8192, alone, pooled=False) == [20, 7, 4, 2, 1]
    assert round_sizes(24, 8192, spread, pooled=False) == [24, 12, 6, 3]
    assert round_sizes(20, 8192, alone, pooled=True) == [20]
    assert max(round_sizes(10_000, 1, alone, pooled=False)) <= MOST_IN_A_ROUND


@pytest.mark.parametrize(("limit", "pooled"), [(10_000, False), (1_000, True)])
def test_a_step_past_the_limit_is_refused(limit, pooled):
    require_within_limit(limit, pooled)
    with pytest.raises(HeadraceError, match=f"has {limit + 1:,} micro-batches .* the limit is {limit:,}"):
        require_within_limit(limit + 1, pooled)
