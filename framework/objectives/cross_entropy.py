"""Computes the cross-entropy of a chunk of logits, and its gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from framework.model.compiler import Compiled
from framework.ops.torch_private import mark_dynamic


class OverTokens:
    """A function of some tokens' logits, which is compiled once for any number of tokens."""

    def __init__(self, function: Callable[..., Any], compiled: bool) -> None:
        self._eager = function
        self._compiled = Compiled("the loss", function, function, compiled)

    @property
    def is_compiled(self) -> bool:
        return self._compiled.in_use

    @torch.no_grad()
    def __call__(self, *tensors: Tensor) -> Any:
        """Each tensor has a row for each token, or is a scalar."""
        # A slice of a longer tensor would tie the graph to that one's length.
        tensors = tuple(tensor.detach() if tensor.ndim != 1 else tensor.clone() for tensor in tensors)
        if len(tensors[0]) == 1:  # the compiler would make a graph for this one size, at whatever step it came
            return self._eager(*tensors)
        for tensor in tensors:
            if self.is_compiled and tensor.ndim:
                mark_dynamic(tensor, 0)
        return self._compiled(*tensors)


class CrossEntropy:
    """Finds the loss and the logits' gradient in one pass, with no autograd graph."""

    def __init__(self, compiled: bool) -> None:
        self._with_gradient = OverTokens(_with_gradient, compiled)
        self.of_each = OverTokens(_of_each, compiled)  # from logits and targets to each token's loss

    @property
    def is_compiled(self) -> bool:
        return self._with_gradient.is_compiled and self.of_each.is_compiled

    def __call__(self, logits: Tensor, targets: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns the summed loss and, if there is a `scale`, the logits' gradient of `scale` times that loss.

        The scale is one for all tokens, or one for each.
        """
        if scale is None:
            return self.of_each(logits, targets).sum(), None
        return self._with_gradient(logits, targets, scale)


def _of_each(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.float().logsumexp(1) - logits.gather(1, targets[:, None])[:, 0].float()


def _with_gradient(logits: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    exact = logits.float()
    normalizer = exact.logsumexp(1, keepdim=True)
    loss = (normalizer - exact.gather(1, targets[:, None])).sum()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    # The gradient is softmax minus one-hot. One expression lets eager code free each fp32 copy early.
    return loss, (((exact - normalizer).exp() - is_target.float()) * scale[..., None]).to(logits.dtype)
