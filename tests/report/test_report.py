import dataclasses
import io
import math
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from framework.errors import HeadraceError
from framework.report.folder import claim, make_folder
from framework.report.metrics import MetricsWriter, StepMetrics
from framework.report.progress import ProgressDisplay
from tests.support.launching import metrics

STEP = StepMetrics(1, 2.5, 0.5, 1e-3, 3000, 2900, 1.5, False, 3 << 30, 5 << 30)


def test_metrics_go_to_json_lines_and_tensorboard(tmp_path):
    writer = MetricsWriter(tmp_path)
    writer.step(STEP)
    writer.step(dataclasses.replace(STEP, step=2, loss=1.5, grad_norm=math.inf, skipped=True))
    writer.evaluation(2, 1.25)
    writer.close()
    first, second, evaluation = metrics(tmp_path)
    assert first == dataclasses.asdict(STEP)
    assert (second["grad_norm"], second["skipped"]) == (None, True)
    assert evaluation == {"step": 2, "eval_loss": 1.25}
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in board.Scalars("train/loss")] == [(1, 2.5), (2, 1.5)]
    assert board.Scalars("eval/loss")[0].value == 1.25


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
    figures = "loss 2.5000  2,000 tokens/s  GPU 3.0 GiB  host 5.0 GiB"
    assert shown(monkeypatch, terminal=False).splitlines() == [
        f"step 1/4  {figures}  0:00:04 left",
        f"step 3/4  {figures}  0:00:02 left",
        f"step 4/4  {figures}  0:00:00 left",
    ]


def test_progress_is_a_bar_on_a_terminal(monkeypatch):
    screen = shown(monkeypatch, terminal=True)
    assert "\x1b[" in screen
    assert "step 4/4  loss 2.5000  2,000 tokens/s" in screen


def test_each_job_gets_a_new_folder_and_a_used_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {make_folder(None) for _ in range(3)}
    assert len(folders) == 3
    assert all(folder.parent == Path("runs") and "=" not in folder.name for folder in folders)

    assert make_folder("mine") == make_folder("mine")
    claim(Path("mine"), "first")
    with pytest.raises(HeadraceError, match=r"already holds config\.yaml"):
        make_folder("mine")
    with pytest.raises(HeadraceError, match="File exists"):
        claim(Path("mine"), "second")
    assert Path("mine/config.yaml").read_text() == "first"
