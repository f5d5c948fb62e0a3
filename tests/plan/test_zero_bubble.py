"""The split of backward passes: where it happens, what it gains, and that the checker guards it."""

from dataclasses import replace

import pytest

from framework.plan.fixed import prefetch
from framework.plan.ownership import Owners
from framework.plan.passes.balance import choose_owners
from framework.plan.passes.checker import ProgramError, check
from framework.plan.placement import Placement
from framework.plan.planner import Planner
from framework.plan.program import Kind
from framework.plan.schedules import SCHEDULES, ScheduleConfig
from tests.plan.models import planner_of, plans_of, profile_of, with_frozen_bases
from tests.plan.test_layouts import step_of

IN_TURN = [0, 0, 1, 2, 3, 0, 1, 2, 3, 0]  # the stem, eight blocks, and the head


def planner_in_turn(schedule="zero_bubble", profile=None):
    return planner_of(profile or profile_of(8, head_seconds=0), 4, 8, schedule, owners=IN_TURN)


def halves(plans):
    return [
        [(a.index, a.micro_batch) for a in plan.training.actions if a.kind is Kind.BACKWARD_INPUT] for plan in plans
    ]


def test_each_position_puts_off_one_more_pass_than_the_one_before():
    assert halves(plans_of(planner_in_turn(), prefetch)) == [[], [(6, 0)], [(7, 0), (7, 1)], [(8, 0), (8, 1), (8, 2)]]


def test_the_split_takes_the_weights_gradients_out_of_the_first_wait():
    """The first gradient crosses three other positions, and a block's weights take a second."""
    whole, split = (max(t.seconds for t in step_of(planner_in_turn(name))) for name in ("looped", "zero_bubble"))
    assert whole - split == pytest.approx(3, abs=0.01)


def test_work_that_a_split_repeats_does_not_count_as_busy():
    whole, split = (
        [timeline.seconds - sum(timeline.lost().values()) for timeline in step_of(planner_in_turn(name))]
        for name in ("looped", "zero_bubble")
    )
    assert split == pytest.approx(whole, abs=0.01)


def test_what_waits_for_the_second_half_is_planned():
    whole, split = (plans_of(planner_in_turn(name), prefetch)[3] for name in ("looped", "zero_bubble"))
    assert split.footprint.slots > whole.footprint.slots


def test_nothing_is_split_where_that_would_not_pay_or_memory_is_short():
    def keeping(request):
        yield Placement(held=frozenset(request.bundles), kept=frozenset(request.blocks), lookahead=2)

    lora = planner_in_turn(profile=with_frozen_bases(profile_of(8)))
    assert not any(halves(plans_of(lora, prefetch)))
    assert not any(halves(plans_of(planner_in_turn(), keeping)))
    assert not any(halves(plans_of(planner_in_turn(), lambda request: iter([Placement(lookahead=1)]))))


def test_a_lost_second_half_is_caught():
    planner = planner_in_turn()
    programs = [plan.training for plan in plans_of(planner, prefetch)]
    actions = list(programs[1].actions)
    last = max(at for at, action in enumerate(actions) if action.kind is Kind.BACKWARD)
    actions[last] = replace(actions[last], kind=Kind.RELEASE)
    programs[1] = replace(programs[1], actions=tuple(actions))
    with pytest.raises(ProgramError, match="never makes the weights' gradients of layer 6"):
        check(programs, planner.profile)


def test_the_checker_misses_no_lost_wait():
    """The programs have all that zero_bubble adds: split passes, a spread stem, a late scatter and paced updates."""
    owners = Owners(((1, 2), (0,), (1,), (2,), (0,), (1,), (1, 2)))
    planner = Planner(profile_of(5), owners, 2, SCHEDULES["zero_bubble"], paces_updates=True)
    alone = replace(planner, owners=Owners.of([0, 0, 1, 0, 1, 0, 0]))  # where a rank without the stem splits
    kinds = set()
    for each in (planner, alone):
        plans = plans_of(each, lambda request: iter([Placement(offloaded=frozenset(request.blocks), lookahead=2)]))
        programs = [plan.training for plan in plans]
        for rank, program in enumerate(programs):
            for at, action in enumerate(program.actions):
                for lost in action.waits:
                    without = replace(action, waits=tuple(wait for wait in action.waits if wait != lost))
                    broken = replace(program, actions=(*program.actions[:at], without, *program.actions[at + 1 :]))
                    with pytest.raises(ProgramError, match="races"):
                        check([broken, *programs[:rank], *programs[rank + 1 :]], each.profile)
                    kinds.add((action.kind, program.actions[lost].kind))
    assert {(Kind.SCATTER, Kind.SEND), (Kind.UPDATE, Kind.SEND), (Kind.SEND, Kind.BACKWARD_INPUT)} <= kinds


@pytest.mark.parametrize(("depth", "replicas"), [(64, 1), (16, 4)])
def test_64_ranks_are_sound(depth, replicas):
    planner = planner_of(profile_of(80, tied=True), depth, 4, "zero_bubble", replicas)
    assert any(halves(plans_of(replace(planner, paces_updates=True), prefetch)))  # which checks them


def ends(state_room, tied=False, **rates):
    """Returns the positions of the stem and the head, where six blocks leave two of four positions short of one."""
    owners = choose_owners(
        profile_of(6, tied, 8), ScheduleConfig("zero_bubble"), 4, 1, 16, state_room=state_room, **rates
    )
    assert owners.positions[1:-1] == ((0,), (1,), (2,), (3,), (0,), (1,))
    return owners.positions[0], owners.positions[-1]


def test_the_stem_goes_last_or_is_spread_if_the_cpu_must_update_it():
    assert ends(state_room=1e9) == ends(state_room=0, tied=True) == ((3,), (2, 3))
    assert ends(state_room=0) == ((2, 3), (2, 3))


def test_the_stem_is_not_spread_if_its_transfers_would_outlast_a_fast_cpu():
    assert ends(state_room=0, peer_rate=1e5, update_rate=1e4)[0] == (2, 3)
    assert ends(state_room=0, peer_rate=1e5, update_rate=4e5)[0] == (3,)


@pytest.mark.parametrize(("schedule", "waits"), [("looped", False), ("zero_bubble", True)])
def test_a_spread_head_is_summed_after_its_ranks_last_message(schedule, waits):
    planner = planner_of(profile_of(6, head_seconds=8), 4, 8, schedule, owners=[3, 0, 1, 2, 3, 0, 1, 2], head=[3])
    timeline = step_of(planner)[2]
    spans = {action.kind: span for action, span in zip(timeline.program.actions, timeline.spans, strict=True)}
    assert (spans[Kind.SCATTER].start >= spans[Kind.SEND].end) == waits
