"""Tells callbacks of a run's start, steps, evaluations and end. Trackers have the same four methods."""

import copy
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from framework.errors import first_line, require, warn_once
from framework.report.metrics import Evaluation, Reporter, StepMetrics

FINISHED, STOPPED, FAILED = "finished", "stopped", "failed"
_METHODS = ("on_start", "on_step", "on_evaluation", "on_end")


@dataclass(frozen=True)
class RunInfo:
    """What `on_start` is told."""

    id: str  # the same in every launch that resumes the run
    folder: Path
    step: int  # that this launch goes on after
    steps: int
    settings: dict[str, Any]  # the config's, fit to publish


def require_callback(name: str, callback: object) -> None:
    """Refuses what a target has made if it would never be called."""
    require(not isinstance(callback, type), f"report.callbacks: {name} gives a class, and not an object of it")
    has_method = any(callable(getattr(callback, method, None)) for method in _METHODS)
    require(has_method, f"report.callbacks: {name} has none of the methods {', '.join(_METHODS)}")


class Callbacks(Reporter):
    """Calls whichever of the four methods each callback has. One that raises gives a warning, and the run goes on."""

    def __init__(self, callbacks: Sequence[Any], run: RunInfo) -> None:
        self._callbacks, self._status = callbacks, FAILED
        self._failed: set[str] = set()
        self._call("on_start", run)

    def step(self, metrics: StepMetrics) -> None:
        self._call("on_step", metrics.as_line())

    def evaluation(self, evaluation: Evaluation) -> None:
        self._call("on_evaluation", evaluation.as_line())

    def ending(self, finished: bool) -> None:
        self._status = FINISHED if finished else STOPPED

    def close(self) -> None:
        self._call("on_end", self._status)

    def _call(self, method: str, argument: Any) -> None:
        for callback in (each for each in self._callbacks if hasattr(each, method)):
            try:
                getattr(callback, method)(copy.deepcopy(argument))
            except Exception as error:
                self._warn(f"{type(callback).__name__}.{method}", error)

    def _warn(self, name: str, error: Exception) -> None:
        if name not in self._failed:  # its message may differ in every step
            self._failed.add(name)
            frame = traceback.extract_tb(error.__traceback__)[-1]
            cause = f"{type(error).__name__}: {first_line(error)}"
            warn_once(f"The callback {name} failed at {frame.filename}:{frame.lineno} ({cause}). The run goes on.")
