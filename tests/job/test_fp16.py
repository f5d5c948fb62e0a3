"""`train.precision=fp16`, from the config to the export."""

import functools
import json
import logging
import math

import pytest
import torch

from framework.checkpoint.offline import export_checkpoint
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.evaluation.standalone import evaluate, with_export_of
from framework.job.precision import choose_precision
from framework.job.prepare import Target, prepare
from framework.optim import loss_scale
from tests.support import preferences
from tests.support.jobs import Job
from tests.support.launching import assert_same_tensors, metrics, run_here, run_on, saved, stored
from tests.support.scoring import ScoringJob

FP16 = "train.precision=fp16"


@pytest.fixture
def start_at(monkeypatch):
    """Sets the first loss scale."""
    first = functools.partial(functools.partial, loss_scale.LossScale)
    return lambda scale: monkeypatch.setattr("framework.engine.builder.LossScale", first(scale))


def steps_of(run, *keys):
    return [tuple(line[key] for key in keys) for line in metrics(run) if "loss" in line]


def test_a_run_recovers_from_overflows_and_resumes_among_them_bit_for_bit(tmp_path, start_at, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "framework")
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 3)
    start_at(2.0**26)
    words, whole, broken = saved(tmp_path, Job(lr=1e-2), FP16), tmp_path / "run", tmp_path / "broken"
    run_here([*words, "train.steps=18"])
    scales, overflowed, losses = zip(*steps_of(whole, "loss_scale", "overflowed", "loss"), strict=True)
    skipped = overflowed.index(False)
    assert skipped > 5, "more than would end a run that diverges"
    assert scales[: skipped + 1] == tuple(2.0 ** (26 - at) for at in range(skipped + 1))
    assert max(scales[skipped:]) > min(scales) and losses[-1] < losses[0] - 0.2
    assert "Step 1 changes no weights: its gradient overflowed fp16 at a loss scale of 67108864" in caplog.text

    for steps in (3, skipped + 1, 18):
        run_here([*words, f"train.steps={steps}", f"output_dir={broken}"])
    keys = "loss", "grad_norm", "loss_scale"
    assert steps_of(broken, *keys) == steps_of(whole, *keys)
    assert_same_tensors(broken / "model", whole / "model")

    assert {tensor.dtype for tensor in stored(whole / "model").values()} == {torch.float16}
    assert json.loads((whole / "model/config.json").read_text())["dtype"] == "float16"
    assert_same_tensors(export_checkpoint(whole, None), whole / "model")
    config, _ = with_export_of(whole, compose([], whole / "config.yaml"))
    assert evaluate(config, World(torch.device("cpu"))).loss == pytest.approx(metrics(whole)[-1]["eval_loss"])


def test_a_gradient_that_overflows_at_the_least_scale_ends_the_run(tmp_path, start_at, monkeypatch):
    monkeypatch.setattr(loss_scale, "LEAST", 2.0**40)
    start_at(2.0**42)
    with pytest.raises(HeadraceError, match="5 steps in a row were not finite"):
        run_here(saved(tmp_path, Job(), FP16, "train.steps=20"))
    assert steps_of(tmp_path / "run", "overflowed") == [(True,)] * 2 + [(False,)] * 5


def with_weight(folder, name, value, *more):
    words, model = saved(folder, Job(), FP16, *more), Job().model()
    model.get_parameter(name).data.fill_(value)
    model.save_pretrained(folder / "base")
    return words


def test_activations_that_overflow_are_named_as_the_cause(tmp_path, warnings_logged):
    with pytest.raises(HeadraceError, match="5 steps in a row were not finite"):
        run_here(with_weight(tmp_path, "model.norm.weight", 6e4, "train.steps=20"))
    assert len(metrics(tmp_path / "run")) == 5
    assert any("too large for fp16" in warning for warning in warnings_logged())


@pytest.mark.parametrize("more", [(), ("lora.rank=4", "model.quantize=nf4")])
def test_a_weight_that_fp16_cannot_hold_is_refused_by_name(tmp_path, more):
    with pytest.raises(HeadraceError, match=r"layers\.1\.mlp\.up_proj\.weight has a value of size 1e\+05"):
        run_here(with_weight(tmp_path, "model.layers.1.mlp.up_proj.weight", 1e5, *more))


