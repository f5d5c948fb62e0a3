"""`headrace eval RUN` gives the figures of the run's last evaluation, whatever the run was."""

import contextlib
import io
import json
from unittest import mock

import pytest
import torch

from framework.cli import evaluate
from framework.distributed.world import World
from framework.errors import HeadraceError
from tests.support.adapters import ADD_TOKENS, Variant, word_tokenizer
from tests.support.jobs import Job, ragged_rows, tiny_model
from tests.support.launching import metrics, run_here, run_on, saved, write_rows
from tests.support.preferences import job_words, other_model
from tests.support.scoring import ScoringJob

CPU = torch.device("cpu")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def own_references(tmp_path, monkeypatch):
    monkeypatch.setattr("framework.job.other_models.reference.cache_folder", lambda: tmp_path / "cache")


def evaluated(world, *words):
    with (
        mock.patch("framework.distributed.world.joined", lambda *_: contextlib.nullcontext(world)),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        evaluate.main([*map(str, words), "--json"])
    return json.loads(printed.getvalue() or "null")


def assert_repeated(run):
    assert evaluated(World(CPU), run) == pytest.approx(metrics(run)[-1], rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("dpo", "lora.rank=2 model.quantize=nf4"),
        pytest.param("dpo", "", marks=slow),
        pytest.param("dpo", "model.init=random", marks=slow),
        pytest.param("dpo", f"lora.rank=2 lora.dora=true {ADD_TOKENS}", marks=slow),
        pytest.param("kto", "lora.rank=2 data.pack=true data.seq_len=32", marks=slow),
    ],
    ids=["quantized", "full", "random", "tokens", "kto"],
)
def test_the_reference_is_the_model_as_the_run_began_with_it(tmp_path, name, more):
    words = job_words(tmp_path, name, {}, *more.split())
    tiny_model(hidden_size=64, intermediate_size=64, num_hidden_layers=2).save_pretrained(tmp_path / "base")
    word_tokenizer().save_pretrained(tmp_path / "base")
    assert_repeated(run_here(words))


@slow
def test_preferences_on_top_of_an_adapter_and_on_two_ranks(on_ranks, tmp_path):
    first = run_here(job_words(tmp_path, "orpo", {}, "lora.rank=2", f"output_dir={tmp_path}/first"))
    run = run_here(job_words(tmp_path, "dpo", {}, f"lora.adapter={first}/adapter"))
    assert_repeated(run)
    assert on_ranks(2, CPU, evaluated, run) == [pytest.approx(metrics(run)[-1], rel=1e-4), None]
    merged = evaluated(World(CPU), run / "model", run / "config.yaml")
    assert merged["eval_loss"] == pytest.approx(metrics(run)[-1]["eval_loss"], rel=1e-4)


@slow
@pytest.mark.parametrize(
    "case",
    [
        Variant(tokens="grown", tied=True, keys=("lora.dora=true", "lora.train=[*norm]", "lora.rslora=true")),
        Variant(tokens="spare", keys=("lora.train=[lm_head]", "lora.targets=[q_proj]")),
        Variant(tokens="grown", options=None),
        Variant("qwen3_moe", keys=("lora.experts=true", "train.freeze=[layers.0]")),
    ],
    ids=["all at once", "head in full", "no lora", "experts"],
)
def test_added_tokens_and_adapters_on_a_mix(tmp_path, case):
    sources = f"[{tmp_path}/rows.jsonl[:5],{tmp_path}/rows.jsonl[5:]]"
    assert_repeated(run_here(case.words(tmp_path, f"data.train={sources}", f"data.eval={sources}")))


@slow
@pytest.mark.parametrize(("objective", "lora"), [("reward", True), ("classify", True), ("classify", False)])
def test_score_heads(tmp_path, objective, lora):
    assert_repeated(run_here(ScoringJob(objective, lora).saved(tmp_path)))


def test_a_classifier_takes_rows_that_lack_some_of_its_classes(tmp_path):
    job = ScoringJob("classify")
    run = run_here(job.saved(tmp_path))
    (tmp_path / "good.jsonl").write_text(
        "".join(json.dumps(row) + "\n" for row in job.rows() if row["label"] == "good")
    )
    words = f"data.eval={tmp_path}/good.jsonl", "objective=classify", "train.precision=fp32"
    alone, with_its_run = (evaluated(World(CPU), subject, *words) for subject in (run / "model", run))
    assert alone["eval_loss"] == pytest.approx(with_its_run["eval_loss"], rel=1e-4)
    with pytest.raises(HeadraceError, match="a new head needs two or more"):
        evaluated(World(CPU), tmp_path / "base", *words)


def test_a_model_that_is_its_own_reference_gives_a_warning(tmp_path, warnings_logged):
    assert evaluated(World(CPU), *job_words(tmp_path, "dpo", {}))["eval_margin"] == pytest.approx(0, abs=1e-6)
    assert any("The model is its own reference" in warning for warning in warnings_logged())


@slow
def test_distillation(tmp_path):
    other_model().save_pretrained(tmp_path / "teacher")
    assert_repeated(run_here(job_words(tmp_path, "distill", {"teacher": tmp_path / "teacher"}, "lora.rank=2")))


@pytest.mark.gpu
def test_with_a_gpus_defaults(tmp_path):
    """The best step is loaded into a running engine, exported, and evaluated anew."""
    world, defaults = World(torch.device("cuda", 0)), ["train.precision=null", "train.compile=null", "device=cuda"]
    job = Job(rows=8, batch_size=4, lengths=(24, 24))
    write_rows(tmp_path / "held.jsonl", ragged_rows(4, 24, 24, seed=5))
    choosing = [f"data.eval={tmp_path}/held.jsonl", "train.steps=4", "train.eval_every=1", "checkpoint.best=true"]
    run = run_on(world, saved(tmp_path, job, *defaults, *choosing, "optimizer.lr=0.1"))
    losses = [line["eval_loss"] for line in metrics(run) if "eval_loss" in line]
    assert losses[-1] > 1.02 * (best := min(losses)), "the test could not tell the best step from the last"
    assert evaluated(world, run)["eval_loss"] == pytest.approx(best, rel=2e-3)
