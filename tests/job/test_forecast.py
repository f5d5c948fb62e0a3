"""The forecast counts the passes that an objective adds to a step."""

import logging
import re

import pytest
import torch

from framework.cli.plan import preview_for, preview_here
from framework.distributed.machine import used_host_memory
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.profiling.estimates import Hardware
from framework.sizes import parse_size
from tests.support.jobs import tiny_config
from tests.support.launching import run_here
from tests.support.preferences import job_words, other_model

WIDE = {"hidden_size": 2048, "intermediate_size": 8192, "max_position_embeddings": 2048}
GIB = 2**30
CPU = torch.device("cpu")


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


def host_gib(text):
    """The student's on all ranks, and the teacher's."""
    sizes = [re.findall(rf"([\d.]+ \w+) {words}", text) for words in ("offloaded to host", "of host memory in all")]
    return [sum(parse_size("size", size) for size in some) / GIB for some in sizes]


def test_the_teacher_s_head_takes_no_host_memory(tmp_path):
    def teacher_gib(vocabulary):
        tiny_config(num_hidden_layers=6, vocab_size=vocabulary, **WIDE).save_pretrained(tmp_path / "wide")
        words = [f"model.path={tmp_path}/wide", "objective=distill", f"objective.teacher={tmp_path}/wide"]
        return host_gib(plan(tmp_path, *words))[1]

    assert teacher_gib(2**18) - teacher_gib(2**8) == pytest.approx(2**18 * 2048 * 2 / GIB, abs=0.1)


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ("swap.host_memory=2GiB", "The teacher takes about .* leaves the student no host memory"),
        ("swap.gpu_memory=256MiB", "The teacher takes about .* leaves the student no GPU memory"),
        ("swap.gpu_memory=1GiB", r"of GPU memory.* Of the budgets, the teacher takes about"),
    ],
)
def test_a_refusal_names_what_the_teacher_takes(tmp_path, budget, message):
    with pytest.raises(HeadraceError, match=message):
        plan(tmp_path, "objective=distill", f"objective.teacher={folder_of(tmp_path, 24)}", budget)


def test_both_models_share_the_host_s_budget(tmp_path):
    words = ["objective=distill", f"objective.teacher={folder_of(tmp_path, 24)}"]
    student, teacher = host_gib(plan(tmp_path, *words))
    assert host_gib(plan(tmp_path, *words, f"swap.host_memory={student + teacher + 0.2}GiB")) == [student, teacher]
    with pytest.raises(HeadraceError, match=r"of host memory on the machine.* the teacher takes about"):
        plan(tmp_path, *words, f"swap.host_memory={student + teacher - 0.2}GiB")


def test_the_student_spills_what_the_teacher_s_buffers_displace(tmp_path):
    words = ["objective=distill", f"objective.teacher={folder_of(tmp_path, 24)}", f"swap.disk={tmp_path}"]
    text = plan(tmp_path, *words, f"model.path={folder_of(tmp_path, 24)}", "lora.rank=8", "swap.host_memory=5GiB")
    assert sum(host_gib(text)) <= 5 - 3 + 0.05  # a process is taken to hold 3 GiB


def test_a_plan_for_this_machine_counts_the_teacher_s_host_memory(tmp_path):
    tiny_config().save_pretrained(tmp_path / "student")
    tiny_config(num_hidden_layers=4, hidden_size=64, intermediate_size=2**20).save_pretrained(tmp_path / "teacher")
    words = [f"model.path={tmp_path}/student", "data.seq_len=16", "swap=prefetch", "train.batch_size=2"]
    words += [f"swap.host_memory={used_host_memory() + GIB}B"]
    assert "Predicted" in "".join(preview_here(World(CPU), compose(words)))
    with pytest.raises(HeadraceError, match=r"of host memory on .* the teacher takes about .* 3\.0 GiB of host"):
        preview_here(World(CPU), compose([*words, "objective=distill", f"objective.teacher={tmp_path}/teacher"]))
