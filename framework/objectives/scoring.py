"""Objectives for a model that scores whole sequences: a reward model, or a classifier."""

from abc import abstractmethod
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from framework.model.batch import MicroBatch, Sequences, TokenFeed
from framework.model.blocks import differentiate
from framework.model.tokens import TokenChain
from framework.objectives.objective import Accumulate, Objective, Score
from framework.objectives.sequences import sequences_of
from framework.sizes import round_up


class ScoreObjective(Objective[TokenChain, TokenFeed]):
    """Runs the model's head on the last token of each sequence. The loss has a term for each group of sequences."""

    @abstractmethod
    def _judge(self, scores: Tensor, sequences: Sequences) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns each group's loss and figures. `scores` is sequences x labels, in fp32."""

    def terms(self, batch: MicroBatch) -> float:
        return len(sequences_of(batch)) // self.group_size

    def for_profiling(self, feed: TokenFeed) -> TokenFeed:
        tokens, device = feed.input_ids.numel(), feed.input_ids.device
        positions = feed.inputs.get("position_ids")
        documents = len(feed.input_ids) if positions is None else int((positions == 0).sum())
        numbers = torch.arange(round_up(documents, self.group_size), device=device)
        of_token = torch.arange(tokens, device=device) * len(numbers) // tokens
        return replace(feed, sequences=Sequences(of_token.view_as(feed.input_ids), numbers, torch.zeros_like(numbers)))

    @torch.no_grad()
    def score(self, chain: TokenChain, feed: TokenFeed, hidden: Tensor) -> Score:
        sequences = sequences_of(feed)
        states = hidden.flatten(0, 1)[_last_tokens(sequences)]
        return _summed(*self._judge(chain.logits(states).float(), sequences))

    def score_and_differentiate(
        self,
        chain: TokenChain,
        feed: TokenFeed,
        hidden: Tensor,
        scale: Tensor,
        gradient: Tensor,
        accumulate: Accumulate,
    ) -> Score:
        sequences = sequences_of(feed)
        positions = _last_tokens(sequences)
        states = hidden.detach().flatten(0, 1)[positions].requires_grad_()
        with torch.enable_grad():
            losses, figures = self._judge(chain.logits(states).float(), sequences)
        weights = chain.trained_by(chain.head)
        states_gradient, gradients = differentiate([losses], [scale.to(losses).expand_as(losses)], states, weights)
        gradient.zero_()
        gradient.flatten(0, 1).index_copy_(0, positions, states_gradient)
        accumulate(gradients)
        return _summed(losses, figures)


class Reward(ScoreObjective):
    """The Bradley-Terry loss, by which a chosen reply should score above the rejected one.

    That fixes only the difference of the scores. `center` weighs a penalty that draws their sum to zero.
    """

    group_size = 2
    figures = ("accuracy", "margin", "chosen_score", "rejected_score")

    def __init__(self, center: float = 0.0) -> None:
        self._center = center

    def _judge(self, scores: Tensor, sequences: Sequences) -> tuple[Tensor, dict[str, Tensor]]:
        chosen, rejected = scores.view(-1, 2).unbind(1)
        margin = chosen - rejected
        losses = -functional.logsigmoid(margin) + self._center * (chosen + rejected).square()
        return losses, {"accuracy": margin > 0, "margin": margin, "chosen_score": chosen, "rejected_score": rejected}


class Classify(ScoreObjective):
    """The cross-entropy of each sequence's class."""

    figures = ("accuracy",)

    def _judge(self, scores: Tensor, sequences: Sequences) -> tuple[Tensor, dict[str, Tensor]]:
        assert sequences.labels is not None
        labels = sequences.labels.long()
        return functional.cross_entropy(scores, labels, reduction="none"), {"accuracy": scores.argmax(1) == labels}


def _last_tokens(sequences: Sequences) -> Tensor:
    """Returns where each sequence ends, counted over all rows, without reading from the device."""
    places = sequences.of_token.flatten().long() + 1  # padding goes to place 0, which is then dropped
    positions = torch.arange(len(places), device=places.device)
    return positions.new_zeros(len(sequences) + 1).scatter_reduce_(0, places, positions, "amax")[1:]


def _summed(losses: Tensor, figures: dict[str, Tensor]) -> Score:
    def total(values: Tensor) -> Tensor:
        return values.detach().sum(dtype=torch.float64)

    return Score(total(losses), {name: total(values) for name, values in figures.items()})
