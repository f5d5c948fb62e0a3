"""Signals and kills, sent to real processes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.checkpoint.test_resume import RUN, assert_same_run, steps_saved
from tests.support.killing import steps_in
from tests.support.launching import LAUNCH, ROOT, launcher, run_launch

slow = pytest.mark.slow


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def launched(words, ranks=1, *options):
    return subprocess.Popen([*launcher(ranks), *options, LAUNCH, *words], stderr=subprocess.PIPE, text=True)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("kills", "ranks", "how"),
    [(4, 1, "fork"), pytest.param(50, 2, "fork", marks=slow), pytest.param(50, 1, "launch", marks=slow)],
)
def test_kills_at_random_moments_change_no_bit(words, kills, ranks, how):
    words += [f"train.steps={4 * kills}", "checkpoint.every=1", "train.eval_every=3"]
    words += ["schedule.owners=[0,1,0,1,0]"] * (ranks > 1)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}

    def run(count, folder):
        command = [sys.executable, "-m", "tests.support.killing", str(count), str(ranks), how, folder, *words]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-3000:]
        assert "damaged" not in result.stderr
        return json.loads(result.stdout.splitlines()[-1])

    print(where := run(kills, "run"))
    assert sum(where.values()) == kills and where["save"] >= max(kills // 6, 1)
    assert where.get("start", 0) >= kills // 6
    run(0, "whole")
    assert_same_run(RUN, Path("whole"))
    assert steps_saved() == [str(4 * kills - 1), str(4 * kills)]


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=slow)], ids=lambda n: n.name)
def test_a_signal_saves_and_ends_cleanly(words, number):
    process = launched([*words, "train.steps=100000"])
    wait_for(lambda: steps_in(RUN) >= 2, process)
    process.send_signal(number)
    errors = process.communicate()[1]
    assert process.returncode == 0 and "Traceback" not in errors
    assert f"Stopped after step {steps_in(RUN)} of 100000, on {number.name}" in errors
    assert steps_saved() == [str(steps_in(RUN))]


@slow
def test_a_signal_to_torchrun_saves_on_all_ranks(words):
    process = launched([*words, "train.steps=100000"], 2)
    wait_for(lambda: steps_in(RUN) >= 2, process)
    process.terminate()
    assert process.communicate()[1].count("Stopped after step") == 1
    assert steps_saved() == [str(steps_in(RUN))]


@slow
def test_torchrun_restarts_a_killed_job_in_its_own_dated_folder(words):
    words += ["train.steps=40", "checkpoint.every=2", "schedule.owners=[0,1,0,1,0]"]
    process = launched([*words, "output_dir=null"], 2, "--max-restarts=1")
    wait_for(lambda: any(steps_in(run) >= 5 for run in Path("runs").glob("*")), process)
    psutil.Process(process.pid).children()[-1].kill()
    errors = process.communicate()[1]
    assert process.returncode == 0 and "Resumed from" in errors, errors
    (run,) = Path("runs").iterdir()
    run_launch(words, Path(), ranks=2)
    assert_same_run(run, RUN)
