"""Evaluations during a run and after it, and the choice of a model by them."""

import json
import os
import shutil
from contextlib import nullcontext
from fractions import Fraction
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from framework.cli import evaluate
from framework.distributed.world import World
from framework.engine.engine import Engine
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.evaluation.history import LossHistory
from framework.job.evaluation.selection import ModelSelection
from framework.job.run_folder.output import OutputFolder
from framework.sizes import parse_period
from tests.support.jobs import Job, ragged_rows
from tests.support.launching import assert_same_tensors, base_job, metrics, run_here, run_on, write_rows

RUN = Path("run")
JOB = Job(rows=8, batch_size=4)
# The held-out loss falls while the model learns which tokens are common, and rises as it learns its rows by heart.
OVERFITTING = ["data.eval=held.jsonl", "train.steps=12", "train.eval_every=1", "optimizer.lr=0.02"]


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [word for word in base_job(tmp_path, JOB)[0] if not word.startswith("train.eval_first")]
    write_rows(tmp_path / "held.jsonl", [*JOB.data()[:3], *ragged_rows(4, seed=5)])
    return words


def losses(run=RUN):
    return {line["step"]: line["eval_loss"] for line in metrics(run) if "eval_loss" in line}


def steps_saved(run=RUN):
    return sorted(int(path.name.removeprefix("step-")) for path in (run / "checkpoints").iterdir())


def plain_figures(folder, file):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    logits = torch.cat([model(torch.tensor([row["input_ids"]])).logits[0, :-1] for row in rows])
    labels = torch.cat([torch.tensor(row["labels"][1:]) for row in rows])
    accuracy = (logits.argmax(1) == labels).sum() / (labels != -100).sum()
    return torch.nn.functional.cross_entropy(logits, labels).item(), accuracy.item()


def test_the_first_and_last_evaluations_are_those_of_plain_pytorch_for_each_source(words, device, warnings_logged):
    more = ["data.eval=[rows.jsonl,held.jsonl]", "train.epochs=3", "optimizer.lr=0.02", "train.compile=false"]
    run_on(World(device), [*words, *more])
    first, *steps, last = metrics(RUN)
    Path("both.jsonl").write_text(Path("rows.jsonl").read_text() + Path("held.jsonl").read_text())
    for line, folder in ((first, "base"), (last, RUN / "model")):
        assert (line["eval_loss"], line["eval_token_accuracy"]) == pytest.approx(plain_figures(folder, "both.jsonl"))
        for source in ("rows", "held"):
            assert line[f"eval_loss/{source}"] == pytest.approx(plain_figures(folder, f"{source}.jsonl")[0], rel=1e-5)
    assert (first["step"], last["step"]) == (0, 6) and last["eval_token_accuracy"] > first["eval_token_accuracy"]
    assert [step["epoch"] for step in steps] == [0.5, 1, 1.5, 2, 2.5, 3]
    assert not [text for text in warnings_logged() if "metrics" in text]


def test_evaluations_and_checkpoints_come_by_epoch_and_the_warm_up_by_ratio(words):
    more = "train.batch_size=3 train.epochs=3 train.eval_every=epoch checkpoint.every=1.5epochs checkpoint.keep=9"
    run_here([*words, *more.split(), "lr_schedule.warmup_ratio=0.3"])
    assert (list(losses()), steps_saved()) == ([0, 3, 6, 8], [4, 8])
    assert [line["lr"] / JOB.lr for line in metrics(RUN) if "lr" in line][:4] == pytest.approx([1 / 3, 2 / 3, 1, 1])


@pytest.mark.parametrize(("every", "due"), [(4, [4, 8]), ("0.3epoch", [3, 6, 9]), (".05epoch", list(range(1, 11)))])
def test_a_period_is_exact(every, due):
    period = parse_period("key", every)
    assert [step for step in range(1, 11) if period.ends_with(step, Fraction(step, 10), Fraction(1, 10))] == due


