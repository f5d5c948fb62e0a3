"""A whole training run, from a config to an exported model."""

import contextlib
import gc
import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from framework import ops
from framework.agreement import require_same_job
from framework.compose import to_yaml
from framework.config import Config
from framework.errors import require
from framework.model.compiler import graphs_compiled
from framework.model.flops import Flops
from framework.ops.device import reserved_memory
from framework.optim.lr_schedule import lr_factor
from framework.prepare import Prepared, Target, prepare
from framework.report.folder import ADAPTER, MODEL, claimed, new_folder
from framework.report.metrics import MetricsWriter, StepMetrics
from framework.report.plans import describe_forecast, describe_rank, lost_shares
from framework.report.progress import ProgressDisplay
from framework.report.summary import Summary
from framework.report.trace import write_trace
from framework.runtime.machine import used_host_memory
from framework.runtime.world import World
from framework.trainer import Trainer

log = logging.getLogger(__name__)

_NON_FINITE_STEPS = 5  # in a row, which end a run
_TIMED_EVERY = 20  # steps, from the second. Timing every action costs a little

Reporter = MetricsWriter | ProgressDisplay | Summary


def run(config: Config, world: World) -> Path:
    """Every rank calls this with the same config. It returns the output folder."""
    require(config.data.train, "Give data.train, a data file, a folder or a hub data set")
    with contextlib.ExitStack() as stack:
        with world.together():
            folder = stack.enter_context(new_folder(config.output_dir)) if world.rank == 0 else Path()
        folder = world.gather(folder)[0]
        target = Target.of(world, config)
        with world.together():
            job = prepare(replace(config, output_dir=str(folder)), target)
            weights = job.origin.weights()
            traced, steps = job.config.train.trace_step or 0, _steps(job)
            require(traced <= steps, f"train.trace_step is {traced}, but the run has {steps} steps")
        require_same_job(world, job)
        trainer = Trainer(job.chain, weights, world, job.settings)
        _describe(job, trainer)
        gc.freeze()  # scanning what the compiler left behind would stop all lanes for a tenth of a second
        reporters: list[Reporter] = []
        with world.together():
            if world.rank == 0:
                stack.enter_context(claimed(folder, to_yaml(job.config)))
                reporters += [Summary(), MetricsWriter(folder), ProgressDisplay(steps)]
                for reporter in reporters:
                    stack.callback(reporter.close)
        ended_finite = _train(job, trainer, reporters)
        # Before the last evaluation, whose failure must not cost the weights.
        _export(job, trainer, folder)
        _evaluate(job, trainer, reporters, steps)
        trainer.close()
    require(ended_finite, "The last step was not finite, so the model may have diverged. Lower optimizer.lr.")
    return folder


def _describe(job: Prepared, trainer: Trainer) -> None:
    world, limits = trainer.world, job.batching.limits
    kernels = world.gather(f"AdamW ({ops.instruction_sets()[0]}) on {world.threads} threads")
    config, layout = job.config, f"a pipeline of {world.depth} x {world.replicas} replica(s)"
    layout = f"schedule={config.schedule.name} on {layout}, " if world.size > 1 else ""
    log.info("swap=%s on %s, %sin micro-batches of %d", config.swap.name, world.device.type, layout, limits.rows)
    for rank in trainer.planned.planner.owners.first_replica:
        log.info("%s\n  CPU          %s", "\n".join(describe_rank(trainer.planned, rank)), kernels[rank])
    if trainer.planned.forecast:
        lines = describe_forecast(trainer.planned, Flops.of(trainer.chain), limits, job.batching.batch_size)
        log.info("%s", "\n".join(lines))


def _export(job: Prepared, trainer: Trainer, folder: Path) -> None:
    if job.origin.adapter:
        trainer.export_adapter(folder / ADAPTER, job.origin.adapter, job.contents.tokenizer)
        log.info("The adapter is in %s", folder / ADAPTER)
    if job.config.lora.merge:
        trainer.export(folder / MODEL, job.contents)
        log.info("The model is in %s", folder / MODEL)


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
    config, world, flops = job.config, trainer.world, Flops.of(trainer.chain)
    steps = job.batching.steps(job.rows, _rows(job), config.train.seed if config.data.shuffle else None)
    start = time.perf_counter()
    for number, step in enumerate(steps, start=1):
        lr = config.optimizer.lr * lr_factor(config.lr_schedule, number, _steps(job))
        traced = number == config.train.trace_step
        result = trainer.step(step.batches, lr, timed=traced or number % _TIMED_EVERY == 2)
        seconds = time.perf_counter() - start
        own = reserved_memory(world.device), used_host_memory(), result.timeline
        gpu, host, timelines = zip(*world.gather(own), strict=True)
        if traced and result.timeline and world.rank == 0:
            write_trace(timelines, Path(config.output_dir or "."))
        yield StepMetrics(
            step=number,
            loss=result.loss,
            grad_norm=result.grad_norm,
            lr=lr,
            tokens=step.tokens,
            targets=result.targets,
            seconds=seconds,
            skipped=result.skipped,
            gpu_bytes=max(gpu),
            host_bytes=sum(host),
            tflops=flops.step(step.tokens, step.pairs) / seconds / world.size / 1e12,
            lost=lost_shares(timelines) if result.timeline else {},
            router_loss=result.router_loss,
            graphs=graphs_compiled(),
        )
        start = time.perf_counter()


def _evaluate(job: Prepared, trainer: Trainer, reporters: Sequence[Reporter], number: int) -> None:
    if rows := job.held_out:
        loss = trainer.evaluate(step.batches for step in job.batching.steps(rows, len(rows)))
        for reporter in reporters:
            reporter.evaluation(number, loss)


def _rows(job: Prepared) -> int:
    train = job.config.train
    return train.steps * train.batch_size if train.steps else max(round((train.epochs or 1) * len(job.rows)), 1)


def _steps(job: Prepared) -> int:
    return math.ceil(_rows(job) / job.config.train.batch_size)
