"""Supervised fine-tuning: the cross-entropy of each target token, given the tokens before it."""

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from framework.model.batch import TokenFeed
from framework.model.blocks import differentiate
from framework.model.tokens import TokenChain
from framework.objectives.cross_entropy import CrossEntropy
from framework.objectives.objective import Accumulate, Objective, Score


class Supervised(Objective[TokenChain, TokenFeed]):
    """Makes logits only for target tokens, a chunk at a time, and differentiates each chunk before the next."""

    def __init__(self, compiled: bool) -> None:
        self._cross_entropy = CrossEntropy(compiled)

    @torch.no_grad()
    def score(self, chain: TokenChain, feed: TokenFeed, hidden: Tensor) -> Score:
        states, losses = hidden.flatten(0, 1), []
        for positions, targets in self._chunks(chain, feed):
            loss, _ = self._cross_entropy(chain.logits(states[positions]), targets, None)
            losses.append(loss)
        return _total(losses, chain.device)

    def score_and_differentiate(
        self,
        chain: TokenChain,
        feed: TokenFeed,
        hidden: Tensor,
        scale: Tensor,
        gradient: Tensor,
        accumulate: Accumulate,
    ) -> Score:
        weights = chain.trained_by(chain.head)

        @torch.enable_grad()
        def one_chunk(positions: Tensor, targets: Tensor) -> Tensor:
            states = hidden.flatten(0, 1)[positions].requires_grad_()
            logits = chain.logits(states)
            loss, logits_gradient = self._cross_entropy(logits, targets, scale)
            assert logits_gradient is not None
            edge = get_gradient_edge(logits)
            del logits  # which makes room for the head's gradient
            states_gradient, gradients = differentiate([edge], [logits_gradient], states, weights)
            del logits_gradient
            gradient.flatten(0, 1).index_copy_(0, positions, states_gradient)
            accumulate(gradients)
            return loss

        gradient.zero_()
        losses = [one_chunk(positions, targets) for positions, targets in self._chunks(chain, feed)]
        return _total(losses, chain.device)

    def _chunks(self, chain: TokenChain, feed: TokenFeed) -> list[tuple[Tensor, Tensor]]:
        """Divides the positions that predict a target, and those targets."""
        size = chain.logits_chunk(feed.input_ids.numel(), self._cross_entropy.is_compiled)
        starts = range(0, len(feed.targets), size)
        return [(feed.positions[start : start + size], feed.targets[start : start + size]) for start in starts]


def _total(losses: list[Tensor], device: torch.device) -> Score:
    return Score(sum(losses, torch.zeros((), dtype=torch.float64, device=device)))
