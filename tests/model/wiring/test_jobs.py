"""Whole jobs on models whose blocks share state: other objectives, adapters, precisions and resumes."""

import pytest
import torch

from framework.optim.loss_scale import LossScale
from tests.job.test_quantized import LORA, assert_trained_as, save_decoded
from tests.model.wiring.test_language_models import CPU, WiredJob
from tests.objectives.test_preferences import assert_same_lines
from tests.support import preferences
from tests.support.jobs import train_plainly
from tests.support.launching import metrics, run_here, run_on, saved
from tests.support.lora import with_pefts_lora
from tests.support.quantized import save_quantized

pytestmark = pytest.mark.slow


def with_adapted_blocks(model, seed, target_modules):
    """peft's all-linear would adapt the projection of the per-layer embeddings too."""
    linear = [name for name, part in model.named_modules() if type(part) is torch.nn.Linear and ".layers." in name]
    return with_pefts_lora(model, seed, target_modules=linear)


@pytest.mark.parametrize(
    ("name", "architecture", "ranks"),
    [("dpo", "gemma4_text", 2), ("kto", "dory", 1), ("distill", "gemma3n_text", 2), ("distill", "gemma4_text", 1)],
)
def test_a_reference_without_adapters_and_a_teacher(on_ranks, tmp_path, monkeypatch, name, architecture, ranks):
    monkeypatch.setattr(preferences, "tiny_model", WiredJob(architecture).model)
    monkeypatch.setattr(preferences, "with_pefts_lora", with_adapted_blocks)
    keys, more, teacher = {"beta": 0.3}, [*LORA], None
    if name == "distill":
        teacher = WiredJob(architecture, {"hidden_size": 48}).model().eval()
        teacher.save_pretrained(tmp_path / "teacher")
        keys, more = {"temperature": 2.0}, [f"objective.teacher={tmp_path}/teacher"]
    words = preferences.job_words(tmp_path, name, keys, *more, "train.micro_batch_size=3")
    on_ranks(ranks, CPU, run_on, words)
    assert_same_lines(tmp_path / "run", preferences.train_plainly(name, keys, teacher is None, teacher))


@pytest.mark.parametrize("architecture", ["gemma4_text", "dory"])
def test_a_resume_in_another_layout(on_ranks, tmp_path, architecture):
    job = WiredJob(architecture, rows=18)
    words, plain = saved(tmp_path, job), train_plainly(job)
    on_ranks(2, CPU, run_on, [*words, "train.steps=1"])
    on_ranks(2, CPU, run_on, [*words, "train.steps=2", "parallel.data=2"], 2)
    run_here([*words, "train.steps=3"])
    lines = metrics(tmp_path / "run")
    assert [line["grad_norm"] for line in lines if "loss" in line] == pytest.approx(plain.norms, rel=2e-5)
    assert lines[-1]["eval_loss"] == pytest.approx(plain.eval_loss, rel=2e-5)


def test_lora_over_quantized_weights(tmp_path):
    job = WiredJob(changes={"intermediate_size": 64}, rows=17, lr=1e-2)
    words, model = saved(tmp_path, job), job.model()
    plain = save_decoded(model, save_quantized(model, "nf4-double", tmp_path / "base"), tmp_path)
    run_here([*words, *LORA])
    assert_trained_as(plain, tmp_path / "run")


@pytest.mark.parametrize("architecture", ["gemma4_text", "gemma3n_text"])
def test_fp16(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr("framework.engine.builder.LossScale", lambda: LossScale(64.0))
    job = WiredJob(architecture)
    run_here(saved(tmp_path, job, "train.precision=fp16"))
    steps, plain = metrics(tmp_path / "run")[:-1], train_plainly(job)
    assert [step["loss"] for step in steps] == pytest.approx(plain.losses, rel=2e-3)
    assert [step["grad_norm"] for step in steps] == pytest.approx(plain.norms, rel=2e-2)
