"""Any model, layout, schedule and placement gives programs that the checker accepts, and that keep their budget."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.plan.fixed import most_frugal
from framework.plan.passes.balance import choose_owners
from framework.plan.passes.checker import ProgramError, check
from framework.plan.placement import Placement
from framework.plan.planner import Room
from framework.plan.policies import POLICIES
from framework.plan.profile import Rates
from framework.plan.program import Channel, Kind, Role
from framework.plan.schedules import SCHEDULES, ScheduleConfig
from tests.plan.models import planner_of, plans_of, profile_of

RATES = Rates(upload=2e4, download=2e4, host_update=4e3, device_update=1e6, peer=2e4)


@st.composite
def planners(draw, most_ranks=64):
    random = draw(st.randoms(use_true_random=True))
    ranks = random.choice([1, most_ranks, random.randint(2, 4), random.randint(2, most_ranks)])
    depth = random.choice([count for count in range(1, ranks + 1) if ranks % count == 0])
    blocks, micro_batches = max(depth - 2, 1) + random.randint(0, 12), random.randint(1, 9)
    profile = profile_of(blocks, tied=random.random() < 0.5, head_seconds=random.choice([1, 4, 12, 40]))
    schedule, owners, head = random.choice(list(SCHEDULES)), None, None
    if random.random() < 0.5:
        owners = sorted([*range(depth), *random.choices(range(depth), k=blocks + 2 - depth)])
        if not SCHEDULES[schedule].one_stage:
            random.shuffle(owners)
            head = random.sample(range(depth), random.randint(0, min(depth, micro_batches - 1)))
    planner = planner_of(profile, depth, micro_batches, schedule, ranks // depth, owners, head)
    if schedule == "zero_bubble" and owners is None and random.random() < 0.5:
        config = ScheduleConfig(schedule)  # with no room for state, which spreads the stem
        spread = choose_owners(profile, config, depth, ranks // depth, micro_batches, state_room=0)
        planner = replace(planner, owners=spread)
    planner = replace(planner, paces_updates=planner.schedule.fills_bubbles and random.random() < 0.5)
    return replace(planner, early=random.random() < 0.5, rounds=random.choice([1, 1, 3])), random


def any_placement(random):
    def some(values):
        return frozenset(value for value in values if random.random() < 0.5)

    def policy(request):
        staying, kept = some(request.bundles), some(request.blocks)
        others = [bundle for bundle in request.bundles if bundle not in staying]
        previewed = some(others)
        others = [bundle for bundle in others if bundle not in previewed]
        relayed = some(others)
        yield Placement(
            resident=staying,
            deferred=some(others) - relayed,
            previewed=previewed,
            direct=some(bundle for bundle in others if request.profile.bundles[bundle].readable_in_place),
            held=some(request.bundles) | set(request.profile.bundles_of(kept)),
            relayed=relayed,
            kept=kept,
            offloaded=some(request.blocks) - kept,
            lookahead=random.randint(0, 2),
            parts=random.randint(1, 4),
            wave=random.randint(1, 5) if request.allows_waves else None,
            wave_start=random.randint(0, request.profile.head),
        )

    return policy


def assert_sound(planner, random):
    plans = plans_of(planner, any_placement(random))  # which checks them
    owners, actions = planner.owners, [action for plan in plans for action in plan.training.actions]
    passes = Counter((a.index, a.micro_batch) for a in actions if a.kind in (Kind.BACKWARD, Kind.LOSS))
    everything = [(layer, micro) for layer in range(owners.head + 1) for micro in range(planner.micro_batches)]
    assert passes == dict.fromkeys(everything, owners.replicas)
    finished = Counter(action.index for action in actions if action.kind is Kind.FINISH)
    assert finished == {index: bundle.shards for index, bundle in enumerate(planner.profile.bundles)}
    whole = [a for a in actions if a.kind in (Kind.UPDATE, Kind.EARLY_UPDATE) or a.lane == "relay 0"]
    assert Counter(action.index for action in whole) == finished
    deferred = Counter(bundle for plan in plans for bundle in plan.training.placement.deferred)
    assert Counter(action.index for action in actions if action.kind is Kind.MOMENTS) == deferred


@given(planners())
def test_any_placement_is_sound(drawn):
    assert_sound(*drawn)


@pytest.mark.slow
@pytest.mark.timeout(900)
@settings(max_examples=1000)
@given(planners())
def test_many_more_placements_are_sound(drawn):
    assert_sound(*drawn)


def peak_bytes(program, profile):
    """Replays the program, with each activation and each waiting gradient as an allocation of its own."""
    live, peak = {}, 0
    for action in program.actions:
        if action.kind is Kind.FORWARD and action.index in program.placement.kept:
            live[action.index, action.micro_batch] = profile.layers[action.index].kept_bytes
        if action.kind in (Kind.FORWARD, Kind.BACKWARD, Kind.LOSS):
            peak = max(peak, sum(live.values()))
        if action.kind is Kind.BACKWARD:
            live.pop((action.index, action.micro_batch), None)
        live |= {part: profile.bundles[part.owner].weight_bytes for part in action.writes if part.role is Role.PART}
        for buffer in action.reads:
            live.pop(buffer, None)
    return peak + sum(program.slots) + sum(profile.bundles[b].state_bytes for b in program.placement.resident)


@settings(max_examples=20)
@given(planners(), st.sampled_from(list(POLICIES)))
def test_a_budget_is_kept(drawn, name):
    """It lies a little above the least that the policy needs, which must itself be accepted."""
    planner, random = drawn
    frugal = POLICIES["on_demand" if name == "auto" else name]
    least = max(
        plan.footprint.device for plan in plans_of(planner, lambda request: iter([most_frugal(frugal, request)]))
    )
    budget = 1000 + int(least * random.choice([1, 1.2, 2, 4]))
    for plan in plans_of(planner, POLICIES[name], Room(budget, workspace=1000, rates=RATES)):
        assert 1000 + max(peak_bytes(each, planner.profile) for each in (plan.training, plan.evaluation)) <= budget


def _without_a_wait(actions, at):
    return {at: replace(actions[at], waits=actions[at].waits[1:])}


def _off_its_channel(actions, at):
    return {at: replace(actions[at], lane=Channel("nowhere", actions[at].lane.ranks))}


def _doing_nothing(actions, at):
    return {at: replace(actions[at], kind=Kind.RELEASE, reads=(), writes=())}


BREAKS = {
    "a lost wait": (lambda action: action.waits, _without_a_wait),
    "a lost message": (lambda action: isinstance(action.lane, Channel), _off_its_channel),
    "a lost action": (lambda a: a.kind in (Kind.FETCH, Kind.GATHER, Kind.SCATTER, Kind.RECEIVE), _doing_nothing),
}


@pytest.mark.parametrize("name", BREAKS)
@settings(max_examples=25)
@given(planners(most_ranks=8).filter(lambda drawn: len(drawn[0].owners.ranks) > 1))
def test_a_program_that_is_broken_on_purpose_is_caught(name, drawn):
    (planner, random), (applies, change) = drawn, BREAKS[name]
    programs = [plan.training for plan in plans_of(planner, any_placement(random))]
    victim, at = random.choice([(p, at) for p in programs for at, action in enumerate(p.actions) if applies(action)])
    changes = change(victim.actions, at)
    programs[victim.rank] = replace(victim, actions=tuple(changes.get(n, a) for n, a in enumerate(victim.actions)))
    with pytest.raises(ProgramError):
        check(programs, planner.profile)


@pytest.mark.parametrize(
    ("choice", "kind", "to_start", "cause"),
    [
        ("previewed", Kind.UPDATE, True, "a second time"),
        ("previewed", Kind.UPDATE, False, "before the store's update"),
        ("deferred", Kind.MOMENTS, True, "that the weights' update needs"),
        ("deferred", Kind.MOMENTS, False, "that the moments need"),
    ],
)
def test_the_rest_of_an_update_at_the_wrong_time_is_caught(choice, kind, to_start, cause):
    planner = planner_of(profile_of(4), micro_batches=2)
    program = planner.plans([Placement(**{choice: frozenset({1})}, lookahead=1)])[0].training
    (update,) = (action for action in program.actions if action.kind is kind and action.index == 1)
    others = [action for action in program.actions if action is not update]
    with pytest.raises(ProgramError, match=cause):
        check([replace(program, actions=(update, *others) if to_start else (*others, update))], planner.profile)


@pytest.mark.parametrize("offloaded", [(), (1, 2)])
@pytest.mark.parametrize("wave", [None, 1, 8])
def test_a_policy_is_told_a_long_steps_true_memory(wave, offloaded):
    kept, held = frozenset({4}), frozenset({4, 5})
    placement = Placement(kept=kept, held=held, offloaded=frozenset(offloaded), lookahead=2, parts=4)
    asked = []

    def policy(request):
        offer = replace(placement, wave=wave, wave_start=4)
        asked.append((10**9 - request.spare(offer), request.host_excess(offer)))
        yield offer

    (plan,) = plans_of(planner_of(profile_of(4), micro_batches=31), policy, Room(10**9, host=1))
    assert asked == [(plan.footprint.device, plan.footprint.host - 1)]


def test_a_budget_is_kept_where_that_estimate_is_too_low(monkeypatch):
    monkeypatch.setattr("framework.plan.planner.extrapolated", lambda footprint_at, *_: footprint_at(1))
    planner = planner_of(profile_of(4), micro_batches=24)
    (plan,) = plans_of(planner, POLICIES["auto"], Room(150_000, rates=RATES))
    assert peak_bytes(plan.training, planner.profile) <= 150_000
