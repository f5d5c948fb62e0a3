import threading

from framework import console
from framework.console import showing_waits, waiting_for
from tests.support.launching import run_here


def test_a_silent_wait_is_named_with_its_count_and_the_innermost_comes_first(monkeypatch):
    lines, written = [], threading.Semaphore(0)
    monkeypatch.setattr(console, "_LONGEST_SILENCE", 0.01)
    monkeypatch.setattr(console, "write_line", lambda stream, text: lines.append(text) or written.release())

    def is_said(words):
        return any(written.acquire(timeout=60) and lines[-1].startswith(words) for _ in range(10_000))

    with showing_waits(), waiting_for("Outer"):
        with waiting_for("Loading", 3) as work:
            for done, _ in enumerate(work.counting("abc")):
                assert is_said(f"... Loading: {done} of 3 (")
        assert is_said("... Outer (")


def test_the_slow_parts_of_a_run_are_all_named(tmp_path, monkeypatch):
    named, make = [], console.SlowWork
    monkeypatch.setattr(console, "SlowWork", lambda text, total: named.append(text) or make(text, total))
    run_here(["train.steps=2", "data.eval_fraction=0.01", f"output_dir={tmp_path}"])
    for words in (
        "Opening",
        "Reading the data",
        "Measuring",
        "Loading",
        "Taking step 1",
        "Saving",
        "Exporting",
        "Eval",
    ):
        assert any(text.startswith(words) for text in named), words
    assert "Taking step 2" not in named
