"""Writes a run's figures to metrics.jsonl and TensorBoard."""

import contextlib
import json
import math
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from framework.checkpoint.manifest import sync, write_whole
from framework.errors import HeadraceError
from framework.plan.timeline import Cause

METRICS, TENSORBOARD = "metrics.jsonl", "tensorboard"
_TAGS = {
    **{key: (f"train/{key}", 1) for key in ("loss", "grad_norm", "router_loss", "lr")},
    "tflops": ("speed/model_tflops", 1),
    "gpu_bytes": ("memory/gpu_gib", 2**30),
    "host_bytes": ("memory/host_gib", 2**30),
    "eval_loss": ("eval/loss", 1),
}


@dataclass(frozen=True)
class StepMetrics:
    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    targets: int
    seconds: float
    skipped: bool
    gpu_bytes: int  # reserved by torch, on the rank that holds most
    host_bytes: int  # resident, over all ranks
    tflops: float = 0.0  # of the model, on each rank
    lost: Mapping[Cause, float] = field(default_factory=dict)  # shares of the step, if it was timed
    router_loss: float | None = None
    graphs: int = 0  # that the first rank has compiled so far


class MetricsWriter:
    def __init__(self, folder: Path, step: int = 0, evaluated: bool = True) -> None:
        """Goes on after `step`, and drops what came later. Unless `evaluated`, that includes its evaluation."""
        self._path = folder / METRICS
        with self._writing():
            kept = [line for line in self._earlier() if (line["step"], "eval_loss" in line) <= (step, evaluated)]
            if self._path.exists():
                write_whole(self._path, "".join(json.dumps(line) + "\n" for line in kept))
            # Made anew, since a killed run's events may end before its checkpoint or after it.
            shutil.rmtree(folder / TENSORBOARD, ignore_errors=True)
            self._board = SummaryWriter(str(folder / TENSORBOARD), flush_secs=10)
            for line in kept:
                self._plot(line)

    def step(self, metrics: StepMetrics) -> None:
        figures = {name: value for name, value in vars(metrics).items() if name != "lost" and value is not None}
        self._write(figures | {f"lost_to_{cause}": share for cause, share in metrics.lost.items()})

    def evaluation(self, step: int, loss: float) -> None:
        self._write({"step": step, "eval_loss": loss})

    def sync(self) -> None:
        """So that no checkpoint is ahead of the file."""
        with self._writing():
            sync(self._path)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # a full disk has been reported, or has cost only the last points
            self._board.close()

    def _earlier(self) -> Iterator[dict[str, Any]]:
        """A kill may have torn the last line."""
        for text in self._path.read_bytes().splitlines() if self._path.exists() else ():
            with contextlib.suppress(ValueError):
                if isinstance(line := json.loads(text), dict) and isinstance(line.get("step"), int):
                    yield line

    def _write(self, figures: dict[str, float]) -> None:
        line = {key: value if math.isfinite(value) else None for key, value in figures.items()}  # JSON has no NaN
        with self._writing(), self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")
            self._plot(line)

    def _plot(self, line: Mapping[str, Any]) -> None:
        values = {key: math.nan if value is None else value for key, value in line.items()}
        scalars = {tag: values[key] / unit for key, (tag, unit) in _TAGS.items() if key in values}
        scalars |= {f"lost/{cause}": values[key] for cause in Cause if (key := f"lost_to_{cause}") in values}
        if values.get("seconds") and "tokens" in values:
            scalars["speed/tokens_per_second"] = values["tokens"] / values["seconds"]
        for tag, value in scalars.items():
            self._board.add_scalar(tag, value, line["step"])

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HeadraceError(f"Cannot write {self._path}: {error.strerror}") from error
