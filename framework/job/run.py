"""Runs a whole training job, from a config to an exported model."""

import contextlib
import gc
import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from framework import ops
from framework.checkpoint.directory import CHECKPOINTS, Checkpoint, readable
from framework.checkpoint.export import NotFinite
from framework.checkpoint.manifest import Manifest, Progress
from framework.checkpoint.model_files import Contents
from framework.console import waiting_for
from framework.distributed import signals
from framework.distributed.causes import Refusal
from framework.distributed.world import World
from framework.engine.builder import build_engine
from framework.engine.engine import Engine
from framework.errors import require
from framework.job.agreement import require_same_job
from framework.job.checkpoint_manager import CheckpointManager, require_one_whole
from framework.job.compose import to_yaml
from framework.job.config import Config
from framework.job.evaluation.evaluator import Evaluator
from framework.job.evaluation.history import LossHistory
from framework.job.evaluation.selection import ModelSelection
from framework.job.identity import changed_keys, could_not_pack, identity_of, require_same_run
from framework.job.layout import settle_here
from framework.job.length import check_warmup, last_of
from framework.job.loop import DIVERGED, Loop
from framework.job.other_models.forecast import other_passes
from framework.job.other_models.passes import passes_for
from framework.job.prepare import Prepared, Target, check_targets, prepare
from framework.job.reporting import callbacks_of, open_reporters
from framework.job.run_folder.exports import export_somewhere, has_lost_exports, report_exports, set_exports_aside
from framework.job.run_folder.folder import ADAPTER, MODEL, RunRecord, launcher
from framework.job.run_folder.output import OutputFolder
from framework.job.talking.samples import Sampler
from framework.profiling.flops import Flops
from framework.report.plans import describe_forecast, describe_rank
from framework.sizes import count_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Past:
    """What rank 0 finds in the output folder."""

    folder: Path
    record: RunRecord | None = None
    checkpoints: list[Checkpoint] = field(default_factory=list)  # newest first
    faults: dict[Path, str] = field(default_factory=dict)

    @property
    def newest(self) -> Manifest | None:
        return self.checkpoints[0].manifest if self.checkpoints else None

    @property
    def progress(self) -> Progress:
        return self.newest.progress if self.newest else Progress()

    @property
    def identity(self) -> dict[str, Any]:
        if self.newest:
            return self.newest.job
        return self.record.job if self.record else {}

    @property
    def evaluations(self) -> dict[str, Any] | None:
        return self.record.evaluations if self.record else None


def run(config: Config, world: World) -> Path:
    """Trains the job, or resumes it if its folder has a checkpoint, and exports the result.

    Every rank calls this with the same config. It returns the folder that the run has ended in.
    """
    require(config.data.train, "Give data.train, a data file, a folder or a hub data set")
    with contextlib.ExitStack() as stack:
        output = OutputFolder(world, config.output_dir, stack)
        past = _Past(output.path)
        with world.together():
            if world.rank == 0:
                past = _read_past(output.path)
        past = world.gather(past)[0]
        target = Target.of(world, config)
        with waiting_for("Checking the model's files and the data"), world.together():
            callbacks = callbacks_of(config) if world.rank == 0 else []
            earlier = past.newest.layout if past.newest else None
            require(earlier != {}, f"{past.folder} holds checkpoints of a Python script. Give another output_dir.")
            may_pack = not could_not_pack(past.identity)
            config = replace(config, output_dir=str(past.folder))
            job = prepare(config, target, earlier, may_pack, past.identity, may_stay_open=True)
            job.origin.weights()  # which refuses files that do not match the model
            if job.other_model:
                job.other_model.origin.weights()
            sampler, identity = Sampler(job), identity_of(job)
            finished = _check_past(job, identity, past)
            if world.rank == 0 and not finished:
                check_targets(job)
        require_same_job(world, job, identity)
        if finished:
            at_end = past.record and past.record.exported == last_of(job, past.progress).step
            key = "train.steps or train.epochs" if at_end else "train.early_stopping"
            log.info("%s is finished, and stays as it is. Raise %s to go on.", past.folder, key)
            if world.rank == 0 and past.record:
                report_exports(past.folder, past.record, _export_names(job))
        else:
            if job.has_open_layout:
                job, reasons = settle_here(job, world, target)
                log.info("%s", "\n".join(reasons))
                sampler = Sampler(job)  # which goes by the micro-batch's size
            if job.config.parallel.replicas != config.parallel.replicas:
                world = world.on_mesh(job.config.parallel.replicas)
            _train(job, identity, past, world, output, sampler, callbacks, stack)
    return output.path


