"""Finds what a user's loss is the mean of, so that micro-batches add up to the whole batch's.

The trials run the whole module with zeros for weights.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from framework.errors import HeadraceError, require
from framework.model.batch import IGNORE
from framework.model.module import ModuleBatch, Task
from framework.model.tracing.probe import dry_run
from framework.model.tracing.terms import CrossEntropies
from framework.ops.torch_private import tree_map_only

_ROUNDING = 1e-3
_GROWTH = 0.05  # far above rounding in bf16
_REMEDY = (
    "Make it a mean, and give `count` if that is not over rows or labels. Or set micro_batch_size to the batch's size."
)


class Counting(Protocol):
    """Counts the terms of a micro-batch's loss. The `Trainer`'s `ModuleDealer` is one."""

    @property
    def own_loss(self) -> bool:
        """Whether the model takes the labels itself."""

    def ready(self, rows: ModuleBatch) -> ModuleBatch:
        """Gives a micro-batch its keyword inputs and its number of terms."""


@dataclass(frozen=True)
class LabelCount:
    """Counts labels as torch's cross-entropy does for its mean: without the ignored ones, and by class weight."""

    ignored: int = IGNORE
    weight: Tensor | None = None
    first: int = 0  # of a row's labels that is a target

    def __call__(self, labels: Tensor) -> float:
        labels = labels[:, self.first :] if self.first else labels
        labels = labels[labels != self.ignored]
        return len(labels) if self.weight is None else float(self.weight[labels].sum())


def observed_count(task: Task, rows: ModuleBatch, device: torch.device) -> LabelCount | None:
    """Finds how the loss counts its terms, by watching its call of cross-entropy.

    It learns which label is ignored, the class weights, and whether labels are shifted. It returns None unless the loss
    has exactly one such call, over the labels.
    """
    labels = rows.labels
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        return None
    seen = _watched(task, rows, device)
    if not seen:
        return None
    if labels.ndim > 1:  # a shift shows only if the first labels count
        marked = labels.clone()
        marked[:, 0] = 0 if seen[0].ignored else 1
        rows = rows.mapped(
            lambda tensor: marked if tensor.dtype == labels.dtype and tensor.cpu().equal(labels.cpu()) else tensor
        )
        seen = _watched(task, rows, device) or seen
    count, target = seen
    for first in range(min(labels.ndim, 2)):  # unshifted, and then shifted by one
        rule = replace(count, first=first)
        if math.isclose(rule(rows.labels.cpu()), count(target), rel_tol=1e-6):
            return rule
    return None


def _watched(task: Task, rows: ModuleBatch, device: torch.device) -> tuple[LabelCount, Tensor] | None:
    """Runs the task. Returns how its one cross-entropy counts and the targets that it got, or None."""
    with CrossEntropies() as watching:
        dry_run(task.model, task.trial(rows, device))
    if (call := watching.only) is None:
        return None
    weight = call.weight.detach().cpu().double() if call.weight is not None and call.is_mean else None
    return LabelCount(call.ignored, weight), call.targets.cpu()


def require_mean(
    task: Task, pair: ModuleBatch, dealer: Counting, device: torch.device, reset: Callable[[], None]
) -> None:
    """Refuses a loss that is not a mean, by trying it on a pair of rows.

    A mean stays as it is when its rows come twice, and is the weighted mean of its parts. `reset` undoes what a call
    has done to the model's state.
    """

    def loss(times: int, seed: int) -> float:
        reset()
        rows = dealer.ready(pair.taken([0, 1] * times))
        return float(dry_run(task.model, task.trial(rows, device), seed=seed))

    once, again, twice = loss(1, seed=0), loss(1, seed=1), loss(2, seed=2)
    steady = math.isclose(once, again, rel_tol=_ROUNDING)  # a loss with noise in it says nothing here
    moves = steady and abs(twice - once) > _GROWTH * abs(once)
    require(not moves, f"The loss goes from {once:.4g} to {twice:.4g} when its rows come twice. {_REMEDY}")
    if dealer.own_loss:
        return
    outputs: list[Any] = []
    dry_run(task.model, replace(task, loss=_noting(outputs, task)).trial(dealer.ready(pair), device))
    together, apart = _on_noise(task, outputs[0], pair, dealer, device, reset)
    if abs(together - apart) > _ROUNDING * abs(together):
        raise HeadraceError(f"The loss of two rows is {together:.5g}, but {apart:.5g} one by one. {_REMEDY}")


def _noting(outputs: list[Any], task: Task) -> Callable[[Any, Any], Tensor]:
    def loss(output: Any, labels: Any) -> Tensor:
        outputs.append(output)
        return task.loss(output, labels)

    return loss


@torch.no_grad()
def _on_noise(
    task: Task, output: Any, pair: ModuleBatch, dealer: Counting, device: torch.device, reset: Callable[[], None]
) -> tuple[float, float]:
    """Returns the loss of two rows of random output: taken together, and as the weighted mean of each alone."""
    source = torch.Generator().manual_seed(0)

    def like(tensor: Tensor) -> Tensor:
        return torch.rand(tensor.shape, generator=source) if tensor.is_floating_point() else tensor

    def loss(rows: ModuleBatch) -> float:
        reset()
        there = rows.mapped(lambda tensor: tensor.to(device))
        return float(task.loss(there.args[0], there.labels))

    # The output may not be by rows, nor noise fit for this loss. The trial before this one then has to do.
    with contextlib.suppress(Exception):
        scored = replace(pair, args=(tree_map_only(Tensor, like, output),), kwargs={})
        halves = [half for at in range(2) if (half := dealer.ready(scored.taken([at]))).targets]
        together = loss(scored)
        apart = sum(loss(half) * half.targets for half in halves) / sum(half.targets for half in halves)
        return together, apart
    return 0.0, 0.0
