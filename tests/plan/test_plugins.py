"""What a user's policy or schedule may do, and how its mistakes are told."""

import functools
import json
from dataclasses import asdict, dataclass, replace

import numpy as np
import pytest
from hypothesis import given, settings

from examples.plugins import in_rounds, keep_last
from framework import HeadraceError, Owners, Placement, Schedule, Turn
from framework.ops import fused
from framework.plan.passes.balance import choose_owners
from framework.plan.passes.checker import ProgramError
from framework.plan.placement import MOST_PARTS
from framework.plan.planner import Planner, Room
from framework.plan.plugins.plugin import blaming_programs
from framework.plan.policies import POLICIES, SwapConfig
from framework.plan.schedules import SCHEDULES, ScheduleConfig, gpipe, in_waves, looped
from tests.plan.models import planner_of, plans_of, profile_of
from tests.plan.test_soundness import RATES, any_placement, planners


@dataclass
class Ahead:
    by: int

    def __call__(self, request):
        yield Placement(lookahead=self.by)


def test_a_config_names_its_plugin_and_stays_plain_data():
    swap = SwapConfig.of(functools.partial(keep_last, blocks=1), "1GiB")
    fields = "name='examples.plugins.keep_last(blocks=1)', gpu_memory='1GiB', host_memory=None, disk=None"
    assert repr(swap) == f"SwapConfig({fields})"
    assert swap.searches and replace(swap, gpu_memory=None).policy is swap.policy
    assert SwapConfig.of(Ahead(3)).name == f"{__name__}.Ahead(by=3)"
    assert "0x" not in SwapConfig.of(functools.partial(keep_last, blocks=object())).name
    schedule = replace(ScheduleConfig.of(Schedule(gpipe, one_stage=True)), owners=[0, 1])
    layout = {"name": "framework.plan.schedules.gpipe", "owners": [0, 1], "head_owners": None}
    assert json.loads(json.dumps(asdict(schedule))) == layout and schedule.schedule.one_stage
    assert (SwapConfig.of("direct"), ScheduleConfig.of("1f1b")) == (SwapConfig("direct"), ScheduleConfig("1f1b"))


def test_a_name_alone_imports_nothing():
    """A checkpoint's layout holds one."""
    for make in (SwapConfig, SwapConfig.of, ScheduleConfig, ScheduleConfig.of):
        with pytest.raises(HeadraceError, match="must be one of"):
            make("examples.plugins.keep_last")


@settings(max_examples=25)
@given(planners(most_ranks=6))
def test_the_checks_let_through_whatever_is_sound(drawn):
    planner, random = drawn
    anything, offered = any_placement(random), []

    def noting(request):
        offered.append(next(anything(request)))
        return offered[-1:]

    checked = replace(planner, schedule=ScheduleConfig.of(planner.schedule).schedule)
    ours, again = plans_of(checked, SwapConfig.of(noting).policy), iter(offered)
    assert ours == plans_of(planner, lambda request: [next(again)])


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_may_build_on_any_built_in_one(name):
    planner, room = planner_of(profile_of(4), micro_batches=3), Room(200_000, rates=RATES)
    assert planner.choose(0, SwapConfig.of(POLICIES[name]).policy, room) == planner.choose(0, POLICIES[name], room)


def test_lists_and_numpy_integers_become_what_a_checkpoint_can_hold():
    policy = SwapConfig.of(lambda request: [Placement(resident=np.arange(2), held=[2], lookahead=np.int64(1))]).policy
    placement = planner_of(profile_of(2)).choose(0, policy, Room(1 << 30))
    assert json.dumps([sorted(placement.resident), sorted(placement.held), placement.lookahead]) == "[[0, 1], [2], 1]"


