"""Supervised fine-tuning: the cross-entropy of each target token, given the tokens before it."""

import functools

from torch import Tensor

from framework.model.batch import TokenFeed
from framework.model.tokens import TokenChain
from framework.objectives.cross_entropy import CrossEntropy
from framework.objectives.logits import backpropagate, chunks_of, logits_of, summed
from framework.objectives.objective import Accumulate, Objective, Score


class Supervised(Objective[TokenChain, TokenFeed]):
    """Makes logits only for target tokens, a chunk at a time, and differentiates each chunk before the next."""

    evaluation_figures = ("token_accuracy",)  # the share of the targets that the model finds likeliest

    def __init__(self, compiled: bool) -> None:
        self._cross_entropy = CrossEntropy(compiled)

    def score(self, chain: TokenChain, feed: TokenFeed, hidden: Tensor) -> Score:
        losses, hits = [], []
        for chunk in chunks_of(chain, feed, self._is_compiled):
            logits = logits_of(chain, feed, hidden, chunk)
            losses.append(self._loss(feed, chunk, None, logits)[0])
            hits.append((logits.argmax(1) == feed.targets[chunk]).sum())
            del logits  # before the next chunk's are made
        return Score(summed(losses, chain.device), {"token_accuracy": summed(hits, chain.device)})

    def score_and_differentiate(
        self,
        chain: TokenChain,
        feed: TokenFeed,
        hidden: Tensor,
        scale: Tensor,
        gradient: Tensor,
        accumulate: Accumulate,
    ) -> Score:
        gradient.zero_()
        losses = []
        for chunk in chunks_of(chain, feed, self._is_compiled):
            loss = functools.partial(self._loss, feed, chunk, scale)
            losses.append(backpropagate(chain, feed.positions[chunk], hidden, gradient, accumulate, loss))
        return Score(summed(losses, chain.device))

    @property
    def _is_compiled(self) -> bool:
        return self._cross_entropy.is_compiled

    def _loss(
        self, feed: TokenFeed, chunk: slice, scale: Tensor | None, logits: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Returns a chunk's summed loss and, given a scale, the gradient of its logits."""
        return self._cross_entropy(logits, feed.targets[chunk], scale)
