"""Distillation: the KL divergence from a teacher's distribution over each target token to the student's.

Before a step, the teacher streams through the GPU as far as its last block, and its states at the targets wait on the
host. Only its head stays on the GPU, and makes its logits a chunk at a time, beside the student's.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from framework.model.batch import MicroBatch, TokenFeed
from framework.model.tokens import TokenChain
from framework.objectives.config import check_ranges
from framework.objectives.cross_entropy import OverTokens
from framework.objectives.objective import Finder, OtherPasses
from framework.objectives.supervised import Supervised

_NEVER = -1e30  # the logit of a token that the teacher does not have. Infinity would give NaN


class Teacher(Protocol):
    """A frozen model in two parts: all its blocks, and its head."""

    def states(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        """Returns, by micro-batch, the last block's output wherever it predicts a target. Every rank calls this."""

    def logits(self, states: Tensor) -> Tensor: ...

    def made_up_states(self, count: int) -> Tensor: ...


@dataclass(frozen=True)
class Distill:
    """Asks the `Trainer` to distil from `teacher`, a transformers language model on the CPU."""

    teacher: Any
    temperature: float = 1.0
    sft_weight: float = 0.0


class Distillation(Supervised):
    """The divergence at a `temperature`, times its square, plus `sft_weight` times the targets' cross-entropy."""

    def __init__(self, teacher: Teacher, compiled: bool, temperature: float = 1.0, sft_weight: float = 0.0) -> None:
        check_ranges(temperature=temperature, sft_weight=sft_weight)
        super().__init__(compiled)
        self.teacher = teacher
        self._divergence = OverTokens(functools.partial(_divergence, temperature, sft_weight), compiled)

    def before_step(self, batches: Sequence[MicroBatch], passes: OtherPasses) -> Sequence[MicroBatch]:
        found = self.teacher.states(batches)
        return [replace(batch, teacher_states=states) for batch, states in zip(batches, found, strict=True)]

    def for_profiling(self, feed: TokenFeed) -> TokenFeed:
        return replace(feed, teacher_states=self.teacher.made_up_states(len(feed.targets)))

    @property
    def _is_compiled(self) -> bool:
        return self._divergence.is_compiled

    def _loss(
        self, feed: TokenFeed, chunk: slice, scale: Tensor | None, logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        assert feed.teacher_states is not None
        with torch.no_grad():
            taught = self.teacher.logits(feed.teacher_states[chunk])
        return self._divergence(logits, taught, feed.targets[chunk], *([] if scale is None else [scale]))


class LastStates(Finder):
    """Finds the last block's output wherever it predicts a target, for a teacher's pass."""

    def find(self, chain: TokenChain, feed: TokenFeed, hidden: Tensor) -> Tensor:
        return hidden.flatten(0, 1)[feed.positions].cpu()  # a whole step's would crowd the GPU


def _divergence(
    temperature: float, sft_weight: float, logits: Tensor, taught: Tensor, targets: Tensor, scale: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Returns the summed loss and, given a scale, the gradient of the student's logits."""
    if missing := logits.shape[1] - taught.shape[1]:  # models pad one vocabulary to different sizes
        taught = torch.nn.functional.pad(taught, (0, missing), value=_NEVER)
    ours, theirs = ((each.float() / temperature).log_softmax(1) for each in (logits, taught))
    loss = temperature**2 * (theirs.exp() * (theirs - ours)).sum()
    slopes = temperature * (ours.exp() - theirs.exp())
    if sft_weight:
        plain = logits.float().log_softmax(1)
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        loss = loss - sft_weight * plain.gather(1, targets[:, None]).sum()
        slopes = slopes + sft_weight * (plain.exp() - is_target.float())
    return loss, None if scale is None else (slopes * scale).to(logits.dtype)