def _read_past(folder: Path) -> _Past:
    """Reads what earlier launches have left in the folder: the record and the checkpoints."""
    record = RunRecord.read(folder)
    checkpoints, faults = readable(folder / CHECKPOINTS)
    require_one_whole({} if checkpoints else faults)
    own = [each for each in checkpoints if record and each.manifest.source.get("run") == record.run]
    if own and own[0] is not checkpoints[0]:
        log.warning("%s is another run's, and stays as it is.", checkpoints[0].folder)
    return _Past(folder, record, own or checkpoints, faults)


def _check_past(job: Prepared, identity: dict[str, Any], past: _Past) -> bool:
    """Refuses a folder that this job cannot go on in. Returns whether there is nothing left to do."""
    require_same_run(past.folder, past.identity, identity, job.config.checkpoint.retune)
    start = past.progress
    steps = last_of(job, start).step
    traced = job.config.train.trace_step or 0
    require(traced <= steps, f"train.trace_step is {traced}, but the run has {steps} steps")
    done = (past.record.exported or 0) if past.record and past.record.finished else 0
    require(steps >= max(start.step, done), f"{past.folder} is at step {max(start.step, done)}, past this job's end")
    if done and job.config.train.early_stopping:
        history = LossHistory.resumed(past.evaluations, job.corpus.held_out.digest, done)
        steps = done if history.has_stalled(job.config.train.early_stopping) else steps
    require(
        past.checkpoints or done in (0, steps),
        f"{past.folder} is finished, and has no checkpoint to go on from. Give another output_dir.",
    )
    return done == steps


def _train(
    job: Prepared,
    identity: dict[str, Any],
    past: _Past,
    world: World,
    output: OutputFolder,
    sampler: Sampler,
    callbacks: list[Any],
    stack: contextlib.ExitStack,
) -> None:
    """Builds the engine, resumes, runs the loop and exports."""
    output.take_over()

    def is_same_job(then: dict[str, Any]) -> bool:
        return not changed_keys(then, identity, retune=True)

    manager = CheckpointManager(job, identity, world, output, past.newest, is_same_job)
    saves = past.progress.step < last_of(job, past.progress).step
    with waiting_for("Trying the output folder"):
        manager.check_room(saves)
        manager.try_disk()
    training, evaluation = passes_for(job, world, last_of(job, past.progress).rows)
    settings = job.load_teacher(world, stack)
    engine = build_engine(job.chain, job.objective, manager.first_weights, world, settings)
    stack.callback(engine.release_disk)  # after a failure too, when the rest is left for the exit to free
    if any(plan.training.placement.on_disk for plan in engine.planned.plans):
        manager.check_room(saves)  # the weights may have gone to the same disk
    with waiting_for("Comparing the weights with those that the run began with"):
        manager.settle_digests()
    _describe(job, engine)
    start = manager.resume(engine, past.checkpoints, past.faults)
    gc.freeze()  # scanning what the compiler left behind would stop all lanes for a tenth of a second
    steps = last_of(job, start).step
    check_warmup(job, steps)
    history = LossHistory.resumed(past.evaluations, job.corpus.held_out.digest, start.step)
    record = RunRecord(identity, launcher(), run=manager.run, exports={})
    record = replace(record, evaluations=history.as_json() if history.losses else None)
    if past.record or past.checkpoints:
        # An attempt may have exported the last step, and ended before its evaluation did.
        current = bool(past.record and past.record.exported == start.step == steps)
        current = current and not job.config.checkpoint.best and not (past.record and past.record.best)
        exports = set_exports_aside(world, output, past.record, current)
        record = replace(record, exported=steps if exports else None, exports=exports)
    output.begin(record, lambda folder: to_yaml(replace(job.config, output_dir=str(folder))), start.step)
    reporters = open_reporters(job.config, callbacks, output, start.step, steps, stack)
    evaluated = world.gather(output.metrics.evaluated if output.metrics else None)[0]
    evaluator = Evaluator(job, engine, replace(evaluation, engine=engine), sampler)
    selection = ModelSelection(job.config, history, engine, manager, output)
    loop = Loop(
        job, engine, manager, reporters, output, evaluated, replace(training, engine=engine), evaluator, selection
    )
    with signals.deferred():
        end, is_over = loop.run(start)
        if is_over:
            _finish(loop, end)
        engine.close()
    require(
        not (is_over and end.non_finite), f"The last step was not finite, so the model may have diverged. {DIVERGED}"
    )
    for reporter in reporters:
        reporter.ending(finished=is_over)


