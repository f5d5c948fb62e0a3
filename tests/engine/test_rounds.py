"""A step that runs in rounds gives the result of plain PyTorch."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from framework.cli.plan import preview_for
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.profiling import planning
from framework.profiling.estimates import Hardware
from tests.support.faults import Delays, mixing, offloading
from tests.support.jobs import Job, assert_matches, finish, merged, train, train_plainly
from tests.support.launching import base_job, run_here

LONG = Job(rows=17, batch_size=10, micro_batch_size=1)
SIX = replace(LONG, changes={"num_hidden_layers": 6})
QWEN = ["model=qwen3_4b", "model.init=random", "swap.gpu_memory=24GiB", "swap=prefetch"]


def in_rounds_of(size):
    return mock.patch.object(planning, "round_sizes", lambda *_: [size])


def train_in_rounds(world, job, placing=contextlib.nullcontext):
    """With NaN in every free slot, and with lanes that are held up."""
    with in_rounds_of(2), placing(), job.engine(world) as engine, Delays("any", 0.001).installed():
        assert engine.planned.planner.rounds > 2
        return finish(engine, job)


@pytest.mark.parametrize(
    ("ranks", "job", "placing"),
    [
        (1, replace(LONG, tied=True), offloading),
        (1, replace(LONG, policy="on_demand", frozen="layers.1"), contextlib.nullcontext),
        (1, SIX, mixing),
        (1, replace(SIX, early=True, clip_norm=None), mixing),
        (2, replace(LONG, tied=True, owners=[0, 1, 0, 1, 1], head_owners=[0]), offloading),
        (2, replace(LONG, replicas=2), contextlib.nullcontext),
        (2, replace(LONG, replicas=2, policy="on_demand", early=True, clip_norm=None), contextlib.nullcontext),
        (2, replace(LONG, schedule="gpipe", policy="resident"), contextlib.nullcontext),
    ],
    ids=["tied", "frozen", "mixed", "early", "spread head", "replicas", "early replicas", "gpipe"],
)
def test_rounds_change_nothing(on_ranks, device, ranks, job, placing):
    assert_matches(job, merged(on_ranks(ranks, device, train_in_rounds, job, placing)), train_plainly(job))


def test_rounds_draw_the_dropout_of_the_whole_step(device):
    job = replace(LONG, architecture="gpt2", changes={"resid_pdrop": 0.2})
    assert_matches(job, train_in_rounds(World(device), job), train(World(device), job))


def test_a_step_that_does_not_fit_runs_in_rounds_and_resumes_in_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words, check = base_job(tmp_path, Job(rows=130, batch_size=64, micro_batch_size=1))
    run_here([*words, "swap=prefetch", "swap.gpu_memory=400KiB", "train.time_limit=0s"])
    run_here([*words, "swap=prefetch"])
    sizes = {json.loads(file.read_text())["layout"]["round_size"] for file in Path("run").rglob("manifest.json")}
    assert len(sizes) == 1 and 0 < sizes.pop() < 64
    check(Path("run"))


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(["train.batch_size=640"], marks=pytest.mark.slow),
        ["train.batch_size=192", "swap.host_memory=80GiB"],
    ],
    ids=["device", "host"],
)
def test_a_large_batch_is_planned_in_rounds(words):
    lines = preview_for(compose([*QWEN, *words, "train.micro_batch_size=4"]), Hardware())
    assert any("rounds of 8 micro-batches" in line for line in lines)


def test_a_million_micro_batches_are_refused():
    with pytest.raises(HeadraceError, match="1,000,000 micro-batches for each replica, but the limit is 10,000"):
        preview_for(compose([*QWEN, "train.batch_size=1000000", "train.micro_batch_size=1"]), Hardware())
