"""The trainer: one rank's part of a model, and the steps that all ranks take together."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework import ops
from framework.checkpoint.export import Contents, export, export_adapter
from framework.checkpoint.parts import Damaged, Piece
from framework.checkpoint.pieces import pieces_of
from framework.checkpoint.shelf import Checkpoint
from framework.errors import HeadraceError, require
from framework.model.batch import MicroBatch
from framework.model.chain import Chain
from framework.model.initialize import seed_from
from framework.model.lora import Adapter
from framework.model.origin import Weights
from framework.ops.device import held_memory, limit_memory, set_aside, without_tf32
from framework.ops.streams import Stream
from framework.optim.adamw import AdamW, clip_factor
from framework.plan.arrangement import Arrangement
from framework.plan.program import Program
from framework.plan.timeline import Timeline
from framework.runtime import activity, budget
from framework.runtime.executor import Executor, Run
from framework.runtime.memory import Memory
from framework.runtime.planning import plan_here
from framework.runtime.recorder import Recorder
from framework.runtime.settings import Settings
from framework.runtime.shards import Shards
from framework.runtime.world import World
from framework.store.state import State


@dataclass(frozen=True)
class StepResult:
    loss: float  # NaN if the step has no targets
    grad_norm: float
    targets: int
    skipped: bool  # no update follows, because there were no targets or the gradient is not finite
    timeline: Timeline | None = None
    router_loss: float | None = None  # without its coefficient


class Trainer:
    """Every rank makes the same calls with the same batches. The chain's parameters are on the meta device."""

    def __init__(self, chain: Chain, weights: Weights, world: World, settings: Settings) -> None:
        self.world = world
        self.settings = settings
        self.chain = chain
        self.states: dict[int, State] = {}
        self._steps = 0
        self._executor: Executor | None = None
        with contextlib.ExitStack() as stack:
            stack.callback(self._release)
            self.planned, links = plan_here(chain, world, settings, timed=False, stack=stack)
            self._budget = self.planned.rooms[world.rank].budget
            self.plan, planner = self.planned.plans[world.rank], self.planned.planner
            self._shards = Shards(chain, world, planner.owners)
            self.states = self._shards.states
            self._optimizer = AdamW(settings.optimizer, self.states, world.threads)
            ops.load()
            with world.together(), budget.explaining_out_of_memory(self._budget):
                held_memory(world.device)
                self._shards.load(weights, self.plan.training.placement, settings.optimizer.form)
                held_memory(world.device)
                memory = Memory(self.chain, planner.profile, self.plan, self.states)
                workspace = self.planned.workspace
                set_aside(world.device, workspace.large + self.plan.footprint.kept, workspace.small)
            self._executor = Executor(world, self.chain, memory, links, self._optimizer, self._shards)
            self._closing = stack.pop_all()

    def step(self, batches: Sequence[MicroBatch], lr: float, timed: bool = False) -> StepResult:
        """Finds the gradient of the mean loss over all targets. What is not updated early is at the next call."""
        self._steps += 1
        targets = sum(batch.targets for batch in batches)
        if targets == 0:
            return StepResult(math.nan, 0.0, 0, skipped=True)
        recorder = Recorder(self.plan.training) if timed else None
        with self._shards.watching_buffers():
            run = self._run(self.plan.training, batches, 1 / targets, lr, recorder)

        router_loss = run.pool.loss() if run.pool else None
        loss, square, updated_early = self.world.sum(
            [_total(run.losses), _total([run.squares[b] for b in sorted(run.squares)]), len(run.updated_early)]
        )
        norm = math.sqrt(square)
        finite = math.isfinite(norm) and math.isfinite(loss)
        if finite:
            early = self.plan.training.placement.early
            with_gradient = run.sums.names - {name for b in early for name in self.chain.bundles[b].layout.names}
            self._optimizer.queue(lr, clip_factor(norm, self.settings.clip_norm), with_gradient)
        elif self.settings.early and (updated_early or math.isfinite(loss)):
            raise HeadraceError(
                f"Step {self._steps} has a gradient that is not finite, and train.update=early cannot undo its other "
                "updates. Lower optimizer.lr, or use train.update=late."
            )
        timeline = recorder.timeline() if recorder else None
        return StepResult(loss / targets, norm, targets, not finite, timeline, router_loss)

    def evaluate(self, steps: Iterable[Sequence[MicroBatch]]) -> float:
        """The mean loss over all the targets of all the steps."""
        loss, targets = 0.0, 0
        self.chain.model.eval()
        try:
            for batches in steps:
                loss += _total(self._run(self.plan.evaluation, batches).losses)
                targets += sum(batch.targets for batch in batches)
        finally:
            self.chain.model.train()
        require(targets > 0, "There are no targets to evaluate on")
        return self.world.sum([loss])[0] / targets

    def flush(self) -> None:
        """Applies the pending update, if there is one, so that the store can be read."""
        self._optimizer.flush()
        activity.drain(Stream.in_use(self.world.device))

    @property
    def arrangement(self) -> Arrangement:
        owners, plans = self.planned.planner.owners, self.planned.plans
        return Arrangement(owners.positions, tuple(plans[rank].training.placement for rank in owners.first_replica))

    def state_to_save(self, frozen: bool) -> tuple[dict[str, Piece], dict[str, int]]:
        """This rank's part, as views that hold until the next step, and each parameter's Adam count."""
        self._open_executor()
        self.flush()
        owners, rank = self.planned.planner.owners, self.world.rank
        layers = [layer for layer in owners.layers_of(rank) if owners.holders([layer])[0] == rank]
        counts = {name: count for own in self.world.gather(self._optimizer.counts) for name, count in own.items()}
        return pieces_of(self.chain, self.states, layers, frozen), counts

    def load(self, checkpoint: Checkpoint, frozen: bool) -> None:
        """From any layout. If a rank finds its part damaged, all raise that, and may then load another."""
        self.flush()
        manifest, fault = checkpoint.manifest, None
        layers = {0, *self.planned.planner.owners.layers_of(self.world.rank)}
        with self.world.together():
            try:
                manifest.fill(checkpoint.folder, pieces_of(self.chain, self.states, layers, frozen))
            except Damaged as error:
                fault = str(error)
        if fault := next(filter(None, self.world.gather(fault)), None):
            raise Damaged(fault)
        own = {name for bundle in self.states for name in self.chain.bundles[bundle].layout.names}
        self._optimizer.counts = Counter({name: count for name, count in manifest.counts.items() if name in own})
        self._steps = manifest.progress.step

    def export(self, folder: Path, contents: Contents | None = None) -> None:
        """Writes a Hugging Face folder in the training precision."""
        self._open_executor()
        self.flush()
        chain = self.chain
        with_weights = {bundle.layers[0] for bundle in chain.bundles}
        layers = [layer for layer in range(chain.head + 1) if layer in with_weights or chain.stored_buffers(layer)]
        export(self.world, contents or Contents(chain.model), layers, self._shards.layer_on_first_rank, folder)

    def export_adapter(self, folder: Path, adapter: Adapter, tokenizer: Any = None) -> None:
        """Writes a peft folder."""
        self._open_executor()
        self.flush()
        export_adapter(self.world, adapter, tokenizer, self._shards.trained_on_first_rank(), folder)

    def close(self) -> None:
        """Returns the memory and the process groups."""
        if self._executor is None:  # after a failed step, lanes may still be inside the groups
            self._release()
        else:
            self._closing.close()

    def _run(
        self,
        program: Program,
        batches: Sequence[MicroBatch],
        scale: float | None = None,
        lr: float = 0.0,
        recorder: Recorder | None = None,
    ) -> Run:
        executor, limits = self._open_executor(), self.settings.limits
        shapes = [tuple(batch.input_ids.shape) for batch in batches]
        fits = all(0 < rows * length <= limits.rows * limits.length for rows, length in shapes)
        require(fits and len(batches) <= limits.micro_batches, f"Micro-batches of shapes {shapes} exceed {limits}")
        with without_tf32(), budget.explaining_out_of_memory(self._budget):
            # A step that fails leaves slots and peers in no known state, so it also ends the trainer.
            self._executor = None
            run = executor.run(program, batches, seed_from(self.settings.seed, self._steps), scale, lr, recorder)
            self._executor = executor
        return run

    def _open_executor(self) -> Executor:
        require(self._executor is not None, "The trainer is closed, or a step has failed")
        assert self._executor is not None
        return self._executor

    def _release(self) -> None:
        self._executor = None
        self.chain.unbind(list(self.chain.parameters))
        self.states.clear()
        limit_memory(self.world.device, None)
        held_memory(self.world.device)


def _total(parts: list[Tensor]) -> float:
    return torch.stack(parts).sum().item() if parts else 0.0
