"""Trackers, against their offline and local back ends, and the user's callbacks."""

import contextlib
import io
import json
import os
import signal
import struct
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.reporting import open_reporters
from framework.job.run_folder.folder import RunRecord
from framework.report.trackers import background
from framework.report.trackers.callbacks import RunInfo
from tests.support.jobs import Job
from tests.support.launching import ROOT, base_job, metrics, run_here

RUN = Path("run")
SECRET = "0123456789abcdef" * 2 + "01234567"
CALLS = []


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    environment |= {"WANDB_API_KEY": SECRET, "MLFLOW_TRACKING_TOKEN": SECRET}
    for name, value in (environment | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}).items():
        monkeypatch.setenv(name, value)
    CALLS.clear()
    return base_job(tmp_path, Job(rows=6, batch_size=2))[0]


def stop_and_resume(words):
    words += ["report.prompts=[ab]", "report.max_new_tokens=2", "model.tokenizer=bytes", "checkpoint.retune=true"]
    run_here([*words, "train.time_limit=0s"])
    run_here([*words, "optimizer.lr=0.5"])
    assert not [file for file in RUN.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]
    return [(line["step"], line["loss"]) for line in metrics(RUN) if "loss" in line]


def test_mlflow_has_one_run_for_all_launches(words, warnings_logged):
    import mlflow

    losses = stop_and_resume([*words, "report.to=mlflow", "report.project=mine"])
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert [(each.step, each.value) for each in client.get_metric_history(run.info.run_id, "train/loss")] == losses
    assert run.data.metrics["eval/loss"] == metrics(RUN)[-1]["eval_loss"]
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert (run.data.params["optimizer.lr"], run.data.tags["resumed.optimizer.lr"]) == ("0.001", "0.5")
    samples = mlflow.artifacts.load_dict(f"{run.info.artifact_uri}/samples/step-00000003.json")
    assert samples["samples"] == metrics(RUN)[-1]["samples"] and not warnings_logged()


def wandb_history(file):
    """Reads an offline run that fits one block of LevelDB's log format. The client has no reader."""
    from wandb.proto.wandb_internal_pb2 import Record

    data = io.BytesIO(file.read_bytes()[7:])
    while header := data.read(7):
        _, size, kind = struct.unpack("<IHB", header)
        assert kind == 1, "the record is split over blocks"
        record = Record.FromString(data.read(size))
        yield {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}


def test_wandb_has_one_id_for_all_launches(words, warnings_logged):
    import wandb

    try:
        losses = stop_and_resume([*words, "report.to=[wandb]"])
    finally:
        wandb.teardown()
    files = sorted(RUN.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{json.loads((RUN / 'run.json').read_text())['run']}.wandb"}
    rows = [row for file in files for row in wandb_history(file)]
    assert [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row] == losses
    assert [row["samples/nrows"] for row in rows if "eval/loss" in row] == [1] and not warnings_logged()


def test_a_tracker_that_fails_costs_one_warning(words, monkeypatch, warnings_logged):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"unknown://me:{SECRET}@nowhere")
    run_here([*words, "report.to=mlflow"])
    (warning,) = warnings_logged()
    assert warning.startswith("MLflow may lack figures") and SECRET not in warning and (RUN / "model").is_dir()


class Unreliable:
    title = "It"

    def __init__(self, failures=0):
        self.failures, self.lines, self.answers, self.opened = failures, [], threading.Event(), threading.Event()

    def open(self, run):
        self.answers.wait()
        self.failures -= 1
        if self.failures >= 0:
            raise OSError("It is down")
        self.opened.set()

    def send(self, lines):
        self.lines += lines

    def close(self, status):
        self.lines.append(status)


def started(tracker):
    queued = background.InBackground(tracker)
    queued.on_start(RunInfo("id", RUN, 0, 1, {}))
    queued.on_step({"step": 1})
    return queued


