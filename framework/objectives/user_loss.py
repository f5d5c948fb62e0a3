"""The user's own loss: a function given to the `Trainer`, or the one that the model returns."""

import torch
from torch import Tensor

from framework.errors import HeadraceError
from framework.model.blocks import differentiate
from framework.model.module import ModuleChain, ModuleFeed
from framework.objectives.objective import Accumulate, Objective, Score


class UserLoss(Objective[ModuleChain, ModuleFeed]):
    """Turns each micro-batch's mean into a sum, so that the micro-batches add up to the whole batch.

    The function itself is part of the chain's `Task`, because it may use the head's weights, and so is traced with
    the model.
    """

    def score(self, chain: ModuleChain, feed: ModuleFeed, hidden: Tensor) -> Score:
        nothing = Score(hidden.new_zeros((), dtype=torch.float64))
        if not feed.rows.targets:  # and so there is no mean
            return nothing
        try:
            mean, terms = chain.mean_loss(feed, hidden)
        except HeadraceError as error:
            chain.refuse(str(error))
            return nothing
        mean = mean.to(chain.device, torch.float64)
        if not isinstance(terms, Tensor):
            return Score(mean * terms)
        terms = terms.to(chain.device)
        return Score(torch.where(terms > 0, mean * terms, 0), more_terms=terms - feed.rows.targets)

    @torch.enable_grad()
    def score_and_differentiate(
        self,
        chain: ModuleChain,
        feed: ModuleFeed,
        hidden: Tensor,
        scale: Tensor,
        gradient: Tensor,
        accumulate: Accumulate,
    ) -> Score:
        leaf = hidden.detach().requires_grad_()
        score = self.score(chain, feed, leaf)
        if score.loss.requires_grad:
            leaf_gradient, gradients = differentiate([score.loss], [scale.double()], leaf, chain.trained_by(chain.head))
            gradient.copy_(leaf_gradient)
            accumulate(gradients)
        else:
            gradient.zero_()
        return Score(score.loss.detach(), more_terms=score.more_terms)
