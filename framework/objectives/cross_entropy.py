"""Computes the cross-entropy of a chunk of logits, and its gradient."""

import torch
from torch import Tensor

from framework.model.compiler import Compiled
from framework.ops.torch_private import mark_dynamic


class CrossEntropy:
    """Finds the loss and the logits' gradient in one pass, with no autograd graph."""

    def __init__(self, compiled: bool) -> None:
        self._with_gradient = Compiled("the loss", _with_gradient, _with_gradient, compiled)
        self._alone = Compiled("the loss", _alone, _alone, compiled)

    @property
    def is_compiled(self) -> bool:
        return self._with_gradient.in_use and self._alone.in_use

    @torch.no_grad()
    def __call__(self, logits: Tensor, targets: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Returns the summed loss and, if there is a `scale`, the logits' gradient of `scale` times that loss."""
        logits, targets = logits.detach(), targets.clone()
        if len(targets) == 1:  # the compiler would make a graph for this one size, at whatever step it came
            return (_alone(logits, targets), None) if scale is None else _with_gradient(logits, targets, scale)
        if self.is_compiled:
            for tensor in (logits, targets):
                mark_dynamic(tensor, 0)
        return (self._alone(logits, targets), None) if scale is None else self._with_gradient(logits, targets, scale)


def _alone(logits: Tensor, targets: Tensor) -> Tensor:
    normalizer = logits.float().logsumexp(1)
    target_logits = logits.gather(1, targets[:, None])[:, 0].float()
    return (normalizer - target_logits).sum()


def _with_gradient(logits: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    exact = logits.float()
    normalizer = exact.logsumexp(1, keepdim=True)
    loss = (normalizer - exact.gather(1, targets[:, None])).sum()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    # The gradient is softmax minus one-hot. One expression lets eager code free each fp32 copy early.
    return loss, (((exact - normalizer).exp() - is_target.float()) * scale).to(logits.dtype)
