"""The forecast counts the passes that an objective adds to a step."""

import logging
import re

import pytest

from framework.cli.plan import preview_for
from framework.job.compose import compose
from framework.profiling.estimates import Hardware
from tests.support.jobs import tiny_config
from tests.support.launching import run_here
from tests.support.preferences import job_words, other_model

WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "max_position_embeddings": 2048}
GIB = 2**30


def folder_of(tmp_path, blocks):
    tiny_config(num_hidden_layers=blocks, **WIDE).save_pretrained(tmp_path / str(blocks))
    return tmp_path / str(blocks)


def plan(tmp_path, *more, **hardware):
    words = [f"model.path={folder_of(tmp_path, 6)}", "model.kernels=false", "data.seq_len=2048", "swap=prefetch"]
    words += ["swap.gpu_memory=24GiB", "train.batch_size=8", "train.micro_batch_size=2", *more]
    return "\n".join(preview_for(compose(words), Hardware(**hardware)))


def seconds(text):
    """The step's, and those of its other passes by purpose."""
    others = {name: float(value) for value, name in re.findall(r"([\d.e-]+) s for ([a-z ]+)", text)}
    return float(re.search(r"([\d.e-]+) s a step", text)[1]), others


def test_the_base_as_reference_adds_a_forward_pass_and_kto_two_more(tmp_path):
    plain, none = seconds(plan(tmp_path, "lora.rank=8"))
    step, others = seconds(plan(tmp_path, "lora.rank=8", "objective=kto"))
    assert not none and 0.2 < others["the reference"] / plain < 0.4
    assert others["mismatched replies"] == pytest.approx(2 * others["the reference"], rel=0.01)
    assert step == pytest.approx(plain + sum(others.values()), rel=0.01)


def test_a_reference_that_runs_before_training_adds_nothing(tmp_path):
    assert seconds(plan(tmp_path, "objective=dpo"))[1] == {}
    assert list(seconds(plan(tmp_path, "objective=kto"))[1]) == ["mismatched replies"]


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_teacher_costs_its_blocks_time_and_its_memory(tmp_path, gpus):
    text = plan(tmp_path, "objective=distill", f"objective.teacher={folder_of(tmp_path, 24)}", gpus=gpus)
    reference = seconds(plan(tmp_path, "lora.rank=8", "objective=kto", gpus=gpus))[1]["the reference"]
    assert seconds(text)[1]["the teacher"] == pytest.approx(4 * reference, rel=0.15)
    assert float(re.search(r"of ([\d.]+) GiB on the GPU", text)[1]) < 24
    assert float(re.search(r"([\d.]+) GiB of host memory in all", text)[1]) > 24 * 3 * 2048 * 8192 * 2 / GIB
    assert ("without the other passes" in text) == (gpus > 1)


def test_a_teacher_on_a_slow_disk_takes_the_time_of_its_reads(tmp_path):
    words = ["objective=distill", f"objective.teacher={folder_of(tmp_path, 24)}", f"swap.disk={tmp_path}"]
    text = plan(tmp_path, *words, "swap.host_memory=8GiB", disk_rate=0.1)
    on_disk = float(re.search(r"([\d.]+) GiB on disk", text)[1]) * GIB
    assert seconds(text)[1]["the teacher"] == pytest.approx(on_disk / 0.1e9, rel=0.1)


@pytest.mark.parametrize("name", ["dpo", "distill"])
def test_a_run_s_own_forecast_counts_them_too(tmp_path, caplog, name):
    caplog.set_level(logging.INFO, "framework")
    other_model().save_pretrained(tmp_path / "other")
    keys = {"teacher": tmp_path / "other"} if name == "distill" else {}
    run_here(job_words(tmp_path, name, keys, "swap=auto", "lora.rank=4", "train.steps=1", "data.eval=null"))
    step, others = seconds(caplog.text)
    assert 0 < others["the teacher" if keys else "the reference"] < step