def refusal_of(policy, depth=1, replicas=1):
    """Bundle 0 is the embedding, 1 the head's, which is frozen, and 2 to 4 are those of blocks 1 to 3."""
    profile = profile_of(3)
    table, head, *blocks = profile.bundles
    profile = replace(profile, bundles=(table, replace(head, trainable=False), *blocks))
    with pytest.raises(HeadraceError, match=rf"^swap={__name__}\.") as error:
        plans_of(planner_of(profile, depth, replicas=replicas), SwapConfig.of(policy).policy, Room(rates=RATES))
    return str(error.value)


@pytest.mark.parametrize(
    ("choices", "layout", "cause"),
    [
        ({"kept": {1}}, (), "bundles [2] are not held"),
        ({"kept": {1}, "resident": {2}}, (1, 2), "bundles [2] are not held"),
        ({"direct": {2}}, (), "bundles [2], which cannot be read in place"),
        ({"direct": {0}}, (1, 2), "bundles [0], which cannot be read in place"),
        ({"direct": {0}, "resident": {0}}, (), "[0] cannot be both resident and direct"),
        ({"relayed": {2}, "resident": {2}}, (), "[2] cannot be both resident and relayed"),
        ({"kept": {1}, "held": {2}, "offloaded": {1}}, (), "[1] cannot be both kept and offloaded"),
        ({"relayed": {1}}, (), "bundles [1], which are frozen"),
        ({"previewed": {1}}, (), "previewed names bundles [1], which are frozen"),
        ({"previewed": {2}, "resident": {2}}, (), "[2] cannot be both resident and previewed"),
        ({"previewed": {2}, "relayed": {2}}, (), "[2] cannot be both relayed and previewed"),
        ({"deferred": {2}, "previewed": {2}}, (), "[2] cannot be both previewed and deferred"),
        ({"deferred": {1}}, (), "deferred names bundles [1], which are frozen"),
        ({"previewed": {0}, "direct": {0}}, (), "[0] cannot be both previewed and direct"),
        ({"resident": {9}}, (), "resident names [9], but this rank's bundles are [0, 1, 2, 3, 4]"),
        ({"resident": {0, 1, 2, 3, 4}}, (2,), "but this rank's bundles are"),
        ({"offloaded": {0}}, (), "offloaded names [0], but this rank's blocks are [1, 2, 3]"),
        ({"held": 2}, (), "held is 2, but must be a set of bundles"),
        ({"early": {2}}, (), "train.update decides"),
        ({"wave": 1}, (2,), "waves cannot run in a pipeline"),
        ({"wave": 0}, (), "wave is 0, but must be a whole number of 1 or more"),
        ({"wave": 1, "wave_start": 5}, (), "wave_start is 5, but must be a whole number from 0 to 4"),
        ({"parts": 5}, (), "parts is 5, but must be a whole number from 1 to 4"),
        ({"lookahead": 1.5}, (), "lookahead is 1.5"),
    ],
)
def test_an_unsound_placement_is_refused(choices, layout, cause):
    assert cause in refusal_of(lambda request: [Placement(**choices)], *layout)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (lambda request: [], "yields no placement"),
        (lambda request: None, "must yield placements, but returned None"),
        (lambda request: Placement(), "must yield placements, but returned Placement("),
        (lambda request: [{"kept": []}], "which is not a Placement"),
        (lambda request: (1 / 0 for _ in "a"), f"ZeroDivisionError: division by zero ({__file__}, line "),
        (lambda request: [request.seconds(Placement(resident={9}))], "resident names [9]"),
        (lambda: [], "must be a function of (request)"),
    ],
)
def test_a_broken_policy_is_refused(policy, cause):
    assert cause in refusal_of(policy)


def changed(change, on=0):
    return lambda owners, rank, count: (change if rank == on else list)(looped(owners, rank, count))


