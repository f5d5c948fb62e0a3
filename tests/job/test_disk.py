"""Training with frozen weights on disk."""

import contextlib
import errno
import logging
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from framework.checkpoint.directory import readable
from framework.checkpoint.offline import export_checkpoint
from framework.distributed import machine
from framework.distributed.world import World
from framework.engine.engine import Engine
from framework.errors import HeadraceError
from framework.plan.placement import Placement
from framework.plan.policies import POLICIES
from framework.plan.saving import Saving
from framework.profiling import budget, planning
from framework.profiling.layer_profiler import LayerProfiler
from framework.store import disk
from tests.support.faults import Delays
from tests.support.jobs import Job
from tests.support.launching import assert_same_tensors, figures, run_here, run_on, saved
from tests.support.preferences import job_words, other_model
from tests.support.quantized import save_quantized
from tests.support.sweeps import slowly

CPU = torch.device("cpu")
DEEP = Job("llama", {"num_hidden_layers": 9, "intermediate_size": 64}, lr=1e-2)
# Uncompiled, since a process's second run may take other graphs than its first, which round differently.
WORDS = ("lora.rank=4", "swap=prefetch", "train.compile=false")


@pytest.fixture
def words(tmp_path):
    return saved(tmp_path, DEEP, *WORDS)


@contextlib.contextmanager
def short_of_memory():
    """Sends all that may go to the disk. It gives the list of the bundles that are read from there."""
    reads, read = [], disk.SpillFile.read

    def noting(file, key, *args):
        reads.append(key)
        read(file, key, *args)

    with (
        mock.patch.object(budget, "spill_threshold", return_value=0),
        mock.patch.object(disk.SpillFile, "read", noting),
    ):
        yield reads


def spill_files(folder):
    """Those that this process has open. They have no names."""
    links = []
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            links.append(os.readlink(descriptor))
    return [link for link in links if link.startswith(str(folder))]


def run_from_disk(world, words, folder, replicas=1):
    with short_of_memory() as reads:
        run_on(world, [*words, f"swap.disk={folder}/spill", f"output_dir={folder}/spilled"], replicas)
    assert len(reads) > 6
    assert not spill_files(folder / "spill") and not list((folder / "spill").iterdir())


def assert_same_run(one, other):
    assert figures(one) == figures(other)
    for export in ("model", "adapter"):
        assert_same_tensors(one / export, other / export)


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        pytest.param(1, "train.precision=bf16", marks=pytest.mark.slow),
        pytest.param(1, "model.quantize=mxfp4 swap=on_demand", marks=pytest.mark.slow),
        (1, "model.quantize=fp8 swap=auto swap.gpu_memory=256KiB"),
        pytest.param(2, "model.quantize=nf4", marks=pytest.mark.slow),
        pytest.param(2, "schedule=1f1b", marks=pytest.mark.slow),
        (2, "model.quantize=nf4 parallel.data=2"),
    ],
)
def test_a_run_from_the_disk_has_the_same_bits(on_ranks, device, tmp_path, words, ranks, more):
    words, replicas = [*words, *more.split()], 2 if "parallel" in more else 1
    if device.type == "cuda" and "swap=auto" in more:
        pytest.skip("on a GPU, so small a model stays resident")
    on_ranks(ranks, device, run_on, words, replicas)
    on_ranks(ranks, device, run_from_disk, words, tmp_path, replicas)
    assert_same_run(tmp_path / "spilled", tmp_path / "run")


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "format", ["mxfp4", *(pytest.param(name, marks=pytest.mark.slow) for name in ("nf4-double", "fp4", "fp8", "int4"))]
)
def test_a_published_checkpoint_from_the_disk_has_the_same_bits(on_ranks, device, tmp_path, format, ranks):
    job = Job("gpt_oss" if format == "mxfp4" else "llama", DEEP.changes | {"num_hidden_layers": 6}, lr=1e-2)
    words = saved(tmp_path, job, *WORDS)
    save_quantized(job.model(), format, tmp_path / "base")
    on_ranks(ranks, device, run_on, words)
    on_ranks(ranks, device, run_from_disk, words, tmp_path)
    assert_same_run(tmp_path / "spilled", tmp_path / "run")


