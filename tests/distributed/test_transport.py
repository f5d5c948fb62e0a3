"""NCCL is given its device, and a machine that it cannot work on is told what to change."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from framework.cli import doctor
from framework.distributed import machine, transport
from framework.distributed.links import Links
from framework.distributed.world import World
from framework.engine import lanes
from framework.errors import HeadraceError
from framework.plan.program import Channel
from tests.support.jobs import Job, train

GPU = torch.device("cuda", 1)
# The first of two ranks on one machine, whose GPUs are in another order than their ranks.
FIRST_OF_TWO = SimpleNamespace(rank=0, device=GPU, gather=lambda own: [own, (own[0], 0) if own else own])


@pytest.fixture
def docker(monkeypatch):
    """Two GPUs with no peer-to-peer access, and 64 MiB of /dev/shm."""
    monkeypatch.setattr(machine, "free_shared_memory", lambda: 64 << 20)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *gpus: False)
    with mock.patch.dict("os.environ"):
        yield monkeypatch


@pytest.mark.parametrize(
    ("peer_access", "variable", "warns"),
    [(False, None, True), (True, None, False), (True, "NCCL_P2P_DISABLE", True), (False, "NCCL_SHM_DISABLE", False)],
)
def test_a_small_dev_shm_is_named_where_it_is_used(docker, warnings_logged, peer_access, variable, warns):
    docker.setattr(torch.cuda, "can_device_access_peer", lambda *gpus: peer_access)
    if variable:
        docker.setenv(variable, "1")
    transport.prepare_nccl(FIRST_OF_TWO, {(0, 1)})
    assert ["64.0 MiB free" in text and "--shm-size" in text for text in warnings_logged()] == [True] * warns
    assert doctor._shared_memory(range(2)).startswith("!!" if warns else "ok")


def test_nccl_gets_the_ranks_device_and_its_refusal_gets_a_remedy(docker):
    def new_group(ranks, timeout, backend, device_id=None):
        if backend == "nccl":
            assert device_id == GPU
            raise dist.DistBackendError("NCCL error\nLast error:\nError while creating segment /dev/shm/nccl-a")

    docker.setattr(dist, "new_group", new_group)
    with pytest.raises(HeadraceError, match=r"cannot connect ranks 0, 1: .*/dev/shm/nccl-a .*--shm-size=1g"):
        Links(FIRST_OF_TWO, [Channel("forward", (0, 1))])


def test_every_lane_takes_the_ranks_device_first(device, monkeypatch):
    """On another GPU than the first, a thread that did not would open a context there."""
    used = {}
    monkeypatch.setattr(lanes, "use_in_this_thread", lambda own: used.update({threading.current_thread().name: own}))
    train(World(device), Job(early=True, clip_norm=None, rows=6))
    assert {used[f"headrace {lane}"] for lane in ("optimizer", "upload", "download")} == {device}
