"""Writes a run's figures to metrics.jsonl and TensorBoard.

TensorBoard's RecordWriter encodes the events, and this module appends them. SummaryWriter would write from a thread
that dies with a traceback on a full disk, and writes nothing more once there is room again.
"""

import contextlib
import io
import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from framework.checkpoint.disk import sync, write_whole
from framework.errors import warn_once
from framework.plan.timeline import Delay

METRICS, TENSORBOARD, SAMPLES = "metrics.jsonl", "tensorboard", "samples"
_TAGS = {
    **{key: (f"train/{key}", 1) for key in ("loss", "grad_norm", "router_loss", "lr", "epoch", "loss_scale")},
    "tflops": ("speed/model_tflops", 1),
    "gpu_bytes": ("memory/gpu_gib", 2**30),
    "host_bytes": ("memory/host_gib", 2**30),
    "eval_loss": ("eval/loss", 1),
}


@dataclass(frozen=True)
class StepMetrics:
    """The figures of one training step."""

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
    lost: Mapping[Delay, float] = field(default_factory=dict)  # shares of the step, if it was timed
    router_loss: float | None = None
    graphs: int = 0  # that the first rank has compiled so far
    figures: Mapping[str, float] = field(default_factory=dict)  # that the objective reports
    epoch: float = 0.0  # how many passes over the data are done
    loss_scale: float | None = None  # in fp16
    overflowed: bool | None = None  # in fp16: whether it is skipped only because that scale was too large

    def as_line(self) -> dict[str, Any]:
        """Returns the figures under their keys in metrics.jsonl."""
        own = {name: value for name, value in vars(self).items() if not isinstance(value, Mapping | None)}
        return own | {f"lost_to_{delay}": share for delay, share in self.lost.items()} | dict(self.figures)


@dataclass(frozen=True)
class Evaluation:
    """What the weights after a step give on the held-out rows, and what they answer to `report.prompts`."""

    step: int
    loss: float | None = None  # if there are held-out rows
    figures: Mapping[str, float] = field(default_factory=dict)  # the objective's, and each source's `loss/NAME`
    samples: Sequence[Mapping[str, Any]] = ()  # each a `prompt`, the `text` of its answer, and whether that `stopped`

    def as_line(self) -> dict[str, Any]:
        """Returns the figures under their keys in metrics.jsonl."""
        figures = {} if self.loss is None else {"loss": self.loss, **self.figures}
        samples = {SAMPLES: [dict(sample) for sample in self.samples]} if self.samples else {}
        return {"step": self.step} | {f"eval_{name}": value for name, value in figures.items()} | samples


_OWN_KEYS = {*_TAGS, *(each.name for each in fields(StepMetrics)), *(f"lost_to_{delay}" for delay in Delay)}


class Reporter:
    """Receives a run's steps and evaluations, on the first rank. A subclass overrides what concerns it."""

    def step(self, metrics: StepMetrics) -> None: ...

    def evaluation(self, evaluation: Evaluation) -> None: ...

    def before_checkpoint(self) -> None: ...

    def ending(self, finished: bool) -> None:
        """Is called before `close` unless the run has failed. One that has not `finished` was told to stop."""

    def close(self) -> None: ...


class MetricsWriter(Reporter):
    """Appends each step and evaluation to both files. A failure to write gives a warning, and the run goes on."""

    def __init__(self, folder: Path, step: int = 0) -> None:
        self.go_on_in(folder, step)

    def go_on_in(self, folder: Path, step: int) -> None:
        """Writes to that folder from here on, and drops what it has of steps after `step`."""
        self._path = folder / METRICS
        self._events = folder / TENSORBOARD / f"events.out.tfevents.{time.time():.0f}.headrace"
        self.evaluated: int | None = None  # the last step that has an evaluation
        with self._writing():
            kept = [line for line in _lines_in(self._path) if step and line["step"] <= step]
            evaluations = [line for line in kept if "eval_loss" in line or SAMPLES in line]
            self.evaluated = max((line["step"] for line in evaluations), default=None)
            if self._path.exists():
                write_whole(self._path, "".join(json.dumps(line) + "\n" for line in kept))
            # Made anew, since a killed run's events may end before its checkpoint or after it.
            remove_events(folder)
            self._events.parent.mkdir(exist_ok=True)
            _append(self._events, _records([Event(wall_time=time.time(), file_version="brain.Event:2")]))
            _append(self._events, _records(map(_event, kept)))

    def step(self, metrics: StepMetrics) -> None:
        self._write(metrics.as_line())

    def evaluation(self, evaluation: Evaluation) -> None:
        self._write(evaluation.as_line())

    def before_checkpoint(self) -> None:
        """Flushes metrics.jsonl to disk, so that no checkpoint is ahead of it."""
        with self._writing():
            sync(self._path)

    def _write(self, figures: dict[str, Any]) -> None:
        line = without_nan(figures)
        with self._writing():
            _append(self._path, f"{json.dumps(line)}\n".encode())
            _append(self._events, _records([_event(line)]))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            warn_once(f"Cannot write to {self._path.parent} ({error.strerror}), so its metrics will have gaps.")


def has_steps(folder: Path) -> bool:
    """Whether metrics.jsonl holds anything but an evaluation before step 1."""
    path = folder / METRICS
    return path.exists() and [line["step"] for line in _lines_in(path)] != [0]


def _lines_in(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the lines of a metrics.jsonl, except any that a kill has torn."""
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            line = json.loads(text)
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield line


def remove_events(folder: Path) -> None:
    """Deletes a run's own TensorBoard files, and none that another program has put beside them."""
    for path in (folder / TENSORBOARD).glob("events.out.tfevents.*.headrace"):
        path.unlink()


def without_nan(line: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the line with None for each figure that is not finite, since JSON has no such numbers."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in line.items()
    }


def scalars_of(line: Mapping[str, Any]) -> dict[str, float]:
    """Returns the figures of a line of metrics.jsonl that make curves, under names such as `train/loss`."""
    values = {key: math.nan if value is None else value for key, value in line.items()}
    scalars = {tag: values[key] / unit for key, (tag, unit) in _TAGS.items() if key in values}
    scalars |= {f"lost/{delay}": values[key] for delay in Delay if (key := f"lost_to_{delay}") in values}
    for key in values.keys() - _OWN_KEYS:  # the objective's figures
        if isinstance(values[key], int | float):
            scalars[f"eval/{key.removeprefix('eval_')}" if "eval_loss" in values else f"train/{key}"] = values[key]
    if values.get("seconds") and "tokens" in values:
        scalars["speed/tokens_per_second"] = values["tokens"] / values["seconds"]
    return scalars


def _event(line: Mapping[str, Any]) -> Any:
    """Turns a line of metrics.jsonl into a TensorBoard event."""
    summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars_of(line).items()])
    return Event(wall_time=time.time(), step=line["step"], summary=summary)


def _records(events: Iterable[Any]) -> bytes:
    """Encodes events as the bytes of an event file."""
    data = io.BytesIO()
    writer = RecordWriter(data)
    for event in events:
        writer.write(event.SerializeToString())
    return data.getvalue()


def _append(path: Path, data: bytes) -> None:
    """Appends all of `data` or none of it, since a torn record would spoil the next."""
    size = path.stat().st_size if path.exists() else 0
    try:
        with path.open("ab") as file:
            file.write(data)
    except OSError:
        with contextlib.suppress(OSError):
            os.truncate(path, size)
        raise