def _finish(loop: Loop, end: Progress) -> None:
    """Evaluates the last step, and exports it or the best one."""
    job, output = loop.job, loop.output
    results: dict[str, Any] = {"step": end.step}
    if job.config.checkpoint.best:
        loop.evaluate(end)
        best = loop.selection.load_best(end.step)
        output.update(best=best)
        results = {"step": best, "eval_loss": loop.selection.history.losses.get(best)}
    contents = loop.manager.contents.with_results(**results)
    # Otherwise before the last evaluation, whose failure must not cost the weights.
    _export(job, contents, loop.engine, output, end.step)
    loop.evaluate(end)
    if has_lost_exports(loop.engine.world, output, _export_names(job)):
        _export(job, contents, loop.engine, output, end.step)
    output.update(finished=not end.non_finite)


def _describe(job: Prepared, engine: Engine) -> None:
    """Logs how the job is laid out, and its forecast speed."""
    world, limits = engine.world, job.batching.limits
    kernels = world.gather(f"AdamW ({ops.instruction_sets()[0]}) on {world.threads} threads")
    config, layout = job.config, ""
    if world.size > 1:
        pipelines = count_of(world.replicas, "pipeline", "pipelines")
        layout = f"schedule={config.schedule.name} on {pipelines} of {count_of(world.depth, 'rank', 'ranks')}, "
    rows = count_of(limits.rows, "row", "rows")
    log.info("swap=%s on %s, %sin micro-batches of %s", config.swap.name, world.device.type, layout, rows)
    on_gpu, lora = world.device.type == "cuda", config.lora.rank is not None
    for rank in engine.planned.planner.owners.first_replica:
        placement = "\n".join(describe_rank(engine.planned, rank, on_gpu=on_gpu, lora=lora))
        log.info("%s\n  CPU          %s", placement, kernels[rank])
    if engine.planned.forecast:
        others = other_passes(job, engine.planned, job.teacher.engine.planned if job.teacher else None)
        sizes = job.batching.batch_size, job.batching.group_size
        lines = describe_forecast(engine.planned, Flops.of(job.chain), limits, *sizes, others)
        log.info("%s", "\n".join(lines))


def _export_names(job: Prepared) -> list[str]:
    wanted = {ADAPTER: job.origin.adapter is not None, MODEL: job.config.lora.merge}
    return [name for name in wanted if wanted[name]]


@waiting_for("Exporting")
def _export(job: Prepared, contents: Contents, engine: Engine, output: OutputFolder, step: int) -> None:
    def write_model(folder: Path) -> None:
        engine.export(folder, contents)

    def write_adapter(folder: Path) -> None:
        assert job.origin.adapter is not None
        processor = contents.files if job.chain.takes_images else ()
        engine.export_adapter(folder, job.origin.adapter, job.contents.tokenizer, contents.card, processor)

    try:
        for name in _export_names(job):
            export_somewhere(engine.world, output, name, step, write_adapter if name == ADAPTER else write_model)
    except NotFinite as error:
        raise Refusal(f"{error} The run has diverged. {DIVERGED}", 0) from error