@pytest.mark.parametrize("lane", ["disk", *slowly("upload", "compute")])
def test_a_slow_lane_changes_nothing(device, tmp_path, words, lane):
    run_on(World(device), words)
    with Delays(lane, 0.001).installed() as poison:
        run_from_disk(World(device), words, tmp_path)
    assert not poison.complaints
    assert_same_run(tmp_path / "spilled", tmp_path / "run")


def test_a_job_that_host_memory_cannot_hold_is_told_of_the_disk_and_fits_with_it(tmp_path, words, caplog):
    caplog.set_level(logging.INFO, "framework")
    words = [*words, "swap.host_memory=900KiB"]
    with mock.patch.object(machine, "used_host_memory", return_value=0):
        with pytest.raises(HeadraceError, match=r"It should fit with swap\.disk=FOLDER\.$"):
            run_here(words)
        run_here([*words, f"swap.disk={tmp_path}/spill"])
    assert re.search(r"disk +[\d.]+ KiB of frozen weights.*stream from the disk \(blocks 0-8\)", caplog.text, re.S)


def run_beside_a_slow_disk(world, words, folder, room):
    with (
        mock.patch.object(budget, "spill_threshold", return_value=room),
        mock.patch.object(planning, "measure_disk", return_value=1e3),
    ):
        run_on(world, [*words, f"swap.disk={folder}/spill", f"output_dir={folder}/spilled"])


def round_size_of(run):
    return readable(run / "checkpoints")[0][0].manifest.layout["round_size"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "more", "room"),
    [
        (1, "swap.gpu_memory=256KiB", 1000 * 1024),
        (2, "swap.gpu_memory=320KiB schedule.owners=[0,0,1,0,1,0,1,0,1,0,1]", 620 * 1024),
    ],
)
def test_auto_takes_rounds_where_they_spare_a_slow_disk(on_ranks, tmp_path, ranks, more, room):
    job = replace(DEEP, rows=32, batch_size=16, micro_batch_size=1)
    words = saved(tmp_path, job, *WORDS, "swap=auto", "data.eval=null", *more.split())
    on_ranks(ranks, CPU, run_on, words)
    on_ranks(ranks, CPU, run_beside_a_slow_disk, [*words, "train.steps=1"], tmp_path, room)
    size = round_size_of(tmp_path / "spilled")
    assert round_size_of(tmp_path / "run") is None and 0 < size < 16
    on_ranks(ranks, CPU, run_beside_a_slow_disk, words, tmp_path, 2**30)  # which needs no disk
    assert round_size_of(tmp_path / "spilled") == size
    assert_same_run(tmp_path / "spilled", tmp_path / "run")


def test_memory_that_compiling_takes_sends_more_to_the_disk(tmp_path, words, caplog):
    caplog.set_level(logging.INFO, "framework")
    held, run = [0], LayerProfiler.run

    def growing(profiler, profile, layers, saving=Saving.NOTHING):
        held[0] += (saving is Saving.ALL) * 1000 * 2**20
        return run(profiler, profile, layers, saving)

    def keeping(request):
        last = request.blocks[-1:]
        yield Placement(kept=frozenset(last), held=frozenset(request.profile.bundles_of(last)))

    with (
        mock.patch.object(machine, "used_host_memory", side_effect=lambda: held[0]),
        mock.patch.object(LayerProfiler, "run", growing),
        mock.patch.dict(POLICIES, prefetch=keeping),
    ):
        run_here([*words, "swap.host_memory=1GiB", f"swap.disk={tmp_path}/spill"])
    assert "stream from the disk (blocks 0-8)" in caplog.text


@pytest.mark.parametrize("value", ["true", "False", ""])
def test_the_key_is_no_switch(words, value):
    with pytest.raises(HeadraceError, match=r"swap\.disk is .* must name a folder"):
        run_here([*words, f"swap.disk={value}"])