@pytest.mark.parametrize("setting", ["train.update=early", "optimizer.weights=stochastic"])
def test_what_fp16_rules_out_is_refused_by_name_and_keeps_an_old_gpu_in_bf16(tmp_path, setting, warnings_logged):
    words = ["model.path=base", "train.clip_norm=null", setting]
    with pytest.raises(HeadraceError, match=f"fp16 does not work with {setting}"):
        compose([*words, FP16])
    assert choose_precision(compose(words), on_gpu=True, without_bf16=True) == "bf16"
    assert setting in warnings_logged()[0]


@pytest.mark.parametrize(
    ("asked", "without_bf16", "began", "chosen", "said"),
    [
        ("null", False, None, "bf16", None),
        ("null", True, None, "fp16", "no fast bf16, so this runs in fp16"),
        ("null", True, "bf16", "bf16", "this run began in it"),
        ("null", False, "fp16", "fp16", "began in fp16"),
        ("bf16", True, None, "bf16", None),
    ],
)
def test_the_default_follows_the_gpu_and_the_run(tmp_path, caplog, asked, without_bf16, began, chosen, said):
    caplog.set_level(logging.INFO, "framework")
    config = compose(saved(tmp_path, Job(), f"train.precision={asked}", "train.compile=false"))
    job = prepare(config, Target(True, 1, None, without_bf16=without_bf16), began=began and {"train.precision": began})
    assert job.config.train.precision == chosen
    lines = [record.message for record in caplog.records if record.name == "framework.job.precision"]
    assert [said in line for line in lines] == [True] * bool(said)


def preference_words(name, *more, **keys):
    return lambda folder: preferences.job_words(folder, name, keys, *(word.format(folder) for word in more))


def sft_words(*more):
    return lambda folder: saved(folder, Job(), *more)


VARIANTS = {
    "qlora": sft_words("lora.rank=4", "model.quantize=nf4"),
    "dpo": preference_words("dpo", beta=0.1),
    "muon": sft_words("optimizer=muon"),
    "dora": sft_words("lora.rank=4", "lora.dora=true"),
    "fp8 base": sft_words("lora.rank=4", "model.quantize=fp8"),
    "8-bit moments": sft_words("optimizer.moments=8bit"),
    "packed": sft_words("data.pack=true", "data.seq_len=48", "train.batch_size=2"),
    "compiled": sft_words("train.compile=true"),
    **{name: preference_words(name, beta=0.1) for name in ("orpo", "simpo", "kto")},
    "distill": preference_words("distill", "objective.teacher={}/base", sft_weight=1),
    # At the job's own rate, noise of the size of fp16's rounding moves the third norm by over 1% in fp32 too.
    "reward": lambda folder: [*ScoringJob("reward").saved(folder), "optimizer.lr=3e-3"],
    "classify": ScoringJob("classify").saved,
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "qlora" else pytest.mark.slow) for name in VARIANTS]
)
def test_a_kind_of_job_follows_its_fp32_run(tmp_path, start_at, name):
    start_at(256.0)
    words = VARIANTS[name](tmp_path)
    run_here(words)
    run_here([*words, FP16, f"output_dir={tmp_path}/half"])
    half, exact = (steps_of(tmp_path / run, "loss", "grad_norm") for run in ("half", "run"))
    assert len(exact) > 1
    torch.testing.assert_close(half, exact, rtol=1e-2, atol=0)


def from_scale(world, words, scale):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("framework.engine.builder.LossScale", functools.partial(loss_scale.LossScale, scale))
        return run_on(world, words)


@pytest.mark.gpu
def test_on_a_gpu_fp16_follows_bf16_within_a_percent_and_recovers_from_an_overflow(on_ranks, tmp_path):
    """Compiled, as by default. Every step has all the rows, so skipped steps only delay the curve."""
    job, gpu = Job(rows=16, batch_size=16, micro_batch_size=4), torch.device("cuda", 0)
    words = saved(tmp_path, job, "device=cuda", "train.steps=50")
    on_ranks(1, gpu, run_on, [*words, "train.precision=bf16"])
    on_ranks(1, gpu, from_scale, [*words, FP16, f"output_dir={tmp_path}/half"], 2.0**24)
    half = steps_of(tmp_path / "half", "loss", "overflowed")
    taken = [loss for loss, overflowed in half if not overflowed]
    assert half[0][1] and len(taken) >= 35 and math.isfinite(taken[-1]) and taken[-1] < 0.9 * taken[0]
    assert taken == pytest.approx([loss for (loss,) in steps_of(tmp_path / "run", "loss")][: len(taken)], rel=1e-2)
