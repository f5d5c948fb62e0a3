"""Cross-entropy over a chunk of tokens, with its gradient."""

import torch
from torch import Tensor

from framework.model.compiler import Compiled

_MANY_TOKENS = 16384


class Loss:
    def __init__(self, vocabulary: int, compiled: bool) -> None:
        self._vocabulary = vocabulary
        self._with_gradient = Compiled("the loss", _with_gradient, _with_gradient, compiled)
        self._alone = Compiled("the loss", _alone, _alone, compiled)

    @property
    def _compiled(self) -> bool:
        return self._with_gradient.in_use and self._alone.in_use

    def chunk(self, tokens: int) -> int:
        """Of a micro-batch of so many tokens. Fewer chunks mean fewer passes over the head's gradient."""
        # Eager code holds several fp32 copies. A large micro-batch's blocks need the room for twice as much anyway.
        logits = (3 << (27 if self._compiled else 25)) * (2 if tokens >= _MANY_TOKENS else 1)
        return next((size for size in (4096, 2048, 1024, 512, 256) if size * self._vocabulary <= logits), 128)

    @torch.no_grad()
    def __call__(self, logits: Tensor, targets: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The summed loss and, given a scale, the gradient of that multiple of it."""
        logits, targets = logits.detach(), targets.clone()
        if len(targets) == 1:  # the compiler would make a graph for this one size, at whatever step it came
            return (_alone(logits, targets), None) if scale is None else _with_gradient(logits, targets, scale)
        if self._compiled:
            for tensor in (logits, targets):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return (self._alone(logits, targets), None) if scale is None else self._with_gradient(logits, targets, scale)


def _alone(logits: Tensor, targets: Tensor) -> Tensor:
    return (logits.float().logsumexp(1) - logits.gather(1, targets[:, None])[:, 0].float()).sum()


def _with_gradient(logits: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    exact = logits.float()
    normalizer = exact.logsumexp(1, keepdim=True)
    loss = (normalizer - exact.gather(1, targets[:, None])).sum()
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    return loss, (((exact - normalizer).exp() - is_target.float()) * scale).to(logits.dtype)
