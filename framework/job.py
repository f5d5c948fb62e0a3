"""A whole training run, from a config to an exported model."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from framework.compose import to_yaml
from framework.config import Config
from framework.errors import require
from framework.ops.device import reserved_memory
from framework.optim.lr_schedule import lr_factor
from framework.prepare import Prepared, prepare
from framework.report.folder import MODEL, claimed, new_folder
from framework.report.metrics import MetricsWriter, StepMetrics
from framework.report.progress import ProgressDisplay
from framework.runtime.machine import used_host_memory
from framework.runtime.world import World
from framework.trainer import Trainer

log = logging.getLogger(__name__)

_NON_FINITE_STEPS = 5  # in a row, which end a run

Reporter = MetricsWriter | ProgressDisplay


def run(config: Config, world: World) -> Path:
    """Every rank calls this with the same config. It returns the output folder."""
    with contextlib.ExitStack() as stack:
        with world.together():
            folder = stack.enter_context(new_folder(config.output_dir)) if world.rank == 0 else Path()
        folder = world.gather(folder)[0]
        with world.together():
            job = prepare(replace(config, output_dir=str(folder)), world)
        trainer = Trainer(job.model, job.weights, world, job.settings)
        reporters: list[Reporter] = []
        with world.together():
            if world.rank == 0:
                stack.enter_context(claimed(folder, to_yaml(job.config)))
                reporters += [MetricsWriter(folder), ProgressDisplay(_steps(job))]
                for reporter in reporters:
                    stack.callback(reporter.close)
        ended_finite = _train(job, trainer, reporters)
        # Before the last evaluation, whose failure must not cost the weights.
        trainer.export(folder / MODEL, job.tokenizer)
        _evaluate(job, trainer, reporters, _steps(job))
        trainer.close()
    log.info("The model is in %s", folder / MODEL)
    require(ended_finite, "The last step was not finite, so the model may have diverged. Lower optimizer.lr.")
    return folder


def _train(job: Prepared, trainer: Trainer, reporters: Sequence[Reporter]) -> bool:
    """Returns whether the last step that had targets was finite."""
    steps, non_finite = _steps(job), 0
    for metrics in _take_steps(job, trainer):
        for reporter in reporters:
            reporter.step(metrics)
        if metrics.targets:
            non_finite = non_finite + 1 if metrics.skipped else 0
        if metrics.skipped:
            cause = "its loss or gradient is not finite" if metrics.targets else "it has no token to learn from"
            log.warning("Step %d changes no weights, because %s", metrics.step, cause)
        require(non_finite < _NON_FINITE_STEPS, f"{non_finite} steps in a row were not finite. Lower optimizer.lr.")
        if metrics.step < steps and metrics.step % (job.config.train.eval_every or steps) == 0:
            _evaluate(job, trainer, reporters, metrics.step)
    return non_finite == 0


def _take_steps(job: Prepared, trainer: Trainer) -> Iterator[StepMetrics]:
    config, world = job.config, trainer.world
    steps = job.batching.steps(job.rows, _rows(job), config.train.seed if config.data.shuffle else None)
    start = time.perf_counter()
    for number, step in enumerate(steps, start=1):
        lr = config.optimizer.lr * lr_factor(config.lr_schedule, number, _steps(job))
        result = trainer.step(step.batches, lr)
        gpu, host = zip(*world.gather((reserved_memory(world.device), used_host_memory())), strict=True)
        yield StepMetrics(
            step=number,
            loss=result.loss,
            grad_norm=result.grad_norm,
            lr=lr,
            tokens=step.tokens,
            targets=result.targets,
            seconds=time.perf_counter() - start,
            skipped=result.skipped,
            gpu_bytes=max(gpu),
            host_bytes=sum(host),
        )
        start = time.perf_counter()


def _evaluate(job: Prepared, trainer: Trainer, reporters: Sequence[Reporter], number: int) -> None:
    if job.held_out:
        loss = trainer.evaluate(step.batches for step in job.batching.steps(job.held_out, len(job.held_out)))
        for reporter in reporters:
            reporter.evaluation(number, loss)


def _rows(job: Prepared) -> int:
    train = job.config.train
    return train.steps * train.batch_size if train.steps else max(round((train.epochs or 1) * len(job.rows)), 1)


def _steps(job: Prepared) -> int:
    return math.ceil(_rows(job) / job.config.train.batch_size)
