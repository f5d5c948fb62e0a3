"""Machines unlike the usual one, on mocks of what torch reports there."""

import os
import subprocess
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from framework.cli import doctor
from framework.distributed import gpus, machine, transport
from framework.distributed.world import ParallelConfig, World, settled
from framework.errors import HeadraceError
from framework.plan.planner import Footprint, Room
from framework.plan.program import Channel
from framework.profiling import budget, planning
from tests.support.jobs import Job
from tests.support.launching import base_job, run_launch

GIB, CPU, GPU = 1 << 30, torch.device("cpu"), torch.device("cuda", 0)
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver by ..."


def settle_seeing(world, uuids_by_rank, share_gpu=False, **environment):
    """Gives the rank's GPU, how many ranks have it, and the machine that NCCL is told of. Or else the refusal."""
    visible = uuids_by_rank[world.rank]
    cores = machine.Cores.of(CPU)
    cuda = {
        "init": lambda: None,
        "set_device": lambda device: None,
        "device_count": lambda: len(visible),
        "get_device_properties": lambda device: SimpleNamespace(uuid=visible[device.index]),
    }
    with (
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(machine.Cores, "of", lambda device: cores),
        mock.patch.dict("os.environ", environment),
    ):
        try:
            own = settled("auto", ParallelConfig(share_gpu=share_gpu), world.rank, world.size)
        except HeadraceError as refusal:
            return str(refusal)
        return own.device.index, own.gpu_sharers, os.environ.get("NCCL_HOSTID")


def test_ranks_may_each_see_all_gpus_or_only_their_own(on_ranks):
    assert on_ranks(2, CPU, settle_seeing, ["ab", "ab"]) == [(0, 1, None), (1, 1, None)]
    assert on_ranks(2, CPU, settle_seeing, ["a", "b"]) == [(0, 1, None), (0, 1, None)]


@pytest.mark.parametrize(("uuids", "sharers"), [(["a", "b", "b"], "1, 2"), (["ab"] * 3, "0, 2")])
def test_ranks_that_share_a_gpu_are_refused_on_all(on_ranks, uuids, sharers):
    (message,) = set(on_ranks(3, CPU, settle_seeing, uuids))
    assert f"given to ranks {sharers}: there are 3 ranks but only 2 GPUs" in message
    assert "parallel.share_gpu=true" in message


def settle_with_nccls_switch(world):
    return settle_seeing(world, ["a", "a"], share_gpu=True, NCCL_MULTI_RANK_GPU_ENABLE="1")


def test_sharers_pose_as_machines_unless_nccl_is_told_to_accept_them(on_ranks):
    assert on_ranks(2, CPU, settle_seeing, ["a", "a"], True) == [(0, 2, "headrace-0"), (0, 2, "headrace-1")]
    assert on_ranks(2, CPU, settle_with_nccls_switch) == [(0, 2, None)] * 2


def test_a_gpu_that_nccl_cannot_see_gets_a_remedy():
    with (
        pytest.raises(HeadraceError, match=r"invalid device ordinal.*--gpu-bind=none"),
        transport.explaining_failure(Channel("forward", (0, 1)), GPU),
    ):
        raise dist.DistBackendError("NCCL error\nLast error:\nCuda failure 101 'invalid device ordinal'")


def test_cuda_is_refused_with_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(HeadraceError, match="finds no GPU"):
        gpus.choose_device("cuda", 0)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (TOO_OLD, r"driver is too old: it supports CUDA 12\.4, .* built for CUDA 13\.0\. Update .* for CUDA 12\."),
        ("Error 803: system has unsupported display driver", r"CUDA cannot start: Error 803: .*nvidia-smi"),
    ],
)
def test_a_driver_that_cannot_start_is_named_as_the_cause(monkeypatch, error, cause):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError(error)))
    with pytest.raises(HeadraceError, match=f"{cause}.*device=cpu") as refusal:
        settled("auto", ParallelConfig(), 0, 1)
    assert gpus.choose_device("cpu", 0) == CPU
    *others, last = doctor.examine()
    assert last.startswith("!!  GPUs") and str(refusal.value).startswith(last.partition("can use none. ")[2])
    assert not any("ulimit" in line or "pinning" in line for line in (*others, last))


