"""Preference objectives: DPO, SimPO and ORPO over pairs, and KTO over single replies."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from framework.model.batch import IGNORE, MicroBatch
from framework.objectives.config import VERDICTS, check_ranges
from framework.objectives.objective import OtherPasses
from framework.objectives.sequences import Scored, SequenceObjective, sequences_of, with_values

_FIGURES = ("accuracy", "margin", "chosen_reward", "rejected_reward", "chosen_log_prob", "rejected_log_prob")
_NEAR_CERTAIN = -1e-12  # a mean log-probability of 0 would have infinite odds

Losses = tuple[Tensor, Mapping[str, Tensor]]


@dataclass(eq=False)
class _WithSftTerm(SequenceObjective):
    """Adds `sft_weight` times the cross-entropy of the chosen replies, as a mean over all their tokens in the step."""

    beta: float
    _: KW_ONLY
    label_smoothing: float = 0.0
    sft_weight: float = 0.0

    figures = _FIGURES
    step_values = ("pairs_per_token",)

    def __post_init__(self) -> None:
        check_ranges(**vars(self))

    def before_step(self, batches: Sequence[MicroBatch], passes: OtherPasses) -> Sequence[MicroBatch]:
        tokens = sum(map(_chosen_targets, batches))
        share = sum(map(self.terms, batches)) / max(tokens, 1)
        return [with_values(batch, pairs_per_token=share) for batch in super().before_step(batches, passes)]

    def _logistic(self, margins: Tensor) -> Tensor:
        """The loss if a share `label_smoothing` of the pairs is labelled the wrong way round."""
        return -(1 - self.label_smoothing) * logsigmoid(margins) - self.label_smoothing * logsigmoid(-margins)

    def _with_sft(self, losses: Tensor, scored: Scored) -> Tensor:
        return losses - self.sft_weight * (scored.log_probs * scored.values["pairs_per_token"])[::2]


@dataclass(eq=False)
class DPO(_WithSftTerm):
    """Raises the chosen reply's log-probability against a reference model's, by more than the rejected one's."""

    beta: float = 0.1
    loss: str = "sigmoid"

    needs_reference = True

    def losses(self, scored: Scored) -> Losses:
        rewards = self.beta * scored.log_ratios
        if self.loss == "ipo":
            losses = (_margins(scored.log_ratios / scored.lengths) - 1 / (2 * self.beta)).square()
        elif self.loss == "hinge":
            losses = (1 - _margins(rewards)).relu()
        else:
            losses = self._logistic(_margins(rewards))
        return self._with_sft(losses, scored), _of_pairs(rewards, scored)


@dataclass(eq=False)
class SimPO(_WithSftTerm):
    """Wants `beta` times the chosen reply's mean log-probability to be `gamma` above the rejected one's."""

    beta: float = 2.0
    gamma: float = 0.5

    def losses(self, scored: Scored) -> Losses:
        rewards = self.beta * scored.log_probs / scored.lengths
        return self._with_sft(self._logistic(_margins(rewards) - self.gamma), scored), _of_pairs(rewards, scored)


@dataclass(eq=False)
class ORPO(SequenceObjective):
    """The chosen reply's mean cross-entropy, plus `beta` times a logistic loss on the two replies' log odds."""

    beta: float = 0.1

    figures = _FIGURES

    def __post_init__(self) -> None:
        check_ranges(**vars(self))

    def losses(self, scored: Scored) -> Losses:
        means = scored.log_probs / scored.lengths
        log_odds = means - torch.log(-torch.expm1(means.clamp(max=_NEAR_CERTAIN)))
        return -means[::2] - self.beta * logsigmoid(_margins(log_odds)), _of_pairs(self.beta * means, scored)


@dataclass(eq=False)
class KTO(SequenceObjective):
    """Moves a desirable reply's log-ratio above the model's KL divergence from the reference, and another's below.

    The divergence is estimated over the whole step, from prompts that are joined to other rows' replies. That takes a
    pass without gradients, and is why no layout changes the result.
    """

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0

    rows = VERDICTS
    needs_reference = True
    needs_mismatched = True
    figures = (*_FIGURES[2:], "accuracy", "kl", "desirable")
    step_values = ("kl",)

    def __post_init__(self) -> None:
        check_ranges(**vars(self))

    def before_step(self, batches: Sequence[MicroBatch], passes: OtherPasses) -> Sequence[MicroBatch]:
        if not batches:
            return batches
        mismatched = passes.mismatched(batches)
        log_ratios = torch.cat(passes.log_probs(mismatched)) - torch.cat(passes.reference(mismatched))
        divergence = log_ratios.mean().clamp(min=0)
        return [with_values(batch, kl=divergence) for batch in super().before_step(batches, passes)]

    def losses(self, scored: Scored) -> Losses:
        assert scored.labels is not None
        desirable, divergence = scored.labels.double(), scored.values["kl"]
        gains = self.beta * (scored.log_ratios - divergence) * (2 * desirable - 1)
        weights = desirable * self.desirable_weight + (1 - desirable) * self.undesirable_weight
        figures = {"accuracy": gains > 0, "kl": divergence, "desirable": desirable}
        for side, belongs in (("chosen", desirable), ("rejected", 1 - desirable)):
            figures[f"{side}_reward"] = self.beta * scored.log_ratios * belongs
            figures[f"{side}_log_prob"] = scored.log_probs * belongs
        return weights * (1 - gains.sigmoid()), figures

    def reported(self, means: dict[str, float]) -> dict[str, float]:
        """Each side's figures are means over its own rows, and NaN if there are none."""
        shares = {"chosen": means["desirable"], "rejected": 1 - means["desirable"]}
        for name in _FIGURES[2:]:
            share = shares[name.partition("_")[0]]
            means[name] = means[name] / share if share else math.nan
        return means | {"margin": means["chosen_reward"] - means["rejected_reward"]}


def _margins(values: Tensor) -> Tensor:
    return values[::2] - values[1::2]


def _of_pairs(rewards: Tensor, scored: Scored) -> dict[str, Tensor]:
    margins, log_probs = _margins(rewards), scored.log_probs
    values = margins > 0, margins, rewards[::2], rewards[1::2], log_probs[::2], log_probs[1::2]
    return dict(zip(_FIGURES, values, strict=True))


def _chosen_targets(batch: MicroBatch) -> int:
    is_chosen = sequences_of(batch).of_token % 2 == 0
    return int((is_chosen & (batch.labels != IGNORE))[:, 1:].sum())
