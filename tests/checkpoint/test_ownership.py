"""A job reports only what it wrote and deletes only what it made, and its weights always land somewhere."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
import torch

from framework.checkpoint.offline import export_checkpoint
from framework.errors import HeadraceError
from framework.job.evaluation.evaluator import Evaluator
from tests.checkpoint.meddling import after_step, contents_of, during_evaluation, during_export, write
from tests.checkpoint.test_resume import RUN, STOP_AT_ONCE, flip, steps_saved
from tests.support.launching import assert_same_tensors, base_job, metrics, run_here, run_on, stored

RESCUED = Path("run-rescued")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """The words of a job of three steps, and the folder of a run of it with no meddling."""
    folder = tmp_path_factory.mktemp("undisturbed")
    files = [f"model.path={folder}/base", f"data.train={folder}/rows.jsonl", f"data.eval={folder}/rows.jsonl"]
    words = [*base_job(folder)[0], *files, "swap=resident"]
    return words, run_here([*words, f"output_dir={folder}/run"])


@pytest.fixture
def words(undisturbed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return list(undisturbed[0])


@pytest.fixture
def assert_trained(undisturbed):
    return lambda folder: assert_same_tensors(folder, undisturbed[1] / "model")


@pytest.mark.parametrize(
    ("moment", "make"),
    [
        ("step", Path.mkdir),
        ("step", write),
        ("step", lambda path: path.symlink_to("nowhere")),
        ("export", Path.mkdir),
    ],
    ids=["folder", "file", "broken link", "during the export"],
)
def test_what_takes_the_models_name_stays(words, assert_trained, warnings_logged, caplog, moment, make):
    def appear():
        make(RUN / "model")

    with after_step(1, appear) if moment == "step" else during_export(appear):
        run_here([*words, "checkpoint.keep=0"])
    assert_trained(RUN / "model_2")
    assert os.path.lexists(RUN / "model") and not stored(RUN / "model")
    assert "The model goes to run/model_2" in warnings_logged()[0]
    caplog.clear()
    run_here([*words, "checkpoint.keep=0"])
    assert "The model is in run/model_2" in caplog.text


@pytest.mark.parametrize("place", ["model", "model_2"], ids=["deleted", "replaced"])
def test_a_model_that_goes_during_the_last_evaluation_is_written_again(words, assert_trained, caplog, place):
    def meddle():
        shutil.rmtree(RUN / "model")
        if place != "model":
            write(RUN / "model/notes.txt")

    caplog.set_level("INFO")
    with during_evaluation(meddle):
        run_here([*words, "checkpoint.keep=0"])
    assert_trained(RUN / place)
    assert [line for line in caplog.messages if "The model is in" in line][-1] == f"The model is in {RUN / place}"


def test_a_checkpoint_that_has_gone_is_not_named_as_the_last(words, warnings_logged):
    def meddle():
        shutil.rmtree(RUN / "checkpoints")
        write(RUN / "checkpoints")

    with after_step(2, meddle):
        run_here([*words, "checkpoint.every=1"])
    assert "Step 2 is not saved" in warnings_logged()[0] and "There is no checkpoint" in warnings_logged()[0]


def test_an_adapter_gives_way_too(words, caplog, warnings_logged):
    with after_step(1, lambda: write(RUN / "adapter/notes.txt")):
        run_here([*words, "lora.rank=2", "lora.merge=false"])
    assert os.listdir(RUN / "adapter") == ["notes.txt"] and stored(RUN / "adapter_2")
    assert "The adapter is in run/adapter_2" in caplog.text


def test_a_model_that_was_replaced_is_not_reported_as_the_runs(words, undisturbed, warnings_logged, caplog):
    shutil.copytree(undisturbed[1], RUN)
    shutil.rmtree(RUN / "model")
    shutil.copytree(undisturbed[1].parent / "base", RUN / "model")
    run_here(words)
    assert "It has no model that it wrote" in warnings_logged()[0] and "The model is in" not in caplog.text


def test_an_attempt_that_failed_after_its_export_keeps_only_its_own(words, assert_trained, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "evaluate", lambda *_: 1 / 0)
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                run_here(words)
    assert [path.name for path in RUN.glob("model*")] == ["model"]
    shutil.rmtree(RUN / "model")
    write(RUN / "model/notes.txt")
    run_here(words)
    assert_trained(RUN / "model")
    assert (RUN / "model-earlier/notes.txt").exists()


@pytest.mark.parametrize(
    "moment", [lambda action: after_step(2, action), during_export, during_evaluation], ids=["step", "export", "eval"]
)
def test_a_folder_that_is_deleted_and_reused_is_left_to_the_other_job(words, assert_trained, warnings_logged, moment):
    theirs = {}

    def reuse():
        shutil.rmtree(RUN)
        shutil.copytree("other", RUN)
        write(RUN / "STOP")
        write(RUN / "model.partial/notes.txt")
        theirs.update(contents_of(RUN))

    run_here([*words, "output_dir=other", "train.seed=1", "optimizer.lr=0.1", "checkpoint.every=1"])
    with moment(reuse):
        ended_in = run_here([*words, "checkpoint.every=1", "checkpoint.keep=1", "train.trace_step=3"])
    assert contents_of(RUN) == theirs
    assert ended_in == RESCUED.absolute() and f"This run goes on in {ended_in}" in warnings_logged()[0]
    assert_trained(RESCUED / "model")


def test_a_run_whose_folder_is_deleted_can_be_stopped_and_resumed_in_the_new_one(words, assert_trained, caplog):
    caplog.set_level("INFO", "framework")
    with after_step(1, lambda: shutil.rmtree(RUN)):
        run_here([*words, STOP_AT_ONCE])
    assert f"repeat the command with output_dir={RESCUED.absolute()}" in caplog.text
    run_here(["train.time_limit=null"], RESCUED / "config.yaml")
    assert_trained(RESCUED / "model")
    assert not RUN.exists() and [line["step"] for line in metrics(RESCUED)] == [1, 2, 3, 3]


def test_a_folder_that_is_reused_before_training_is_left_alone(words, undisturbed, monkeypatch):
    theirs = {}

    def reuse(*_):
        shutil.rmtree(RUN)
        theirs.update(contents_of(shutil.copytree(undisturbed[1], RUN)))

    monkeypatch.setattr("framework.job.run._describe", reuse)
    with pytest.raises(HeadraceError, match="run has been deleted, or taken by another job"):
        run_here(words)
    assert contents_of(RUN) == theirs


def lose_the_folder(world, folder, words):
    def reuse():
        if world.rank == 0:
            RUN.rename("moved")
            write(RUN / "checkpoints/step-00000001/notes.txt")

    with contextlib.chdir(folder), after_step(2, reuse):
        return run_on(world, words)


def test_all_ranks_move_together(on_ranks, words, undisturbed, tmp_path):
    ends = on_ranks(2, torch.device("cpu"), lose_the_folder, tmp_path, [*words, "checkpoint.every=1"])
    assert ends == [tmp_path / RESCUED] * 2
    assert [path.name for path in RUN.rglob("*")] == ["checkpoints", "step-00000001", "notes.txt"]
    assert steps_saved(RESCUED) == ["2", "3"]
    torch.testing.assert_close(stored(RESCUED / "model"), stored(undisturbed[1] / "model"))


def test_only_the_runs_own_checkpoints_are_replaced_or_deleted(words, undisturbed, assert_trained):
    """The other run has the same settings."""
    directory = RUN / "checkpoints"

    def appear():
        write(directory / "step-00000001/notes.txt")
        write(directory / "step-00000002")
        for step in (0, 3, 9):
            shutil.copytree(undisturbed[1] / "checkpoints/step-00000003", directory / f"step-0000000{step}")

    words += ["checkpoint.every=1", "checkpoint.keep=1"]
    run_here([*words, STOP_AT_ONCE])
    with after_step(2, appear):
        run_here([*words, STOP_AT_ONCE])
    assert steps_saved() == ["", "1.kept", "2", "2_2", "3", "9"]
    run_here(words)
    assert steps_saved() == ["", "1.kept", "2", "3", "3_2", "9"]
    assert [path.name for path in (directory / "step-00000001.kept").rglob("*.*")] == ["notes.txt"]
    assert_trained(RUN / "model")


def test_a_launch_keeps_the_files_that_others_have_left(words):
    for _ in range(2):
        run_here([*words, STOP_AT_ONCE])
    flip(RUN / "checkpoints/step-00000002/rank-00000.safetensors")
    names = (
        "model.partial/a checkpoints/mine.partial/a checkpoints/step-00000002.damaged/a .rank-list trace.json "
        "timeline.svg tensorboard/events.out.tfevents.1.other"
    )
    paths = [write(RUN / name) for name in names.split()]
    write(RUN / "config.yaml", "# edited")
    with after_step(3, (RUN / "STOP").mkdir):
        run_here([*words, "train.trace_step=3"])
    assert [path.read_text() for path in paths] == ["mine"] * len(paths)
    assert [path.read_text() for path in RUN.glob("config-*")] == ["# edited"]
    assert (RUN / "trace_2.json").exists() and stored(RUN / "model")


def test_an_export_of_a_checkpoint_deletes_nothing_and_leaves_nothing_else(words, undisturbed, assert_trained):
    notes = write(Path("out.partial/notes.txt"))
    assert_trained(export_checkpoint(undisturbed[1], Path("out")))
    assert notes.exists() and sorted(os.listdir()) == ["out", "out.partial"]
    assert not list(Path("out").glob(".*"))
    with during_export(Path("late").mkdir), pytest.raises(HeadraceError, match="The weights are in late_2"):
        export_checkpoint(undisturbed[1], Path("late"))
    assert_trained(Path("late_2"))
