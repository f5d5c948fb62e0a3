"""Writes a run's figures to metrics.jsonl and TensorBoard."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from framework.errors import HeadraceError
from framework.plan.timeline import Cause

METRICS, TENSORBOARD = "metrics.jsonl", "tensorboard"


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
    def __init__(self, folder: Path) -> None:
        self._path = folder / METRICS
        self._board = SummaryWriter(str(folder / TENSORBOARD), flush_secs=10)

    def step(self, metrics: StepMetrics) -> None:
        figures = {name: value for name, value in vars(metrics).items() if name != "lost" and value is not None}
        self._write(figures | {f"lost_to_{cause}": share for cause, share in metrics.lost.items()})
        scalars = {
            "train/loss": metrics.loss,
            "train/grad_norm": metrics.grad_norm,
            **({} if metrics.router_loss is None else {"train/router_loss": metrics.router_loss}),
            "train/lr": metrics.lr,
            "speed/tokens_per_second": metrics.tokens / metrics.seconds,
            "speed/model_tflops": metrics.tflops,
            **{f"lost/{cause}": share for cause, share in metrics.lost.items()},
            "memory/gpu_gib": metrics.gpu_bytes / 2**30,
            "memory/host_gib": metrics.host_bytes / 2**30,
        }
        for tag, value in scalars.items():
            self._board.add_scalar(tag, value, metrics.step)

    def evaluation(self, step: int, loss: float) -> None:
        self._write({"step": step, "eval_loss": loss})
        self._board.add_scalar("eval/loss", loss, step)

    def close(self) -> None:
        self._board.close()

    def _write(self, line: dict[str, float]) -> None:
        # JSON has no NaN.
        values = {key: value if math.isfinite(value) else None for key, value in line.items()}
        try:
            with self._path.open("a") as file:
                file.write(json.dumps(values) + "\n")
        except OSError as error:
            raise HeadraceError(f"Cannot write {self._path}: {error.strerror}") from error
