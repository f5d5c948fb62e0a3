import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from framework import HeadraceError
from framework.inference import measure, plan, planner
from framework.inference.plan import Layer

MB = 10**6


def layers_of(sizes):
    return [Layer((f"w{index}",), size) for index, size in enumerate(sizes)]


def timings_of(count, launch, work):
    return planner.Timings([launch] * count, [work] * count, [work] * count, 50e9, 40e-6)


def covered(result):
    return [index for chunk in result.chunks for index in chunk.layers]


@given(st.lists(st.integers(1, 40).map(lambda size: size * MB), min_size=1, max_size=30), st.integers(1, 400))
def test_a_budget_is_kept_or_refused_and_every_layer_loads_once(sizes, megabytes):
    layers, budget = layers_of(sizes), megabytes * MB
    assert covered(plan.load_everything(layers)) == list(range(len(sizes)))
    if max(sizes) > budget:
        with pytest.raises(HeadraceError, match=f"w{sizes.index(max(sizes))} needs"):
            plan.within(layers, budget)
        return
    result = plan.within(layers, budget)
    staying = sum(result.size(chunk) for chunk in result.chunks if not chunk.passing)
    assert staying + result.slots * result.slot_size <= budget
    assert covered(result) == list(range(len(sizes)))
    assert bool(result.slots) == (sum(sizes) > budget)


def test_what_fits_beside_the_ring_stays():
    result = plan.within(layers_of([50 * MB] + [10 * MB] * 20), 100 * MB)
    assert (result.slots, result.slot_size) == (3, 10 * MB)
    assert [index for chunk in result.chunks if not chunk.passing for index in chunk.layers] == [0, 1, 2]


def test_a_model_that_waits_for_its_launches_gets_few_copies_and_one_that_waits_for_the_link_more():
    layers = layers_of([2 * MB] * 100)
    slow_cpu, balanced = timings_of(100, 80e-6, 10e-6), timings_of(100, 10e-6, 40e-6)
    few, many = (planner.candidates(layers, timings, frozenset())[0] for timings in (slow_cpu, balanced))
    assert len(few.chunks) <= 2 < 10 <= len(many.chunks)
    assert planner.latency(few, slow_cpu) < 1.05 * 100 * 80e-6
    assert planner.latency(many, balanced) < 1.1 * 100 * 40e-6


@pytest.mark.parametrize(("gather", "best"), [(1e-4, {3}), (1e-2, set())])
def test_a_table_is_read_in_place_if_that_beats_its_stall(gather, best):
    layers = layers_of([5 * MB] * 10)
    layers[3] = Layer(("table",), 100 * MB, table=True)
    timings = dataclasses.replace(timings_of(10, 1e-5, 5e-5), in_place=[gather] * 10)
    plans = planner.candidates(layers, timings, frozenset({3}))
    chosen = min(plans, key=lambda result: planner.latency(result, timings))
    assert not plans[0].in_place and chosen.in_place == best
    assert covered(chosen) == sorted(set(range(10)) - best)


def test_the_race_is_won_by_the_faster_plan_and_not_by_a_lucky_moment(monkeypatch):
    monkeypatch.setattr(measure, "ROUNDS", 5)
    costs, calls = {"good": 1.0, "lucky": 1.05, "hopeless": 2.0}, []

    def cold(self, name):
        calls.append(name)
        return costs[name] * (0.6 if len(calls) == 2 else 1.0)

    monkeypatch.setattr(measure.Bench, "_cold", cold)
    assert measure.Bench((), None, None, None).race(list(costs)) == "good"
    assert (calls.count("good"), calls.count("hopeless")) == (5, 2)
