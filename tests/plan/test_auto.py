import contextlib
import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from framework.errors import HeadraceError
from framework.plan.auto import auto
from framework.plan.planner import Room
from framework.plan.policies import POLICIES
from framework.plan.profile import BundleProfile, Cost, LayerProfile, Passes, Profile, Rates
from framework.plan.saving import Saving, Trade, levels_by_worth
from framework.plan.simulator import simulate
from framework.plan.timeline import Delay
from framework.profiling.layer_profiler import Workspace
from framework.profiling.planning import Planned
from framework.report.batch_advice import micro_batches_to_hide_uploads
from tests.plan.models import planner_of, plans_of, profile_of

RATES = Rates(upload=2e4, download=2e4, host_update=4e3, device_update=1e6, busy_link=0.8, busy_update=0.6)
PLANNER = planner_of(profile_of(8), micro_batches=3)


def placed(budget, planner=PLANNER, host=None, **rates):
    (plan, *_) = plans_of(planner, auto, Room(budget, host=host, rates=replace(RATES, **rates)))
    return plan


@settings(max_examples=20)
@given(
    st.integers(30_000, 400_000),
    st.sampled_from([5e2, 4e3, 1e5]),
    st.sampled_from([1e3, 2e4]),
    st.booleans(),
    st.booleans(),
)
def test_auto_keeps_its_budget_and_is_not_behind_a_fixed_policy_that_fits(budget, cpu, link, tied, early):
    planner = replace(planner_of(profile_of(8, tied), micro_batches=3), early=early)
    rates, seconds = replace(RATES, host_update=cpu, upload=link, download=link), {}
    for name, policy in POLICIES.items():
        with contextlib.suppress(HeadraceError):
            (plan,) = plans_of(planner, policy, Room(budget, 1000, rates=rates))
            assert plan.footprint.device + 1000 <= budget
            seconds[name] = simulate([plan.training], planner.profile, [rates])[0].seconds
    assert not seconds or seconds["auto"] <= 1.01 * min(seconds.values())


def with_partial_levels(planner):
    """Half the activations cost a tenth of a forward pass more, and a quarter cost half of one."""
    levels = (Saving.NARROW, Cost(Passes(1, 2.5), 2048)), (Saving.MATMULS, Cost(Passes(1, 2.1), 4096))
    stem, *blocks, head = planner.profile.layers
    layers = stem, *(replace(block, partial=levels) for block in blocks), head
    return replace(planner, profile=replace(planner.profile, layers=layers))


def test_blocks_save_more_as_memory_grows_and_part_is_never_worse_than_all_or_nothing():
    planner, seen, gains = with_partial_levels(PLANNER), [], []
    for budget in (70_000, 110_000, 140_000, 400_000):
        with_levels, without = (placed(budget, each, host_update=1e6) for each in (planner, PLANNER))
        assert with_levels.footprint.device <= budget
        seen.append({with_levels.training.placement.saving(block) for block in range(1, 9)})
        rates = [replace(RATES, host_update=1e6)]
        ours, theirs = (simulate([plan.training], planner.profile, rates)[0].seconds for plan in (with_levels, without))
        gains.append(theirs / ours)
    assert Saving.MATMULS in seen[1] and Saving.ALL not in seen[1] and seen[-1] == {Saving.ALL}
    assert min(gains) > 0.995 and max(gains) > 1.03


@pytest.mark.parametrize(
    ("fixed", "levels"),
    [(0, [Saving.NARROW, Saving.MATMULS, Saving.ALL]), (6, [Saving.MATMULS, Saving.ALL]), (100, [Saving.ALL])],
)
def test_the_more_keeping_a_block_costs_anyway_the_more_it_saves(fixed, levels):
    trades = {Saving.NARROW: (2, 0.5), Saving.MATMULS: (4, 0.9), Saving.ALL: (8, 1)}
    assert levels_by_worth({level: Trade(fixed + size, gain) for level, (size, gain) in trades.items()}) == levels


def test_with_room_for_everything_nothing_is_streamed_or_recomputed():
    placement = placed(10**7).training.placement
    assert (len(placement.resident), len(placement.kept)) == (10, 8)


def test_with_room_for_one_micro_batchs_activations_they_go_one_at_a_time():
    placement = placed(340_000, upload=2e3, download=2e3).training.placement
    assert (len(placement.resident), len(placement.kept), placement.wave) == (10, 8, 1)


def test_spare_memory_goes_to_the_first_layers_and_the_last_blocks():
    placement = placed(150_000, upload=2e3, download=2e3, host_update=1e3).training.placement
    assert (placement.resident, placement.kept) == ({0, 2}, {8})
    assert (placement.wave, placement.wave_start) == (1, 8)


