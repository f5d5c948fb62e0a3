"""The training loop of a job: takes the steps, and reports, evaluates and saves between them."""

import contextlib
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from framework.checkpoint.manifest import Progress
from framework.console import waiting_for
from framework.data.batching.steps import Step
from framework.distributed import signals
from framework.distributed.machine import used_host_memory
from framework.engine.engine import Engine
from framework.errors import require
from framework.job.checkpoint_manager import CheckpointManager
from framework.job.evaluation.evaluator import Evaluator
from framework.job.evaluation.selection import ModelSelection
from framework.job.length import ends_period, last_of
from framework.job.other_models.passes import JobPasses
from framework.job.prepare import Prepared
from framework.job.run_folder.folder import STOP
from framework.job.run_folder.output import OutputFolder
from framework.ops.device import reserved_memory
from framework.ops.torch_private import graphs_compiled
from framework.optim.lr_schedule import lr_factor
from framework.plan.timeline import Timeline, lost_shares
from framework.profiling.flops import Flops
from framework.report.metrics import Reporter, StepMetrics
from framework.report.trace import write_trace
from framework.sizes import parse_duration

log = logging.getLogger(__name__)

_NON_FINITE_STEPS = 5  # in a row, which end a run
_TIMED_EVERY = 20  # steps, from the second. Timing every action costs a little
DIVERGED = (
    "Lower optimizer.lr. With checkpoint.retune=true that goes on from the newest checkpoint, so delete any that had "
    "diverged already."
)


