"""Runs the head over a micro-batch's targets a chunk at a time, so that no tokens-by-vocabulary tensor exists."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from framework.model.batch import TokenFeed
from framework.model.blocks import differentiate
from framework.model.tokens import TokenChain
from framework.objectives.objective import Accumulate


def chunks_of(chain: TokenChain, feed: TokenFeed, compiled: bool) -> list[slice]:
    """Divides the feed's targets. `compiled` says whether the function of the logits is."""
    size = chain.logits_chunk(feed.input_ids.numel(), compiled)
    return [slice(start, start + size) for start in range(0, len(feed.targets), size)]


@torch.no_grad()
def logits_of(chain: TokenChain, feed: TokenFeed, hidden: Tensor, chunk: slice) -> Tensor:
    """Returns the logits that predict these targets, with no graph."""
    return chain.logits(hidden.flatten(0, 1)[feed.positions[chunk]])


@torch.enable_grad()
def backpropagate(
    chain: TokenChain,
    positions: Tensor,
    hidden: Tensor,
    gradient: Tensor,
    accumulate: Accumulate,
    of_logits: Callable[[Tensor], tuple[Tensor, Tensor | None]],
) -> Tensor:
    """Differentiates the head at some positions, and fills those of `gradient`.

    `of_logits` gives a value, which is returned, and the logits' gradient.
    """
    states = hidden.flatten(0, 1)[positions].requires_grad_()
    logits = chain.logits(states)
    value, logits_gradient = of_logits(logits)
    assert logits_gradient is not None
    edge = get_gradient_edge(logits)
    del logits  # which makes room for the head's gradient
    states_gradient, gradients = differentiate([edge], [logits_gradient], states, chain.trained_by(chain.head))
    del logits_gradient
    gradient.flatten(0, 1).index_copy_(0, positions, states_gradient)
    accumulate(gradients)
    return value


def summed(values: list[Tensor], device: torch.device) -> Tensor:
    return sum(values, torch.zeros((), dtype=torch.float64, device=device))