def one_by_one(turn, order):
    return [replace(turn, micro_batches=range(at, at + 1)) for at in order]


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        (changed(lambda turns: turns[:-1]), "rank 0 never takes micro-batch 0 back through layer 0"),
        (changed(lambda turns: turns + turns[-1:]), "rank 0 takes micro-batch 0 back through layer 0 2 times"),
        (changed(lambda turns: [*turns, Turn(True, (1,), range(1))]), "forward through layer 1, but owners.layers_of"),
        (changed(lambda turns: [*turns, Turn(False, (4,), range(1))]), "the head has no backward turn"),
        (changed(lambda turns: turns[::-1]), "deadlock: rank 0 waits for ever to take micro-batch 0 back"),
        (changed(lambda turns: [*one_by_one(turns[0], (1, 0)), *turns[1:]]), "sends them in the other order"),
        (changed(lambda turns: [Turn(True, (0, 2), range(2)), *turns[2:]]), "must be neighbours"),
        (changed(lambda turns: [Turn(True, (0,), [0, 1]), *turns[1:]]), "must be a rising range"),
        (changed(lambda turns: [Turn(True, 0, range(2)), *turns[1:]]), "must be a tuple of integers"),
        (changed(lambda turns: [*one_by_one(turns[0], (0, 1)), *turns[1:]], on=1), "ranks 0 and 1 are replicas"),
        (changed(lambda turns: [(True, (0,), range(2))]), "which is not a Turn"),
        (changed(lambda turns: None), "must return a list of turns"),
        (changed(lambda turns: turns[99]), f"IndexError: list index out of range ({__file__}, line "),
        (lambda owners: [], "must be a function of (owners, rank, micro_batches)"),
    ],
)
def test_a_broken_schedule_is_refused(turns, cause):
    owners = Owners.of([0, 1, 0, 1, 0], replicas=2 if "replicas" in cause else 1)
    with pytest.raises(HeadraceError, match=rf"^schedule={__name__}\.") as error:
        plans_of(Planner(profile_of(3), owners, 2, ScheduleConfig.of(turns).schedule), POLICIES["prefetch"])
    assert cause in str(error.value)


def test_a_head_is_spread_only_for_a_schedule_that_can_take_it():
    profile = profile_of(4, head_seconds=40)
    spread, whole = (choose_owners(profile, ScheduleConfig.of(turns), 2, 1, 4) for turns in (looped, in_rounds))
    assert (len(spread.positions[-1]), len(whole.positions[-1])) == (2, 1)


@pytest.mark.parametrize("turns", [in_rounds, *(schedule.turns for schedule in SCHEDULES.values())])
@pytest.mark.parametrize(("wave", "start"), [(1, 0), (2, 2), (3, 4)])
def test_waves_keep_every_pass_of_any_schedule(turns, wave, start):
    waved = ScheduleConfig.of(lambda *layout: in_waves(turns(*layout), wave, start)).schedule  # which checks that
    inner = [turn for turn in waved.turns(Owners.of([0] * 5), 0, 7) if turn.layers[0] >= start]
    numbers = [micro // wave for turn in inner for micro in turn.micro_batches]
    assert numbers == sorted(numbers)


def hoarding(owners, rank, count):
    """Its turns are so short that two ranks each reuse the slot of a message which the other has yet to take."""
    return [turn for whole in looped(owners, rank, count) for turn in one_by_one(whole, whole.micro_batches)]


def test_a_deadlock_that_only_the_programs_show_names_the_plugin():
    config = ScheduleConfig.of(hoarding)
    planner = Planner(profile_of(3), Owners.of([0, 1, 0, 1, 0]), 6, config.schedule)
    with (
        pytest.raises(HeadraceError, match=r"^schedule=.*hoarding: .* deadlock at rank"),
        blaming_programs(swap=SwapConfig(), schedule=config),
    ):
        plans_of(planner, POLICIES["prefetch"])
    with pytest.raises(ProgramError), blaming_programs(swap=SwapConfig(), schedule=ScheduleConfig()):
        plans_of(planner, POLICIES["prefetch"])


def test_a_policy_may_ask_for_as_many_parts_as_the_kernel_sums():
    assert MOST_PARTS == fused._MOST_PARTS