@dataclass
class Loop:
    """Trains a prepared job on its engine. Every rank makes the same calls."""

    job: Prepared
    engine: Engine
    manager: CheckpointManager
    reporters: Sequence[Reporter]
    output: OutputFolder
    evaluated: int | None  # the last step that this launch or an earlier one has evaluated
    passes: JobPasses  # over the training rows
    evaluator: Evaluator
    selection: ModelSelection

    def run(self, progress: Progress) -> tuple[Progress, bool]:
        """Trains from `progress` on. Returns how far it has come, and whether the run is over and not just stopped."""
        job, config, world = self.job, self.job.config, self.engine.world
        last, flops = last_of(job, progress), Flops.of(job.chain)
        # A checkpoint comes before its step's evaluation, since a job that is told to stop may have little time.
        self._evaluate_if_due(progress, last.step)
        seed = config.train.seed if config.data.shuffle else None
        start, stopped = time.perf_counter(), False
        steps = job.batching.steps(job.rows, last.rows, seed, progress.rows, (world.replica, world.replicas))
        for taken, step in enumerate(steps):
            if self.selection.has_stalled:
                self._stop_early(progress, last.step)
                break
            rows = min(progress.rows + config.train.batch_size, last.rows)
            # After the first, the steps' own lines tell how long one takes.
            with contextlib.nullcontext() if taken else waiting_for(f"Taking step {progress.step + 1}"):
                metrics = self._take(step, Progress(progress.step + 1, rows), last.step, flops, start)
            non_finite = progress.non_finite
            if metrics.targets and not metrics.overflowed:  # by which the loss scale finds its level
                non_finite = non_finite + 1 if metrics.skipped else 0
            progress = Progress(metrics.step, rows, non_finite)
            self._report(metrics, non_finite)
            ends = progress.step == last.step
            # Each rank has its own clock and signals.
            votes = world.gather((self._reason_to_stop(), self.manager.is_due(progress, ends)))
            reasons, due = zip(*votes, strict=True)
            reason = None if ends else next(filter(None, reasons), None)
            if reason or any(due):
                self._flush_reports()
                folder = self.manager.save(self.engine, progress, must=bool(reason))
                if stopped := bool(reason):
                    message = f"Stopped after step {progress.step} of {last.step}, {reason}"
                    log.info("%s. To go on, repeat the command with output_dir=%s", message, folder)
                    break
            self._evaluate_if_due(progress, last.step)
            start = time.perf_counter()
        self.output.remove_stop_file()
        return progress, not stopped

    def evaluate(self, progress: Progress) -> None:
        """Evaluates the weights after this step and reports that, unless that is done already."""
        if not self.evaluator.has_work or progress.step == self.evaluated:
            return
        evaluation = self.evaluator.evaluate(progress.step)
        self.output.move_if_lost()
        if progress.step and self.job.config.checkpoint.best:
            self._flush_reports()
        # Before the report, by which a later launch would take all this as done.
        if evaluation.loss is not None:
            self.selection.note(progress, evaluation.loss)
        for reporter in self.reporters:
            reporter.evaluation(evaluation)
        self.evaluated = progress.step

    def _evaluate_if_due(self, progress: Progress, last: int) -> None:
        train = self.job.config.train
        periodic = ends_period(self.job, "train.eval_every", train.eval_every, progress)
        if progress.step < last and (periodic if progress.step else train.eval_first):
            self.evaluate(progress)

    def _stop_early(self, progress: Progress, last: int) -> None:
        """Says why the run ends here, and saves it as any run is saved at its end."""
        self.selection.explain_stop(progress.step, last)
        if self.manager.is_due(progress, last=True) and progress.step not in self.manager.saved_steps():
            self._flush_reports()
            self.manager.save(self.engine, progress, must=False)

    def _flush_reports(self) -> None:
        for reporter in self.reporters:
            reporter.before_checkpoint()

    def _take(self, step: Step, after: Progress, steps: int, flops: Flops, start: float) -> StepMetrics:
        """Takes the step that leads to `after`, and gathers its metrics from all ranks."""
        config, world, number = self.job.config, self.engine.world, after.step
        lr = config.optimizer.lr * lr_factor(config.lr_schedule, number, steps)
        traced = number == config.train.trace_step
        self.engine.timed = traced or number % _TIMED_EVERY == 2
        result = self.engine.step(self.job.objective.before_step(step.batches, self.passes), lr)
        seconds = time.perf_counter() - start
        timeline = self.engine.timeline
        own = reserved_memory(world.device), used_host_memory(), timeline and timeline.spans, self.output.is_held()
        gpu, host, spans, held = zip(*world.gather(own), strict=True)
        plans = self.engine.planned.plans  # every rank has all the programs, which are long
        timelines = [Timeline(plan.training, its) for plan, its in zip(plans, spans, strict=True)] if timeline else []
        if not all(held):
            self.output.move_if_lost()
        if traced and timelines and world.rank == 0:
            write_trace(timelines, self.output.path)
        return StepMetrics(
            step=number,
            loss=result.loss,
            grad_norm=result.grad_norm,
            lr=lr,
            tokens=step.tokens,
            targets=int(result.targets),
            seconds=seconds,
            skipped=result.skipped,
            gpu_bytes=max(gpu),
            host_bytes=sum(host),
            tflops=flops.step(step.tokens, step.pairs) / seconds / world.size / 1e12,
            lost=lost_shares(timelines) if timelines else {},
            router_loss=result.router_loss,
            loss_scale=result.loss_scale,
            overflowed=result.overflowed if result.loss_scale else None,
            graphs=graphs_compiled(),
            figures=self.engine.figures,
            epoch=after.rows / len(self.job.rows),
        )

    def _report(self, metrics: StepMetrics, non_finite: int) -> None:
        for reporter in self.reporters:
            reporter.step(metrics)
        if metrics.overflowed:
            message = "Step %d changes no weights: its gradient overflowed fp16 at a loss scale of %d, which is halved"
            log.info(message, metrics.step, metrics.loss_scale)
        elif metrics.skipped:
            cause = "its loss or gradient is not finite" if metrics.targets else "it has no token to learn from"
            log.warning("Step %d changes no weights, because %s", metrics.step, cause)
        require(non_finite < _NON_FINITE_STEPS, f"{non_finite} steps in a row were not finite. {DIVERGED}")

    def _reason_to_stop(self) -> str | None:
        limit = self.job.config.train.time_limit
        if name := signals.received():
            return f"on {name}"
        if os.path.isfile(self.output.path / STOP):
            return f"as {self.output.path / STOP} asked"
        if limit and time.time() - psutil.Process().create_time() > parse_duration("train.time_limit", limit):
            return f"at train.time_limit={limit}"
        return None