def test_blocks_with_more_gradient_than_activations_are_not_kept_in_waves():
    layers = [replace(layer, kept_bytes=layer.kept_bytes // 8) for layer in PLANNER.profile.layers]
    planner = replace(PLANNER, profile=replace(PLANNER.profile, layers=tuple(layers)))
    placement = placed(150_000, planner, host_update=1e6).training.placement
    assert (len(placement.kept), placement.wave) == (8, None)


def test_the_slower_the_cpu_the_more_updates_cross_the_link():
    placements = [placed(120_000, host_update=cpu, upload=5e3).training.placement for cpu in (1e6, 2e3, 1e1)]
    counts = [len(placement.relayed | placement.previewed) for placement in placements]
    assert 0 == counts[0] < counts[1] < counts[2]


def test_previews_serve_a_cpu_that_keeps_up_with_the_step_and_relays_one_that_does_not():
    busy, overwhelmed = (placed(120_000, host_update=cpu, upload=5e3, download=5e3).training for cpu in (4e3, 1e2))
    assert busy.placement.previewed and not busy.placement.relayed
    assert overwhelmed.placement.relayed and not overwhelmed.placement.previewed
    rates = [replace(RATES, host_update=4e3, upload=5e3, download=5e3)]
    seconds = simulate([busy], PLANNER.profile, rates)[0].seconds
    for relayed in (frozenset(), busy.placement.previewed):
        (without,) = PLANNER.plans([replace(busy.placement, previewed=frozenset(), relayed=relayed)])
        assert seconds < 0.95 * simulate([without.training], PLANNER.profile, rates)[0].seconds


def test_moments_are_deferred_only_where_that_makes_the_weights_come_sooner():
    rates = {"host_update": 3e3, "upload": 2e3, "download": 2e3}
    assert not placed(120_000, **rates).training.placement.deferred
    program = placed(120_000, **rates, half_update=0.6).training
    (without,) = PLANNER.plans([replace(program.placement, deferred=frozenset())])
    rates = [replace(RATES, **rates, half_update=0.6)]
    ours, theirs = (simulate([each], PLANNER.profile, rates)[0].seconds for each in (program, without.training))
    assert ours < 0.97 * theirs


def test_a_host_budget_comes_before_speed():
    free = placed(150_000, host_update=1e6)
    assert placed(150_000, host=free.footprint.host - 1, host_update=1e6).footprint.host < free.footprint.host


def test_where_nothing_fits_the_host_the_least_is_asked_of_it():
    assert placed(150_000, host=1, host_update=1e6).footprint.host <= placed(150_000, host=60_000).footprint.host


def test_on_the_cpu_the_devices_memory_counts_against_the_host():
    (free,) = plans_of(PLANNER, auto, room := Room(10**7, rates=RATES, device_is_host=True))
    (plan,) = plans_of(PLANNER, auto, replace(room, host=free.footprint.device - 1))
    assert plan.footprint.host + plan.footprint.device < free.footprint.device


def test_a_refusal_names_the_least_that_would_do():
    with pytest.raises(HeadraceError, match=r"needs at least \d+\.\d KiB .* has 1000 B"):
        placed(1000)


def test_replicas_on_a_slow_link_take_longer_waves_which_hide_their_gathers_and_scatters():
    planner = planner_of(profile_of(8), micro_batches=4, replicas=4)
    rates = replace(RATES, peer=1500, host_update=1e6)
    training = placed(260_000, planner, **vars(rates)).training
    assert training.placement.wave == 2
    single = planner.plans([replace(training.placement, wave=1)])[0].training
    seconds = [simulate([program], planner.profile, [rates])[0].seconds for program in (training, single)]
    assert seconds[0] < 0.95 * seconds[1]


def frozen_planner(micro_batches):
    """Its blocks take 1 s to upload, and a micro-batch takes 0.25 s forward and 0.5 s back."""
    bundles = [BundleProfile((0,), 64, 2, trainable=False), BundleProfile((17,), 64, 2, trainable=False)]
    for layer in range(1, 17):
        bundles += [BundleProfile((layer,), 10_240, 2, trainable=False), BundleProfile((layer,), 64, 2)]
    block = LayerProfile(16, Passes(0.25, 0.5), Passes(0.25, 0.4), kept_bytes=40_000)
    profile = Profile((LayerProfile(0), *[block] * 16, LayerProfile(16, Passes(0, 0.1))), tuple(bundles))
    return planner_of(profile, micro_batches=micro_batches)


def planned_in(budget, planner):
    room = Room(budget, rates=replace(RATES, upload=20_480))
    return Planned(planner, [room], plans_of(planner, auto, room), Workspace())


def test_where_uploads_are_the_limit_frozen_residents_are_spread_out_and_the_link_stays_busy():
    planned = planned_in(170_000, frozen_planner(2))
    bundles, resident = planned.planner.profile.bundles, planned.plans[0].training.placement.resident
    blocks = sorted(bundles[bundle].layers[0] for bundle in resident if bundles[bundle].count == 10_240)
    assert len(blocks) >= 4 and min(later - earlier for earlier, later in itertools.pairwise(blocks)) >= 3
    assert all(bundle in resident for bundle, each in enumerate(bundles) if each.trainable)
    uploads = 16 - len(blocks)  # in seconds, for the forward pass. The backward pass hides its own
    assert planned.step_seconds < 1.05 * (uploads + 16 * 2 * 0.5)


def test_the_batch_that_is_said_to_hide_the_uploads_does():
    def lost(planned):
        return planned.forecast[0].lost()[Delay.TRANSFERS] / planned.step_seconds

    small = planned_in(170_000, frozen_planner(1))
    count = micro_batches_to_hide_uploads(small)
    assert lost(small) > 0.3 and count <= 4 and lost(planned_in(170_000, frozen_planner(count))) < 0.05