@pytest.mark.parametrize(
    ("held", "asked", "given", "warning"),
    [(0, None, 50, "shares the host's"), (10, None, 60, "shares the host's"), (0, 80, 80, None), (0, 120, 100, "only")],
)
def test_unified_memory_is_budgeted_from_the_hosts(monkeypatch, warnings_logged, held, asked, given, warning):
    """CUDA finds almost none free, since the model's files fill the cache."""
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(is_integrated=1))
    monkeypatch.setattr(budget, "free_memory", lambda device: 3 * GIB)
    monkeypatch.setattr(budget, "held_memory", lambda device: held * GIB)
    monkeypatch.setattr(machine, "free_host_memory", lambda: 101 * GIB)
    assert budget.device_budget(World(GPU), asked and asked * GIB) == given * GIB
    assert [warning in text for text in warnings_logged()] == [True] * bool(warning)


@pytest.mark.gpu
@pytest.mark.parametrize("unified", [False, True])
def test_a_plan_in_unified_memory_asks_the_host_for_the_devices_part_too(monkeypatch, unified):
    monkeypatch.setattr(planning, "has_unified_memory", lambda device: unified)
    with Job().engine(World(GPU)) as engine:
        need, planned = engine.plan.footprint.host, engine.planned
        assert planned.rooms[0].host_need(engine.plan.footprint) == need + unified * planned.device_bytes(0)


def test_unified_memory_holds_the_store_the_slots_and_the_workspace():
    footprint = Footprint(slots=1, resident=2, kept=4, host=8)
    assert [Room(workspace=16, device_is_host=unified).host_need(footprint) for unified in (False, True)] == [8, 31]


@pytest.mark.parametrize(
    ("ranks", "given", "started", "expected"),
    [(2, None, False, "32"), (2, "1", False, "1"), (2, "1", True, "1"), (1, None, False, None), (2, None, True, None)],
)
def test_several_ranks_get_more_work_queues_unless_the_user_chose(warnings_logged, ranks, given, started, expected):
    with (
        mock.patch.dict("os.environ", {gpus.WORK_QUEUES: given} if given else {}, clear=True),
        mock.patch.object(torch.cuda, "is_initialized", lambda: started),
    ):
        gpus.widen_work_queues(ranks, share_gpu=False)
        assert os.environ.get(gpus.WORK_QUEUES) == expected
    assert [f"{gpus.WORK_QUEUES}=32" in text for text in warnings_logged()] == [True] * (started and not given)


def test_ranks_that_share_a_gpu_keep_the_default_work_queues():
    with mock.patch.dict("os.environ", clear=True), mock.patch.object(torch.cuda, "is_initialized", lambda: False):
        gpus.widen_work_queues(4, share_gpu=True)
        assert gpus.WORK_QUEUES not in os.environ


STOPPING_WHERE_CUDA_STARTS = """
import os, torch
from framework.cli import main

def start(*args):
    print(os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS"), flush=True)
    os._exit(0)

torch.cuda.is_available = torch.cuda.device_count = torch.cuda.init = torch.distributed.is_initialized = start
main(["train.steps=1"])
"""


@pytest.mark.slow
def test_the_command_line_sets_the_work_queues_before_it_touches_cuda():
    environment = {key: value for key, value in os.environ.items() if key != gpus.WORK_QUEUES} | {"WORLD_SIZE": "2"}
    command = [sys.executable, "-c", STOPPING_WHERE_CUDA_STARTS]
    assert subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200).stdout == "32\n"


@pytest.mark.gpu
def test_ranks_on_one_gpu_train_through_nccls_shared_memory(tmp_path):
    """That is the transport of cards with no peer-to-peer access."""
    if torch.cuda.nccl.version() < (2, 30):
        pytest.skip("before 2.30, NCCL refuses two ranks on one GPU unless it joins them by sockets")
    words, check = base_job(tmp_path, Job(tied=True))
    words += ["device=cuda", "parallel.share_gpu=true", "train.compile=false"]
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    nccl = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_P2P_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_DEBUG": "INFO"}
    log = run_launch(words, tmp_path, ranks=2, CUDA_VISIBLE_DEVICES=first_gpu, **nccl).stdout
    assert "via SHM" in log and "via NET" not in log
    check(tmp_path / "run")


def test_torchs_note_on_a_missing_context_stays_off_the_console(recwarn):
    with mock.patch.multiple(torch.cuda, init=lambda: None, device_count=lambda: 1):
        assert gpus.choose_device("cuda", 0) == GPU
    for text in ("Attempting to run cuBLAS, but there was no current CUDA context! Attempting to set", "Another"):
        warnings.warn(text, stacklevel=1)
    assert [str(warning.message) for warning in recwarn] == ["Another"]
