"""The engine: one rank's part of a model, and the steps that all ranks take together. `builder.py` makes it."""

import contextlib
import math
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from framework.distributed.links import Links
from framework.engine.executor import Executor, LayerRunner, Run
from framework.engine.interrupts import uninterrupted
from framework.engine.memory import Memory
from framework.engine.recorder import Recorder
from framework.engine.stored import StoredModel
from framework.engine.unfused import Unfused
from framework.errors import HeadraceError, require, warn_once
from framework.model.chain import Chain
from framework.model.hf.initialize import seed_from
from framework.model.tensors import in_mode
from framework.objectives.objective import Objective, Score
from framework.ops.device import held_memory, limit_memory, without_tf32
from framework.optim.adamw import clip_factor
from framework.optim.given import Given
from framework.plan.arrangement import Arrangement
from framework.plan.program import Program
from framework.plan.timeline import Timeline
from framework.profiling import budget
from framework.profiling.planning import Planned
from framework.profiling.settings import Settings

_ROUNDING = 1e-6  # the relative error to allow in a sum of class weights
_CHANGES_WEIGHT = (
    "The model changes {} as it runs, as clamping or an embedding's max_norm does, and that would be lost."
)
_BEYOND_FP16 = (
    "The model's output is not finite. Some models have activations that are too large for fp16, and need a new run "
    "with train.precision=bf16 or fp32."
)


@dataclass(frozen=True)
class StepResult:
    """What one training step found. It is the same on every rank."""

    loss: float  # the mean over the step's targets, or NaN if it has none
    grad_norm: float  # before clipping
    targets: float
    skipped: bool  # no update follows, because there were no targets or the gradient is not finite
    router_loss: float | None = None  # without its coefficient
    loss_scale: float | None = None  # that the step ran with, in fp16
    overflowed: bool = False  # it is skipped only because that scale was too large, and the next has half of it


class StepObserver(Protocol):
    """Callbacks that a step makes on every rank. If `review` or `before_update` raises, the step was not taken."""

    def review(self) -> None:
        """Is called after the backward pass."""

    def before_update(self, names: set[str], clip: float) -> None:
        """Is called before the update. `names` are the parameters with a gradient here, and may be changed."""

    def updating(self) -> contextlib.AbstractContextManager[None]: ...


