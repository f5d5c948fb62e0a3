"""`headrace plan` for machines whose GPUs share their links and their host."""

import functools
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

from framework.cli.plan import preview_for
from framework.distributed import transport
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from framework.plan.profile import Rates, Route
from framework.profiling import rates, stopwatch
from framework.profiling.dry_run import Basis, communicators
from framework.profiling.estimates import Hardware
from framework.store.state import FULL
from tests.plan.models import planner_of, profile_of

WORDS = ["model=qwen3_4b", "model.init=random", "model.shape.num_hidden_layers=4", "swap=prefetch"]
WORDS += ["swap.gpu_memory=24GiB", "train.batch_size=8", "train.micro_batch_size=1"]
GIB = 1 << 30


@functools.cache
def job():
    return prepare(compose(WORDS), Target(True, 2, 24 * GIB))


def planned(replicas=1, **hardware):
    basis = Basis.estimated(job().chain, job().settings, Hardware(**{"gpus": 2, "tflops": 600} | hardware), 24 * GIB)
    return basis.plan(job().settings, 2 // replicas, replicas)


@pytest.mark.parametrize("replicas", [1, 2])
def test_each_weakness_of_a_machine_makes_its_step_longer(replicas):
    usual = planned(replicas).step_seconds
    assert planned(replicas, peer_link=25.001).step_seconds < usual  # the same rate, on a connection of its own
    weaknesses = {"p2p": False}, {"link_widths": (16, 4)}, {"link_widths": (4, 16)}, {"host_bandwidth": 40}
    for weakness in (*weaknesses, {"cores": 4}):
        assert planned(replicas, **weakness).step_seconds > usual, weakness


def test_one_gpu_shares_nothing():
    expected = Rates(25e9, 25e9, 63e9, 150e12 / 360, 0.7, 0.6, 25e9, 1e-3, 3e9, 150e12, half_update=0.75)
    assert replace(Hardware().rates, device_update=expected.device_update) == expected


def test_a_plan_states_its_machine_and_counts_the_memory_of_nccl():
    title, *lines = preview_for(compose(WORDS), Hardware(gpus=2, p2p=False, link_widths=(16, 4)))
    assert "pcie4 (x16, x4), with 12.5 GB/s between GPUs (through host memory" in title and "of 150 GB/s" in title
    assert len(re.findall("512.* for NCCL", "\n".join(lines))) == 2
    alone = Basis.estimated(job().chain, job().settings, Hardware(), 24 * GIB)
    assert planned().rooms[0].workspace == alone.room.workspace + GIB // 2


@pytest.mark.parametrize(("depth", "replicas", "tied"), [(1, 1, True), (1, 3, False), (4, 1, True), (3, 2, False)])
def test_the_communicators_that_are_counted_are_those_that_a_run_makes(depth, replicas, tied):
    planner = planner_of(profile_of(7, tied), depth, 8, replicas=replicas)
    made = set(transport.communicators(planner.channels()).values())
    expected = [sum(rank in members for members in made) for rank in planner.owners.ranks]
    assert communicators(planner.profile, planner.owners) == expected


@pytest.mark.parametrize(
    ("hardware", "message"),
    [
        ({"link_widths": (16,)}, "--link-widths needs one of .* for each GPU, and --gpus is 2"),
        ({"link_widths": (16, 3)}, "--link-widths needs one of 1, 2, 4, 8, 16"),
        ({"host_bandwidth": 0}, "--host-bandwidth is 0, but must be above 0"),
        ({"p2p": False, "peer_link": 100}, "cannot exceed its 25 GB/s"),
    ],
)
def test_an_impossible_machine_is_refused(hardware, message):
    with pytest.raises(HeadraceError, match=message):
        Hardware(gpus=2, **hardware)


def test_like_cards_in_other_slots_do_not_share_timings(tmp_path, monkeypatch):
    monkeypatch.setattr(stopwatch, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(rates, "_measure", mock.Mock(side_effect=[rates.Rates(*[25e9] * 4), rates.Rates(*[6e9] * 4)]))
    uploads = []
    for slot in ("0000:01:00", "0000:02:00", "0000:01:00"):
        monkeypatch.setattr(rates, "slot_of", lambda _, slot=slot: slot)
        uploads.append(rates.measure_rates(World(torch.device("cpu")), torch.float32, FULL).upload)
    assert uploads == [25e9, 6e9, 25e9]


def test_messages_are_timed_between_fast_links_and_across_machines():
    assert rates.pair_to_time(["a"] * 4, [24, 25, 23, 24]) == (0, 3)
    assert rates.pair_to_time(["a"] * 4, [6, 25, 24, 6]) == (1, 2)
    assert rates.pair_to_time(["a"] * 2, [6, 25]) == (1, 0)
    assert rates.pair_to_time(["a", "a", "b", "b"], [25, 25, 6, 6]) == (0, 3)


@pytest.mark.parametrize(
    ("through_host", "peer", "route"), [(True, 10, Route.HOST), (False, 22, Route.LINKS), (False, 200, Route.APART)]
)
def test_the_route_of_running_ranks_is_recognised(monkeypatch, through_host, peer, route):
    monkeypatch.setattr(transport, "uses_shared_memory", lambda gpus: through_host)
    world = mock.Mock(rank=1, gather=lambda value: [value] * 2)
    found = rates._beside_others(world, ["a", "a"], Rates(20, 20, 30, 1e3, 0.5, 0.8, peer))
    assert (found.route, found.host_bandwidth) == (route, 0.5 * 40 + 0.8 * 60)
