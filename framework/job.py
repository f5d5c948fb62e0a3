"""A whole training run, from a config to an exported model."""

import contextlib
import gc
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from framework import ops
from framework.agreement import require_same_job
from framework.api.setup import Setup
from framework.checkpoint.manifest import Manifest, Progress
from framework.checkpoint.shelf import CHECKPOINTS, Checkpoint, Shelf, readable
from framework.compose import to_yaml
from framework.config import Config
from framework.engine import Engine
from framework.errors import require
from framework.identity import identity_of, require_same_run
from framework.keeper import Keeper, require_one_whole
from framework.loop import DIVERGED, Loop, last_of
from framework.model.flops import Flops
from framework.prepare import Prepared, Target, check_targets, prepare
from framework.report.folder import ADAPTER, MODEL, Record, begun, held_folder, launcher, set_exports_aside
from framework.report.metrics import MetricsWriter, Reporter
from framework.report.plans import describe_forecast, describe_rank
from framework.report.progress import ProgressDisplay
from framework.report.summary import Summary
from framework.runtime import signals
from framework.runtime.world import World
from framework.trainer import Trainer, trainer_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Past:
    """What rank 0 finds in the output folder."""

    folder: Path
    record: Record | None = None
    checkpoints: list[Checkpoint] = field(default_factory=list)  # newest first
    faults: dict[Path, str] = field(default_factory=dict)

    @property
    def newest(self) -> Manifest | None:
        return self.checkpoints[0].manifest if self.checkpoints else None

    @property
    def progress(self) -> Progress:
        return self.newest.progress if self.newest else Progress()


def run(config: Config, world: World) -> Path:
    """Every rank calls this with the same config. It returns the output folder."""
    require(config.data.train, "Give data.train, a data file, a folder or a hub data set")
    with contextlib.ExitStack() as stack:
        past = _Past(Path())
        with world.together():
            if world.rank == 0:
                folder = stack.enter_context(held_folder(config.output_dir))
                past = _Past(folder, Record.read(folder), *readable(folder / CHECKPOINTS))
                require_one_whole({} if past.checkpoints else past.faults)
        past = world.gather(past)[0]
        target = Target.of(world, config)
        with world.together():
            earlier = past.newest.layout if past.newest else None
            require(earlier != {}, f"{past.folder} holds checkpoints of a Python script. Give another output_dir.")
            job = prepare(replace(config, output_dir=str(past.folder)), target, earlier)
            job.origin.weights()  # which refuses files that do not match the model
            identity = identity_of(job)
            finished = _check_past(job, identity, past)
            if world.rank == 0 and not finished:
                check_targets(job)
        require_same_job(world, job, identity)
        if finished:
            log.info("%s is finished, and stays as it is. Raise train.steps or train.epochs to go on.", past.folder)
            if world.rank == 0 and job.origin.adapter and config.lora.merge and not (past.folder / MODEL).exists():
                log.warning("It has no merged model. `headrace export %s` writes one.", past.folder)
        else:
            _train(job, identity, past, world, stack)
    return past.folder


def _check_past(job: Prepared, identity: dict[str, Any], past: _Past) -> bool:
    """Refuses a folder that this job cannot go on in. Returns whether there is nothing left to do."""
    then, start = past.newest.job if past.newest else past.record.job if past.record else {}, past.progress
    require_same_run(past.folder, then, identity, job.config.checkpoint.retune)
    steps, traced = last_of(job, start).step, job.config.train.trace_step or 0
    require(traced <= steps, f"train.trace_step is {traced}, but the run has {steps} steps")
    done = (past.record.exported or 0) if past.record and past.record.finished else 0
    require(steps >= max(start.step, done), f"{past.folder} is at step {max(start.step, done)}, past this job's end")
    require(
        past.checkpoints or done in (0, steps),
        f"{past.folder} is finished, and has no checkpoint to go on from. Give another output_dir.",
    )
    return done == steps


def _train(job: Prepared, identity: dict[str, Any], past: _Past, world: World, stack: contextlib.ExitStack) -> None:
    folder = past.folder
    keeper = Keeper(job, identity, Shelf(world, folder))
    keeper.check_room(world, saves=past.progress.step < last_of(job, past.progress).step)
    engine = Engine(job.chain, keeper.first_weights(past.checkpoints), world, job.settings)
    closing = contextlib.ExitStack()
    closing.callback(engine.close)
    trainer = trainer_of(Setup(engine, list, job.contents, closing))
    _describe(job, engine)
    start = keeper.resume(engine, past.checkpoints, past.faults)
    gc.freeze()  # scanning what the compiler left behind would stop all lanes for a tenth of a second
    steps, exported = last_of(job, start).step, past.record.exported if past.record else None
    record = Record(identity, launcher(), exported=steps if exported == start.step == steps else None)
    reporters: list[Reporter] = []
    evaluated = 0
    with world.together():
        if world.rank == 0:
            for path in set_exports_aside(folder, exported) if record.exported is None else ():
                log.info("The earlier export is now %s", path)
            stack.enter_context(begun(folder, record, to_yaml(job.config)))
            writer = MetricsWriter(folder, start.step)
            evaluated = writer.evaluated
            reporters += [Summary(), writer, ProgressDisplay(steps, start.step)]
            for reporter in reporters:
                stack.callback(reporter.close)
    loop = Loop(job, trainer, engine, keeper, reporters, folder, world.gather(evaluated)[0])
    with signals.deferred():
        if (end := loop.run(start)).step == steps:
            _write(replace(record, exported=steps), folder, world)
            # Before the last evaluation, whose failure must not cost the weights.
            _export(job, trainer, engine, folder)
            loop.evaluate(steps)
            _write(replace(record, exported=steps, finished=not end.non_finite), folder, world)
        trainer.close()
    diverged = end.step == steps and end.non_finite
    require(not diverged, f"The last step was not finite, so the model may have diverged. {DIVERGED}")


def _write(record: Record, folder: Path, world: World) -> None:
    with world.together():
        if world.rank == 0:
            record.write(folder)


def _describe(job: Prepared, engine: Engine) -> None:
    world, limits = engine.world, job.batching.limits
    kernels = world.gather(f"AdamW ({ops.instruction_sets()[0]}) on {world.threads} threads")
    config, layout = job.config, f"a pipeline of {world.depth} x {world.replicas} replica(s)"
    layout = f"schedule={config.schedule.name} on {layout}, " if world.size > 1 else ""
    log.info("swap=%s on %s, %sin micro-batches of %d", config.swap.name, world.device.type, layout, limits.rows)
    for rank in engine.planned.planner.owners.first_replica:
        log.info("%s\n  CPU          %s", "\n".join(describe_rank(engine.planned, rank)), kernels[rank])
    if engine.planned.forecast:
        lines = describe_forecast(engine.planned, Flops.of(job.chain), limits, job.batching.batch_size)
        log.info("%s", "\n".join(lines))


def _export(job: Prepared, trainer: Trainer, engine: Engine, folder: Path) -> None:
    """What is there already is this step's, from an attempt that ended before it could say so."""
    there = engine.world.gather({name for name in (ADAPTER, MODEL) if (folder / name).exists()})[0]
    if job.origin.adapter:
        if ADAPTER not in there:
            engine.export_adapter(folder / ADAPTER, job.origin.adapter, job.contents.tokenizer)
        log.info("The adapter is in %s", folder / ADAPTER)
    if job.config.lora.merge:
        if MODEL not in there:
            trainer.export(folder / MODEL)
        log.info("The model is in %s", folder / MODEL)