def test_the_disk_is_left_alone_when_memory_is_enough(tmp_path, words, caplog):
    caplog.set_level(logging.INFO, "framework")
    run_here([*words, f"swap.disk={tmp_path}/spill"])
    assert re.search("disk +not needed", caplog.text)
    assert not (tmp_path / "spill").exists()


def test_a_disk_with_nothing_to_hold_is_a_warning(tmp_path, warnings_logged):
    run_here(saved(tmp_path, Job(), "swap=prefetch", f"swap.disk={tmp_path}"))
    assert warnings_logged() == [
        "swap.disk holds only the blocks' frozen weights, and there are none, so it has no effect."
    ]


@pytest.mark.parametrize(
    "more", [pytest.param([], marks=pytest.mark.slow), ["model.init=random", "model.quantize=nf4"]]
)
def test_a_run_resumes_to_and_from_the_disk(tmp_path, words, more):
    words = [*words, *more, "data.eval=null"]
    run_here([*words, "train.steps=3"])
    run_from_disk(World(CPU), [*words, "train.steps=1"], tmp_path)
    run_here([*words, "train.steps=2", f"output_dir={tmp_path}/spilled"])
    run_from_disk(World(CPU), [*words, "train.steps=3"], tmp_path)
    assert_same_run(tmp_path / "spilled", tmp_path / "run")
    exported = export_checkpoint(tmp_path / "spilled", None)
    assert_same_tensors(exported, tmp_path / "run/model")


@contextlib.contextmanager
def from_step(step, patch):
    real = Engine.step
    with contextlib.ExitStack() as stack:

        def stepping(engine, *args):
            if engine.steps + 1 == step:
                stack.enter_context(patch)
            return real(engine, *args)

        with mock.patch.object(Engine, "step", stepping):
            yield


def test_a_disk_that_fails_ends_the_job_and_costs_no_checkpoint(tmp_path, words):
    words = [*words, "checkpoint.every=1"]
    run_here(words)
    failing = mock.patch.object(os, "preadv", side_effect=OSError(errno.EIO, "Input/output error"))
    with from_step(3, failing), pytest.raises(HeadraceError, match=r"swap\.disk=.*spill failed .*Input/output error"):
        run_from_disk(World(CPU), words, tmp_path)
    checkpoints, faults = readable(tmp_path / "spilled/checkpoints")
    assert (checkpoints[0].manifest.progress.step, faults) == (2, {})
    run_from_disk(World(CPU), words, tmp_path)
    assert_same_run(tmp_path / "spilled", tmp_path / "run")


def test_a_full_disk_is_refused_before_any_weight_is_read(tmp_path, words):
    with (
        mock.patch.object(disk, "free_space", return_value=1000),
        mock.patch("framework.model.hf.conversion.StoredWeights.__call__", side_effect=AssertionError),
        pytest.raises(HeadraceError, match=r"needs .* for this rank's weights, but has 1000 B free"),
    ):
        run_from_disk(World(CPU), words, tmp_path)


def test_deleting_the_folder_does_not_harm_a_running_job(tmp_path, words):
    run_here(words)

    @contextlib.contextmanager
    def deleting():
        shutil.rmtree(tmp_path / "spill")
        yield

    with from_step(2, deleting()), short_of_memory():
        run_here([*words, f"swap.disk={tmp_path}/spill", f"output_dir={tmp_path}/spilled"])
    assert_same_run(tmp_path / "spilled", tmp_path / "run")


def test_a_teacher_from_the_disk_gives_the_same_bits(device, tmp_path, warnings_logged):
    other_model(num_hidden_layers=8).save_pretrained(tmp_path / "other")
    words = job_words(tmp_path, "distill", {"teacher": tmp_path / "other"})
    run_from_disk(World(device), words, tmp_path)
    run_on(World(device), words)
    assert figures(tmp_path / "spilled") == figures(tmp_path / "run")
    assert_same_tensors(tmp_path / "spilled/model", tmp_path / "run/model")
    assert warnings_logged() == []
