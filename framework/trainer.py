"""The trainer: one rank's part of a model, and the steps that all ranks take together."""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework import ops
from framework.checkpoint.export import export
from framework.errors import require
from framework.model.batch import Limits, MicroBatch
from framework.model.chain import Chain
from framework.model.initialize import seed_from
from framework.ops.device import held_memory, limit_memory, set_aside
from framework.ops.streams import Stream
from framework.optim.adamw import AdamW, AdamWConfig, clip_factor
from framework.plan.ownership import choose_owners, holders, layers_of
from framework.plan.planner import Plan, Room, make_plans
from framework.plan.policies import POLICIES, SwapConfig
from framework.plan.program import Channel, Program
from framework.plan.schedules import SCHEDULES, ScheduleConfig
from framework.runtime import budget
from framework.runtime.executor import Executor, Run
from framework.runtime.links import Links
from framework.runtime.memory import Memory
from framework.runtime.rehearsal import Workspace, rehearse
from framework.runtime.world import World
from framework.sizes import format_size
from framework.store.state import State

log = logging.getLogger(__name__)

# Yields the first values of the named tensors. It may leave out a buffer, which then keeps the value that it has.
Weights = Callable[[Sequence[str]], Iterable[tuple[str, Tensor]]]


@dataclass(frozen=True)
class Settings:
    limits: Limits
    optimizer: AdamWConfig = field(default_factory=AdamWConfig)
    swap: SwapConfig = field(default_factory=SwapConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    clip_norm: float | None = 1.0
    compiled: bool = False
    seed: int = 0


@dataclass(frozen=True)
class StepResult:
    loss: float  # NaN if the step has no targets
    grad_norm: float
    targets: int
    skipped: bool  # no update follows, because there were no targets or the gradient is not finite


class Trainer:
    """Every rank makes the same calls with the same batches. `model` has its parameters on the meta device."""

    def __init__(self, model: Any, weights: Weights, world: World, settings: Settings) -> None:
        self.world = world
        self.settings = settings
        self.chain = Chain(model, world.device, settings.compiled)
        self.states: dict[int, State] = {}
        self._profile = budget.profile_of(self.chain, settings.limits)
        self._owners = choose_owners(self._profile, world.size, settings.schedule.owners)
        self._layers = layers_of(self._owners, world.rank)
        self._steps = 0
        self._executor: Executor | None = None
        self._optimizer = AdamW(settings.optimizer, self.states, world.threads)
        self._budget = budget.device_budget(world, settings.swap.gpu_bytes)
        ops.load()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._release)
            limit_memory(world.device, self._budget)
            with world.together(), self._running():
                self.chain.move_buffers(self._layers)
                workspace = rehearse(self.chain, self._layers, settings.limits)
            plans = self._plan(workspace)
            self.plan = plans[world.rank]
            links = Links(world, (lane for plan in plans for lane in plan.training.lanes if isinstance(lane, Channel)))
            with world.together(), self._running():
                self._load(weights)
                held_memory(world.device)
                memory = Memory(self.chain, self._profile, self.plan, self.states)
                set_aside(world.device, workspace.large, workspace.small)
            self._executor = Executor(world, self.chain, memory, links, self._optimizer)
            on_failure.pop_all()

    def step(self, batches: Sequence[MicroBatch], lr: float) -> StepResult:
        """Finds the gradient of the mean loss over all targets. Its update runs under the next forward pass."""
        self._steps += 1
        targets = sum(batch.targets for batch in batches)
        if targets == 0:
            return StepResult(math.nan, 0.0, 0, skipped=True)
        run = self._run(self.plan.training, batches, 1 / targets)

        copies = {bundle: holders(self._profile, self._owners, bundle) for bundle in range(len(self.chain.bundles))}
        squares = [square for bundle, square in run.squares.items() if copies[bundle][0] == self.world.rank]
        shared = [name for b, ranks in copies.items() if len(ranks) > 1 for name in self.chain.bundles[b].layout.names]
        flags = [float(name in run.with_gradient) for name in shared]
        loss, square, *flags = self.world.sum([_total(run.losses), _total(squares), *flags])

        norm = math.sqrt(square)
        finite = math.isfinite(norm) and math.isfinite(loss)
        if finite:
            with_gradient = run.with_gradient | {name for name, flag in zip(shared, flags, strict=True) if flag}
            self._optimizer.queue(lr, clip_factor(norm, self.settings.clip_norm), with_gradient)
        return StepResult(loss / targets, norm, targets, skipped=not finite)

    def evaluate(self, steps: Iterable[Sequence[MicroBatch]]) -> float:
        """The mean loss over all the targets of all the steps."""
        loss, targets = 0.0, 0
        self.chain.model.eval()
        try:
            for batches in steps:
                loss += _total(self._run(self.plan.evaluation, batches, None).losses)
                targets += sum(batch.targets for batch in batches)
        finally:
            self.chain.model.train()
        require(targets > 0, "There are no targets to evaluate on")
        return self.world.sum([loss])[0] / targets

    def flush(self) -> None:
        """Applies the pending update, if there is one, so that the store can be read."""
        self._optimizer.flush()
        Stream.in_use(self.world.device).drain()

    def export(self, folder: Path, tokenizer: Any = None) -> None:
        """Writes a Hugging Face folder in the training precision."""
        self._open_executor()
        self.flush()
        tensors: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for bundle, state in self.states.items():
            tensors[self.chain.bundles[bundle].layers[0]] |= state.layout.views(state.weights)
        layers = {layer: tensors[layer] | self.chain.stored_buffers(layer) for layer in self._layers}
        export(self.world, self.chain.model, tokenizer, {layer: own for layer, own in layers.items() if own}, folder)

    def close(self) -> None:
        """Returns the memory and the process groups."""
        if self._executor is not None:
            self._executor.links.close()
        self._release()

    def _plan(self, workspace: Workspace) -> list[Plan]:
        settings, world = self.settings, self.world
        room = Room(self._budget, held_memory(world.device) + workspace.large + workspace.small + _rounding(world))
        schedule, policy = SCHEDULES[settings.schedule.name], POLICIES[settings.swap.name]
        plans = make_plans(
            self._profile, self._owners, settings.limits.micro_batches, schedule, policy, world.gather(room)
        )
        plan = plans[world.rank]
        on_cpu = world.device.type == "cpu"
        budget.check_host_budget(
            world, plan.host_bytes + (plan.device_bytes if on_cpu else 0), settings.swap.host_bytes
        )
        placement = plan.training.placement
        log.info(
            "Rank %d on %s: %d layers, swap=%s, %s on the device and %s in the store, AdamW (%s) on %d threads",
            *(world.rank, world.device, len(self._layers), settings.swap.name),
            *(format_size(plan.device_bytes + room.workspace), format_size(plan.host_bytes)),
            *(ops.instruction_sets()[0], world.threads),
        )
        if placement != next(policy(self._profile, self._layers)):
            log.info(
                "Rank %d: to fit %s, the saved inputs of %d layers go to the host, and uploads run %d stages ahead",
                *(world.rank, format_size(self._budget or 0), len(placement.offloaded), placement.lookahead),
            )
        return plans

    def _load(self, weights: Weights) -> None:
        device, resident = self.world.device, self.plan.training.placement.resident
        for bundle in self._profile.bundles_of(self._layers):
            layout = self.chain.bundles[bundle].layout
            state = (
                State.on_device(layout, device) if bundle in resident else State.on_host(layout, device.type == "cuda")
            )
            self.states[bundle] = state
            for name, value in weights(layout.names):
                state.write(name, value)
                del value  # before the next one is read
        # Only now, since initialisers count on the other parameters being on the meta device.
        for bundle, state in self.states.items():
            self.chain.bind(state.layout.views(state.weights))
            for name in () if bundle in resident else state.layout.names:
                ops.clear_(self.chain.parameters[name])
        for layer in {0, *self._layers}:
            if buffers := self.chain.stored_buffers(layer):
                for name, value in weights(list(buffers)):
                    buffers[name].copy_(value)

    def _run(self, program: Program, batches: Sequence[MicroBatch], scale: float | None) -> Run:
        executor, limits = self._open_executor(), self.settings.limits
        shapes = [tuple(batch.input_ids.shape) for batch in batches]
        fits = all(0 < rows * length <= limits.rows * limits.length for rows, length in shapes)
        require(fits and len(batches) <= limits.micro_batches, f"Micro-batches of shapes {shapes} exceed {limits}")
        with self._running():
            # A step that fails leaves slots and peers in no known state, so it also ends the trainer.
            self._executor = None
            run = executor.run(program, batches, seed_from(self.settings.seed, self._steps), scale)
            self._executor = executor
        return run

    def _open_executor(self) -> Executor:
        require(self._executor is not None, "The trainer is closed, or a step has failed")
        assert self._executor is not None
        return self._executor

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """What runs in fp32 does so without TF32."""
        matmul, convolution = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        try:
            with budget.explaining_out_of_memory(self._budget):
                yield
        finally:
            torch.set_float32_matmul_precision(matmul)
            torch.backends.cudnn.allow_tf32 = convolution

    def _release(self) -> None:
        self._executor = None
        self.chain.unbind(list(self.chain.parameters))
        self.states.clear()
        limit_memory(self.world.device, None)
        held_memory(self.world.device)


def _total(parts: list[Tensor]) -> float:
    return torch.stack(parts).sum().item() if parts else 0.0


def _rounding(world: World) -> int:
    """What the CUDA allocator may add by rounding each long-lived block up to a segment."""
    return 256 << 20 if world.device.type == "cuda" else 0
