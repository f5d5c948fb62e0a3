from dataclasses import replace

import pytest

from framework.errors import HeadraceError
from framework.plan.fixed import direct, on_demand, prefetch, resident
from framework.plan.passes.checker import ProgramError, check
from framework.plan.placement import Placement
from framework.plan.planner import Room
from framework.plan.program import COMPUTE, UPLOAD, Channel, Kind
from tests.plan.models import planner_of, plans_of, profile_of


def programs_of(profile, ranks, micro_batches=2, policy=prefetch):
    return [plan.training for plan in plans_of(planner_of(profile, ranks, micro_batches), policy)]


def changed(program, position, **changes):
    actions = list(program.actions)
    actions[position] = replace(actions[position], **changes)
    return replace(program, actions=tuple(actions))


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("lookahead", [0, 1, 2])
def test_the_checker_misses_no_wait_that_is_taken_out(ranks, lookahead):
    profile = planner_of(profile_of(7, tied=True), ranks).profile
    placement = Placement(offloaded=frozenset({1, 2, 7}), lookahead=lookahead)
    programs = programs_of(profile, ranks, policy=lambda request: iter([placement]))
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


@pytest.mark.parametrize("kind", [Kind.SUM, Kind.FINISH])
def test_the_checker_finds_a_gradient_that_is_left_out(kind):
    profile = profile_of(3)
    (program,) = programs_of(profile, 1)
    at = max(at for at, action in enumerate(program.actions) if action.kind is kind)
    with pytest.raises(ProgramError, match="does not sum what is waiting"):
        check([changed(program, at, reads=program.actions[at].reads[1:])], profile)


def test_gradients_that_wait_to_be_summed_count_as_memory_and_need_no_accumulator():
    def plan(parts):
        return plans_of(planner_of(profile_of(3), 1, 4), lambda request: iter([Placement(parts=parts)]))[0]

    assert [plan(parts).footprint.kept for parts in (1, 2, 4)] == [0, 2048, 3 * 2048]
    assert {action.index for action in plan(4).training.actions if action.kind is Kind.SUM} == {0}


@pytest.mark.parametrize(
    "placement", [Placement(kept=frozenset({1})), Placement(kept=frozenset({5}), offloaded=frozenset({5}), lookahead=2)]
)
def test_the_checker_finds_a_graph_that_outlives_its_slot(placement):
    with pytest.raises(ProgramError, match="outlived a slot"):
        programs_of(profile_of(5), 1, policy=lambda request: iter([placement]))


@pytest.mark.parametrize("tied", [False, True])
def test_only_an_untied_embedding_is_read_in_place(tied):
    (program,) = programs_of(profile_of(2, tied), 1, policy=direct)
    assert {action.index for action in program.actions if action.kind is Kind.FETCH} == {1, 2, 3} | (
        {0} if tied else set()
    )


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


@pytest.mark.parametrize(("policy", "lanes"), [(prefetch, {UPLOAD}), (on_demand, {COMPUTE}), (resident, set())])
def test_the_policy_decides_who_uploads(policy, lanes):
    (program,) = programs_of(profile_of(4), 1, policy=policy)
    assert {action.lane for action in program.actions if action.kind is Kind.FETCH} == lanes


def test_every_budget_is_kept_or_refused():
    profile = profile_of(20)
    planner, offloaded = planner_of(profile, 1, 4), []
    for budget in range(100_000, 0, -4000):
        try:
            (plan,) = plans_of(planner, prefetch, Room(budget, workspace=1000))
        except HeadraceError:
            break
        assert plan.footprint.device + 1000 <= budget
        offloaded.append(len(plan.training.placement.offloaded))
    assert budget > 4000
    assert offloaded[0] == 0 and max(offloaded) > 10
    with pytest.raises(HeadraceError, match="use swap=auto"):
        plans_of(planner, resident, Room(100_000))
