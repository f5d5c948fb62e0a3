"""The public `Trainer`. docs/api.md is its manual."""

import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from framework.distributed.world import ParallelConfig
from framework.engine.engine import Engine, StepResult
from framework.engine.interrupts import uninterrupted
from framework.errors import HeadraceError, require
from framework.model.module import LossFunction
from framework.objectives.distillation import Distill
from framework.objectives.scoring import ScoreObjective
from framework.objectives.sequences import SequenceObjective
from framework.plan.placement import Policy
from framework.plan.policies import SwapConfig
from framework.plan.schedules import Schedule, ScheduleConfig
from framework.trainer import no_gradients, saving
from framework.trainer.batches import Count, rows_of
from framework.trainer.evaluation import evaluate
from framework.trainer.exporting import card_of, export_model
from framework.trainer.opening import TrainerOptions
from framework.trainer.setup import set_up

Folder = str | os.PathLike[str]


class Trainer:
    """Trains a module whose layers stream from host memory. It has the module's weights until `close`.

    Under torchrun, every rank makes the same calls with the same batches. A batch is a dict of keyword inputs and
    `labels`, or a tuple of inputs and then labels. Memory is planned for `example`, and again for any larger batch.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        example: Any,
        *,
        loss: LossFunction | None = None,
        count: Count | None = None,
        blocks: str | None = None,
        micro_batch_size: int | None = None,
        clip_norm: float | None = None,
        precision: str | None = None,
        compile: bool | None = None,
        swap: str | Policy = "auto",
        gpu_memory: str | None = None,
        host_memory: str | None = None,
        schedule: str | Schedule = "looped",
        replicas: int = 1,
        device: str = "auto",
        share_gpu: bool = False,
        numa_bind: bool | None = None,
        objective: SequenceObjective | ScoreObjective | Distill | None = None,
    ) -> None:
        require(replicas != "auto", "replicas must be a number. `headrace plan` compares the layouts.")
        options = TrainerOptions(
            loss=loss,
            count=count,
            blocks=blocks,
            micro_batch_size=micro_batch_size,
            clip_norm=clip_norm,
            precision=precision,
            compile=compile,
            swap=SwapConfig.of(swap, gpu_memory, host_memory),
            schedule=ScheduleConfig.of(schedule),
            parallel=ParallelConfig(replicas, share_gpu, numa_bind=numa_bind),
            device=device,
            objective=objective,
        )
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        self._setup = set_up(model, optimizers, rows_of(example), options)
        if self._setup.engine.world.size == 1:  # a notebook may drop the trainer, and must not lose the weights
            weakref.finalize(self, self._setup.closing.close).atexit = False

    @property
    def rank(self) -> int:
        return self._setup.engine.world.rank

    @property
    def steps(self) -> int:
        """How many steps have been taken, including those of a loaded checkpoint."""
        return self._setup.engine.steps

    def step(self, batch: Any, lr: float | None = None) -> StepResult:
        """Trains on one batch: the forward pass, the backward pass and the update.

        It uses the optimizer's settings as they are now. `lr` first sets the learning rate of all its groups.
        """
        engine, setup = self._engine(), self._setup
        if engine.given and lr is not None:
            engine.given.set_lr(lr)
        with uninterrupted():
            batches = setup.deal(batch, all_rows=True)
            with setup.access.driving():
                setup.supervisor.before_step(setup.model_inputs(batch), batches)
                with setup.supervisor.watching():
                    batches = engine.objective.before_step(batches, setup.passes)
                    return engine.step(batches, lr or 0.0, setup.supervisor)

    def evaluate(self, batches: Iterable[Any], loss: LossFunction | None = None) -> float:
        """Returns the mean loss over all targets of the batches, in evaluation mode.

        Give `loss` to average another function, such as accuracy.
        """
        self._engine()
        return evaluate(self._setup, batches, loss)

    @property
    def figures(self) -> dict[str, float]:
        """What the objective has reported of the last step or evaluation, such as DPO's accuracy."""
        return dict(self._setup.engine.figures)

    def predict(self, batch: Any) -> Tensor:
        """Runs the model without gradients and in evaluation mode, and returns its logits or its output on the CPU."""
        self._engine()
        return no_gradients.predict(self._setup, batch)

    def log_probs(self, batch: Any) -> Tensor:
        """Returns the log-probability of each row's targets under a language model, with no logits kept."""
        self._engine()
        return no_gradients.log_probs(self._setup, batch)

    def with_reference(self, batch: Any) -> dict[str, Any]:
        """Returns the batch with the untrained model's log-probabilities, which DPO and KTO compare with."""
        self._engine()
        return no_gradients.with_reference(self._setup, batch)

    def weights(self) -> AbstractContextManager[nn.Module]:
        """Opens a `with` block in which the model is an ordinary module with its current weights.

        Edits to them count in training. Every rank enters the block, and makes the same edits. The model takes its own
        size in host memory until the next step.
        """
        self._engine()
        return self._setup.access.opened()

    def state_dict(self) -> dict[str, Tensor]:
        """Returns a copy of the model's state dict, on every rank's CPU. Trained weights are in fp32."""
        with self._driving() as engine:
            return self._setup.borrowed.state_dict(dict(engine.whole_tensors()))

    def save(self, folder: Folder) -> Path:
        """Adds a checkpoint of the weights and the optimizer's state, and returns its path."""
        with self._driving() as engine:
            return saving.save(engine, Path(folder).expanduser(), self._setup.borrowed, card_of(self._setup))

    def load(self, folder: Folder) -> None:
        """Resumes from a checkpoint, or from the newest whole one in a folder. Any layout may have saved it."""
        with self._driving() as engine:
            saving.load(engine, Path(folder).expanduser(), self._setup.borrowed)

    def export(self, folder: Folder, *, merge: bool = False, overwrite: bool = False, tokenizer: Any = None) -> None:
        """Writes a transformers model as a Hugging Face folder, a layer at a time, or a peft model's adapter.

        With `merge`, a peft model is written whole, with its adapter merged in. With `overwrite`, an earlier export in
        that folder is replaced, and nothing else is.
        """
        with self._driving():
            export_model(self._setup, Path(folder).expanduser(), merge, overwrite, tokenizer)

    def close(self) -> None:
        """Gives the module its trained weights, and returns all memory and threads."""
        if self._setup.engine.sound:
            self._setup.closing.close()
        else:
            self.__exit__(HeadraceError, HeadraceError("A step has failed"), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, at: TracebackType | None) -> None:
        self._setup.closing.__exit__(kind, error, at)

    @contextmanager
    def _driving(self) -> Iterator[Engine]:
        engine = self._engine()
        with self._setup.access.driving():
            yield engine

    def _engine(self) -> Engine:
        require(self._setup.engine.sound, "The trainer is closed, or a step has failed")
        return self._setup.engine