class Engine(StoredModel):
    """Trains, evaluates, saves and exports a chain. Every rank makes the same calls with the same batches."""

    def __init__(
        self,
        executor: Executor,
        planned: Planned,
        settings: Settings,
        given: Given | None,
        unfused: Unfused | None,
        open_links: contextlib.ExitStack,
    ) -> None:
        super().__init__(executor, planned)
        self.objective = executor.objective
        self.plan = planned.plans[self.world.rank]
        self.settings = settings
        self.given = given
        self.unfused = unfused
        self.lineage = self.world.gather(uuid.uuid4().hex)[0]  # tells this run's checkpoints from another's
        self.timed = False  # whether a step leaves its `timeline`
        self.timeline: Timeline | None = None
        self.figures: dict[str, float] = {}  # the objective's, of the last step or evaluation
        self._budget = planned.rooms[self.world.rank].budget
        self._open_links = open_links

    def step(self, batches: Sequence[Any], lr: float, observer: StepObserver | None = None) -> StepResult:
        """Takes one training step over the micro-batches, for the mean loss over all their targets.

        By default the AdamW update is only queued here. It overlaps the next call's forward pass, unless `flush`
        applies it first.
        """
        self._open_executor()
        self.require_planned(batches)
        expected_targets = sum(map(self.objective.terms, batches))
        self.steps += 1
        self.timeline, self.figures = None, {}
        scaling = self.loss_scale
        no_targets = StepResult(math.nan, 0.0, 0, skipped=True, loss_scale=scaling.scale if scaling else None)
        if expected_targets == 0:
            return no_targets
        scale = self._open_executor().loss_scale = scaling.scale if scaling else 1.0
        self.chain.take_changed_weights()  # those of profiling, on noise
        recorder = Recorder(self.plan.training) if self.timed else None
        with self._uncounted_on_failure(), self._shards.watching_buffers():
            run = self._run(self.plan.training, batches, scale / expected_targets, lr, recorder)
            self._refuse_changed_weights(observer)
            if observer:
                observer.review()

        router_loss = run.router_load.loss() if run.router_load else None
        squares = [run.squares[bundle] for bundle in sorted(run.squares)]
        local_sums = [_total(squares), len(run.updated_early), *self._totals(run.scores, self.objective.figures)]
        square, updated_early, loss, more_terms, *figures = self.world.sum(local_sums)
        # The loss may turn out to have other terms than the labels foretold.
        targets = expected_targets
        if abs(more_terms) > _ROUNDING * expected_targets:
            targets += more_terms
        if targets <= _ROUNDING * expected_targets:
            return no_targets
        self._note_figures(self.objective.figures, figures, targets)
        # The gradient was divided by the number that the labels foretold, and multiplied by the loss scale.
        rescale = expected_targets / targets / scale
        norm = math.sqrt(square) * rescale
        finite = math.isfinite(norm) and math.isfinite(loss)
        if finite:
            clip = rescale * clip_factor(norm, self.settings.clip_norm)
            if not self._observed_update(run.sums.names, lr, clip, observer):
                finite, norm = False, math.inf
        elif self.settings.early and (updated_early or math.isfinite(loss)):
            raise HeadraceError(
                f"Step {self.steps} has a gradient that is not finite, and train.update=early cannot undo its other "
                "updates. Lower optimizer.lr, or use train.update=late."
            )
        self.timeline = recorder.timeline() if recorder else None
        result = StepResult(loss / targets, norm, targets, not finite, router_loss)
        if scaling is None:
            return result
        self.loss_scale = scaling.after(overflowed=not math.isfinite(norm))
        if not math.isfinite(loss):  # which no smaller scale mends
            warn_once(_BEYOND_FP16)
        return replace(result, loss_scale=scale, overflowed=not finite and math.isfinite(loss) and scaling.can_shrink)

    def evaluate(self, steps: Iterable[Sequence[Any]]) -> float:
        """Returns the mean loss over all the targets of all the steps."""
        return self.mean_of([self.evaluation_sums(batches) for batches in steps])

    def mean_of(self, sums: Sequence[Sequence[float]]) -> float:
        """Returns the mean loss over some results of `evaluation_sums`, and notes their `figures`."""
        loss, targets, *figures = map(sum, zip(*sums, strict=True)) if sums else (0.0, 0.0)
        require(targets > 0, "There are no targets to evaluate on")
        self._note_figures(self._evaluation_figures, figures, targets)
        if self.loss_scale and not math.isfinite(loss):
            warn_once(_BEYOND_FP16)
        return loss / targets

    def find(self, batches: Sequence[Any], finder: Objective, runner: LayerRunner | None = None) -> list[Tensor]:
        """Runs any number of micro-batches in evaluation mode, and returns what `finder` finds in each.

        Every rank gets all of that, on its CPU. `runner` runs the stem and the blocks in the chain's place.
        """
        self.chain.require_within(batches, self.settings.limits)
        with in_mode(self.chain.model, training=False):
            run = self._run(self.plan.evaluation, batches, objective=finder, runner=runner)
        found = {index: score.found for index, score in zip(run.scored, run.scores, strict=True)}
        pooled = self.world.pooled({index: tensor.cpu() for index, tensor in found.items() if tensor is not None})
        if self.loss_scale and any(tensor.isnan().any() for tensor in pooled):
            warn_once(_BEYOND_FP16)
        return pooled

    def evaluation_sums(self, batches: Sequence[Any]) -> list[float]:
        """Returns the summed loss, the number of its terms, and the sum of each figure."""
        self.require_planned(batches)
        with in_mode(self.chain.model, training=False):
            run = self._run(self.plan.evaluation, batches)
        loss, more_terms, *figures = self.world.sum(self._totals(run.scores, self._evaluation_figures))
        return [loss, sum(map(self.objective.terms, batches)) + more_terms, *figures]

    @property
    def _evaluation_figures(self) -> tuple[str, ...]:
        return *self.objective.figures, *self.objective.evaluation_figures

    def _note_figures(self, names: Sequence[str], sums: Sequence[float], terms: float) -> None:
        means = {name: total / terms for name, total in zip(names, sums, strict=True)}
        self.figures = self.objective.reported(means)

    def require_planned(self, batches: Sequence[Any]) -> None:
        """Refuses micro-batches that exceed what memory is planned for, or that split a group of rows."""
        limits = self.settings.limits
        require(
            len(batches) <= limits.micro_batches,
            f"{len(batches)} micro-batches exceed the {limits.micro_batches} that memory is planned for. "
            "Give the largest batch as the example.",
        )
        self.chain.require_within(batches, limits)
        group = self.objective.group_size
        sizes = [len(batch.sequences) if getattr(batch, "sequences", None) else batch.size for batch in batches]
        require(
            all(size % group == 0 for size in sizes),
            f"The objective scores {group} rows together, but the micro-batches have {sizes} rows.",
        )

    @property
    def arrangement(self) -> Arrangement:
        return self.planned.arrangement

    def go_on_as(self, lineage: str, seed: int) -> None:
        """Takes on the identity and the seed of the run that is being resumed."""
        self.lineage = lineage
        self.settings = replace(self.settings, seed=seed)

    def suspend(self) -> None:
        """Applies the pending update, and frees the slots and the links. The store stays, for `resume`."""
        self.flush()
        self._executor = None
        self._open_links.close()

    def resume(
        self, planned: Planned, settings: Settings, memory: Memory, links: Links, open_links: contextlib.ExitStack
    ) -> None:
        """Goes on under a plan with the same owners, once the store is placed as it says (`replanning.py`)."""
        world, shards = self.world, self._shards
        self.planned, self.plan, self.settings = planned, planned.plans[world.rank], settings
        self._budget, self._open_links = planned.rooms[world.rank].budget, open_links
        shards.bind(self.plan.training.placement)
        if self.given:
            self.unfused = Unfused(self.given, self.chain, shards, world, planned.workspace.large)
        self._executor = Executor(world, self.chain, self.objective, memory, links, self._optimizer, shards)

    def close(self) -> None:
        """Frees the memory and the process groups."""
        try:
            if self.sound:  # after a failed step, lanes may still be inside the groups
                self._open_links.close()
        finally:
            self._executor = None
            self._optimizer.close()
            self._shards.close()
            release_memory(self.chain)

    def _refuse_changed_weights(self, observer: StepObserver | None) -> None:
        """Refuses a step in which the model has changed a weight. An observer does that for all ranks at once."""
        for name in self.chain.take_changed_weights():
            cause = _CHANGES_WEIGHT.format(name)
            require(observer, f"{cause} Freeze it, or turn the clamping off in model.config.")
            self.chain.refuse(f"{cause} Make the edit between steps, inside `with trainer.weights():`.")

    def _totals(self, scores: Sequence[Score], names: Sequence[str]) -> list[float]:
        """This rank's sums of the loss, of the terms that were not foreseen, and of the figures in `names`."""
        losses = [score.loss for score in scores]
        more_terms = [score.more_terms for score in scores if score.more_terms is not None]
        figures = [[score.figures[name] for score in scores] for name in names]
        return [_total(parts) for parts in (losses, more_terms, *figures)]

    def _observed_update(self, names: set[str], lr: float, clip: float, observer: StepObserver | None) -> bool:
        """Updates, unless the observer makes a gradient overflow. Returns whether it did update."""
        if observer is None:
            self._update(names, lr, clip)
            return True
        self._edit_overflowed = False
        with self._uncounted_on_failure():
            observer.before_update(names, clip)
        if self._edit_overflowed:
            return False
        with observer.updating():
            self._update(names, lr, clip)
        return True

    @contextlib.contextmanager
    def _uncounted_on_failure(self) -> Iterator[None]:
        """Takes the step back off the count if the body raises."""
        try:
            yield
        except Exception:
            self.steps -= 1
            raise

    def _update(self, names: set[str], lr: float, clip: float) -> None:
        """Updates the parameters in `names`: fused ones by queueing the update, and the others at once."""
        early = self.plan.training.placement.early
        late_names: set[str] = set()
        for index in self.states:
            bundle = self.chain.bundles[index]
            if bundle.fused and index not in early:
                late_names.update(bundle.layout.names)
        groups = self.given.groups() if self.given else None
        self._optimizer.queue(lr, clip, names & late_names, groups)
        if self.unfused:
            with self._ending_on_failure():
                self.unfused.update(names, clip)

    def _run(
        self,
        program: Program,
        batches: Sequence[Any],
        scale: float | None = None,
        lr: float = 0.0,
        recorder: Recorder | None = None,
        objective: Objective | None = None,
        runner: LayerRunner | None = None,
    ) -> Run:
        seed = seed_from(self.settings.seed, self.steps)
        with self._ending_on_failure() as executor:
            return executor.run(program, batches, seed, scale, lr, recorder, objective, runner)

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[Executor]:
        """Lends out the executor. A failure leaves slots and peers in no known state, so it ends the engine."""
        executor, self._executor = self._open_executor(), None
        with uninterrupted():
            with without_tf32(), budget.explaining_out_of_memory(self._budget):
                yield executor
            self._executor = executor


def release_memory(chain: Chain) -> None:
    """Takes the chain's parameters off the store and the slots, and lifts the GPU's budget."""
    chain.unbind(list(chain.parameters))
    limit_memory(chain.device, None)
    held_memory(chain.device)  # which empties the allocator's cache


def _total(parts: list[Tensor]) -> float:
    return torch.stack(parts).sum().item() if parts else 0.0
