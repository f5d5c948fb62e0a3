import dataclasses
import io
import math
import os
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from framework.errors import HeadraceError
from framework.job.run_folder.folder import RunRecord, begun, held_folder
from framework.plan.timeline import Delay
from framework.report.metrics import Evaluation, MetricsWriter, StepMetrics
from framework.report.progress import ProgressDisplay
from tests.support.launching import metrics

STEP = StepMetrics(1, 2.5, 0.5, 1e-3, 3000, 2900, 1.5, False, 3 << 30, 5 << 30, 400.0, epoch=0.25)


def test_metrics_go_to_json_lines_and_tensorboard(tmp_path):
    writer = MetricsWriter(tmp_path)
    writer.step(STEP)
    writer.step(
        dataclasses.replace(STEP, step=2, loss=1.5, grad_norm=math.inf, skipped=True, lost={Delay.UPDATES: 0.25})
    )
    writer.evaluation(Evaluation(2, 1.25))
    writer.close()
    first, second, evaluation = metrics(tmp_path)
    assert first | {"lost": {}, "figures": {}} | dict.fromkeys(
        ("router_loss", "loss_scale", "overflowed")
    ) == dataclasses.asdict(STEP)
    assert second["lost_to_updates"] == 0.25
    assert (second["grad_norm"], second["skipped"]) == (None, True)
    assert evaluation == {"step": 2, "eval_loss": 1.25}
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("train/loss")] == [(1, 2.5), (2, 1.5)]
    assert [board.Scalars(tag)[0].value for tag in ("eval/loss", "lost/updates", "speed/model_tflops")] == [
        1.25,
        0.25,
        400,
    ]


def shown(monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    display = ProgressDisplay(4)
    for step in range(1, 5):
        display.step(dataclasses.replace(STEP, step=step))
    display.close()
    return screen.getvalue()


def test_progress_is_plain_lines_off_a_terminal(monkeypatch):
    figures = "loss 2.5000  lr 1.00e-03  grad norm 0.5  epoch 0.25  2,000 tokens/s  GPU 3.0 GiB  host 5.0 GiB"
    assert shown(monkeypatch, terminal=False).splitlines() == [
        f"step 1/4  {figures}  0:00:04 left",
        f"step 3/4  {figures}  0:00:02 left",
        f"step 4/4  {figures}  0:00:00 left",
    ]


def test_progress_is_a_bar_on_a_terminal(monkeypatch):
    screen = shown(monkeypatch, terminal=True)
    assert "\x1b[" in screen
    assert "step 4/4  loss 2.5000  lr 1.00e-03  grad norm 0.5  epoch 0.25  2,000 tokens/s" in screen


def test_a_closed_pipe_does_not_end_the_run(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        ProgressDisplay(1).step(STEP)
        assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))


def test_each_job_gets_a_new_folder_and_leaves_nothing_if_it_takes_no_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with held_folder(None) as first, held_folder(None) as second, begun(first, RunRecord({}), "config"):
        MetricsWriter(first).close()
        assert first != second
        assert first.parent == Path("runs") and "=" not in first.name
    assert list(Path("runs").iterdir()) == []


def test_a_folder_that_another_job_holds_or_another_program_has_used_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("framework.job.run_folder.folder._LOCK_SECONDS", 0.1)
    with held_folder(str(tmp_path)), pytest.raises(HeadraceError, match="Another job is using"):
        held_folder(str(tmp_path)).__enter__()
    (tmp_path / "config.yaml").write_text("first")
    with pytest.raises(HeadraceError, match=r"already holds config\.yaml"), held_folder(str(tmp_path)):
        pass
    assert (tmp_path / "config.yaml").read_text() == "first"


def test_a_full_disk_costs_metrics_and_not_the_run(tmp_path, warnings_logged):
    writer = MetricsWriter(tmp_path)
    (tmp_path / "metrics.jsonl").symlink_to("/dev/full")
    for _ in range(2):
        writer.step(STEP)
    (warning,) = warnings_logged()
    assert "No space left on device" in warning
