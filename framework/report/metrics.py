"""Writes a run's figures to metrics.jsonl and TensorBoard."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from framework.errors import HeadraceError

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


class MetricsWriter:
    def __init__(self, folder: Path) -> None:
        self._path = folder / METRICS
        self._board = SummaryWriter(str(folder / TENSORBOARD), flush_secs=10)

    def step(self, metrics: StepMetrics) -> None:
        self._write(asdict(metrics))
        scalars = {
            "train/loss": metrics.loss,
            "train/grad_norm": metrics.grad_norm,
            "train/lr": metrics.lr,
            "speed/tokens_per_second": metrics.tokens / metrics.seconds,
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