def test_a_warm_up_that_outlasts_the_run_gets_a_warning(words, warnings_logged):
    run_here([*words, "lr_schedule.warmup_steps=100", "data.eval=null", "checkpoint.keep=0"])
    assert "takes 100 steps, but the run has 2 steps, so the learning rate reaches only 2% of" in warnings_logged()[0]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("train.eval_every=0.25", "must be a number of steps, `epoch`, or epochs such as 0.25epoch"),
        ("checkpoint.every=0epoch", "must be above 0"),
        ("lr_schedule.warmup_ratio=3", "must be from 0 to 1"),
        ("lr_schedule.warmup_ratio=0.1 lr_schedule.warmup_steps=3", "not both"),
        ("checkpoint.best=true", "needs data.eval"),
        ("train.early_stopping=2 data.eval=b", "needs train.eval_every"),
        ("checkpoint.best=true checkpoint.keep=0", "needs a checkpoint.keep of 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(wrong, message):
    with pytest.raises(HeadraceError, match=message):
        compose(["model=tiny", "data.train=a", *wrong.split()])


def in_folder(world, folder, words):
    os.chdir(folder)
    return run_on(world, words)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_best_step_is_kept_and_exported_and_the_run_stops_early(on_ranks, ranks, device, words, tmp_path):
    words += [*OVERFITTING, "checkpoint.best=true", "train.early_stopping=3", "checkpoint.keep=1"]
    on_ranks(ranks, device, in_folder, tmp_path, [*words, "train.compile=false"])
    found = losses()
    best = min(found, key=found.get)
    assert best > 1 and max(found) == best + 3 < 12
    assert steps_saved() == [best, best + 3]
    assert plain_figures(RUN / "model", "held.jsonl")[0] == pytest.approx(found[best], rel=1e-5)
    assert f"step: {best}\n" in (RUN / "model/README.md").read_text()


class Killed(BaseException):
    pass


@pytest.mark.parametrize(
    ("owner", "method"), [(ModelSelection, "load_best"), pytest.param(OutputFolder, "update", marks=pytest.mark.slow)]
)
def test_a_killed_run_chooses_as_the_unbroken_one_does(words, monkeypatch, caplog, owner, method):
    """It dies before the export, or between each new best checkpoint and the record of it."""
    words += [*OVERFITTING, "checkpoint.best=true", "train.early_stopping=2", "checkpoint.keep=1", "checkpoint.every=1"]
    whole = run_here([*words, "output_dir=whole"])
    real, calls = getattr(owner, method), []

    def dying(self, *arguments, **changes):
        if method == "load_best" or "evaluations" in changes:
            calls.append(None)
            if len(calls) % 2:
                raise Killed
        return real(self, *arguments, **changes)

    monkeypatch.setattr(owner, method, dying)
    while not (RUN / "model").exists():
        try:
            run_here(words)
        except Killed:
            continue
    assert len(calls) > 1 and (losses(), steps_saved()) == (losses(whole), steps_saved(whole))
    assert_same_tensors(RUN / "model", whole / "model")
    monkeypatch.setattr(owner, method, real)
    caplog.set_level("INFO", "framework")
    run_here(words)
    assert "Raise train.early_stopping to go on" in caplog.text
    run_here([*words, "train.early_stopping=3"])
    assert max(losses()) == max(losses(whole)) + 1
    assert_same_tensors(RUN / "model", RUN / f"model-step-{steps_saved()[0]}")


def test_a_job_that_fails_after_its_first_evaluation_leaves_nothing(words):
    with mock.patch.object(Engine, "step", side_effect=Killed), pytest.raises(Killed):
        run_here([*words, *OVERFITTING, "checkpoint.best=true"])
    assert not list(RUN.glob("*"))


@pytest.mark.parametrize("fault", ["damaged", "deleted"])
def test_a_lost_best_checkpoint_costs_no_export(words, monkeypatch, warnings_logged, fault):
    real = ModelSelection.load_best

    def after_the_fault(self, last):
        folder = RUN / f"checkpoints/step-{self.history.best():08}"
        part = folder / "rank-00000.safetensors"
        shutil.rmtree(folder) if fault == "deleted" else part.write_bytes(part.read_bytes()[:-4] + b"oops")
        return real(self, last)

    monkeypatch.setattr(ModelSelection, "load_best", after_the_fault)
    run_here([*words, *OVERFITTING, "checkpoint.best=true", "train.early_stopping=1", "checkpoint.keep=1"])
    assert any(text in warnings_logged()[-1] for text in ("is damaged, so step", "but has no checkpoint"))
    assert plain_figures(RUN / "model", "held.jsonl")[0] == pytest.approx(losses()[max(losses())], rel=1e-5)


def test_a_history_passes_over_the_baseline_and_what_is_not_finite(warnings_logged):
    history = LossHistory("rows")
    for step, loss in enumerate([1.0, float("nan"), 3.0, 2.0, 2.0, float("inf")]):
        history = history.adding(step, loss)
    saved = json.loads(json.dumps(history.as_json(), allow_nan=False))
    assert LossHistory.resumed(saved, "rows", 5) == history
    assert (history.best(), history.has_stalled(2), history.has_stalled(3)) == (3, True, False)
    assert LossHistory.resumed(saved, "rows", 2).best() == 2
    assert LossHistory.resumed(saved, "others", 5).best() is None and "have changed" in warnings_logged()[0]


def evaluated(capsys, *words):
    capsys.readouterr()
    # The real one would end this process on a failure.
    with mock.patch("framework.distributed.world.joined", lambda device, _: nullcontext(World(torch.device("cpu")))):
        evaluate.main([*map(str, words), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("more", [[], ["lora.rank=2", "lora.merge=false"]], ids=["full", "lora"])
def test_eval_repeats_a_runs_last_evaluation_and_takes_other_rows_and_models(words, capsys, more):
    run_here([*words, *more, "data.eval=null", "data.eval_fraction=0.25", "optimizer.lr=0.02"])
    before = sorted(Path().rglob("*"))
    assert evaluated(capsys, RUN) == pytest.approx(metrics(RUN)[-1], rel=1e-6)
    assert evaluated(capsys, RUN / "config.yaml") == pytest.approx(metrics(RUN)[0], rel=1e-6)
    of_base = evaluated(capsys, "base", "data.eval=held.jsonl", "device=cpu")["eval_loss"]
    assert of_base == pytest.approx(plain_figures("base", "held.jsonl")[0], rel=1e-5)
    assert evaluated(capsys, RUN, "data.eval=held.jsonl")["eval_loss"] != pytest.approx(of_base, rel=1e-3)
    assert sorted(Path().rglob("*")) == before
    with pytest.raises(HeadraceError, match=r"model\.tokenizer would have no effect on an export"):
        evaluated(capsys, "base", RUN / "config.yaml", "model.tokenizer=bytes")


def test_eval_says_what_to_do_with_a_run_that_has_no_export(words):
    run_here([*words, "train.time_limit=0s"])
    for subject in (RUN, RUN / "checkpoints/step-00000001"):
        with pytest.raises(HeadraceError, match=f"`headrace export {subject}`"):
            evaluate.main([str(subject)])
    with pytest.raises(HeadraceError, match=r"Give data\.eval"):
        evaluate.main(["base"])