def test_a_tracker_that_comes_up_late_gets_every_line(monkeypatch, warnings_logged):
    monkeypatch.setattr(background, "_RETRY_SECONDS", 0)
    queued = started(tracker := Unreliable(failures=2))
    tracker.answers.set()
    assert tracker.opened.wait(60)
    queued.on_end("finished")
    assert tracker.lines == [{"step": 1}, "finished"] and len(warnings_logged()) == 1


def test_a_tracker_that_hangs_holds_up_nothing(monkeypatch, warnings_logged):
    monkeypatch.setattr(background, "_CLOSING_SECONDS", 0)
    started(tracker := Unreliable()).on_end("finished")
    assert "has not answered" in warnings_logged()[0]
    tracker.answers.set()


class Stopper:
    def __init__(self, after):
        self.after = after

    def on_start(self, run):
        self.folder = run.folder
        CALLS.append((run.step, run.steps))

    def on_step(self, line):
        CALLS.append(line)
        if line["step"] == self.after:
            (self.folder / "STOP").touch()

    def on_evaluation(self, line):
        CALLS.append(line)

    def on_end(self, status):
        CALLS.append(status)


class Faulty:
    def on_step(self, line):
        raise KeyError(line.pop("step"))


def test_callbacks_see_every_line_and_one_that_raises_stops_nothing(words, warnings_logged):
    words.append(f"report.callbacks=[{{_target_:{__name__}.Faulty}},{{_target_:{__name__}.Stopper,after:2}}]")
    run_here(words)
    run_here([], RUN / "config.yaml")
    first, second, *rest = metrics(RUN)
    assert [(0, 3), first, second, "stopped", (2, 3), *rest, "finished"] == CALLS
    assert all("The callback Faulty.on_step failed at" in text for text in warnings_logged())
    assert len(warnings_logged()) == 2  # one for each launch


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("report.callbacks=[{_target_:builtins.dict}]", "has none of the methods"),
        (f"report.callbacks=[{{_target_:{__name__}.Stopper}}]", "after"),
        ("report.callbacks=[{_target_:absent.Callback}]", "no module absent"),
        ("report.callbacks=[{_target_:a.b,token:'${oc.env:WANDB_API_KEY}'}]", "would be written to the run's config"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_anything_is_written(words, word, message):
    with pytest.raises(HeadraceError, match=message):
        run_here([*words, word])
    assert not list(RUN.glob("*"))


def test_an_unknown_tracker_is_refused():
    with pytest.raises(HeadraceError, match="must be one of: wandb, mlflow"):
        compose(["model=tiny", "data.train=a", "report.to=comet"])


def test_runs_of_an_earlier_release_get_ids_of_their_own(tmp_path):
    class Noting:
        def on_start(self, run):
            ids.append(run.id)

    ids, config = [], compose(["model=tiny", "data.train=a"])
    for name in "aba":
        output = mock.Mock(path=tmp_path / name, record=RunRecord({}))
        with contextlib.ExitStack() as stack:
            open_reporters(config, [Noting()], output, 1, 2, stack)
    assert ids[0] == ids[2] != ids[1]


FROZEN_CLIENT = """
import pathlib, psutil, threading
from framework.report.config import ReportConfig
from framework.report.trackers import background, callbacks, to_wandb

class Freezing(to_wandb.WandbTracker):
    def send(self, lines):
        for child in psutil.Process().children():
            pathlib.Path(f"{child.pid}.frozen").touch()
            child.suspend()
        frozen.set()

frozen, background._CLOSING_SECONDS = threading.Event(), 1
queued = background.InBackground(Freezing(ReportConfig()))
queued.on_start(callbacks.RunInfo("id", pathlib.Path(), 0, 1, {}))
queued.on_step({"step": 1})
frozen.wait()
queued.on_end("finished")
"""


@pytest.mark.slow
def test_a_client_that_hangs_does_not_keep_the_process_from_ending(words):
    """The client of Weights & Biases waits at exit for its own process, which is suspended here."""
    try:
        subprocess.run(
            [sys.executable, "-c", FROZEN_CLIENT], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, timeout=90
        )
    finally:
        for mark in (marks := list(Path().glob("*.frozen"))):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(mark.stem), signal.SIGKILL)
    assert marks
