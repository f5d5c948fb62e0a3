"""Causal attention over documents with what torch's flash kernel lacks: sinks, a soft cap, or heads wider than 256.

A sink is one more score in each softmax, with no value. So it only shrinks the plain result, by a factor that the
kernel's log-normalizer gives. With that normalizer and result put right, the plain backward kernel is right too.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from framework.model.kernels.differentiable import as_function
from framework.model.kernels.documents import document_numbers
from framework.ops.torch_private import flash_attention, flash_attention_backward

WIDEST_FOR_FLASH, WIDEST_HEAD = 256, 512


class _Reach(NamedTuple):
    """Which keys a query sees, and how it scores them."""

    bounds: Tensor  # the documents' first tokens, and then the end
    longest: int  # a bound on their lengths
    window: int  # or 0
    scale: float
    cap: float  # or 0

    def uses_flash(self, query: Tensor) -> bool:
        return not self.cap and query.shape[-1] <= WIDEST_FOR_FLASH

    @property
    def flash_options(self) -> dict[str, Any]:
        window = {"window_size_left": self.window - 1, "window_size_right": 0} if self.window else {}
        return {"scale": self.scale, **window}

    def firsts_and_lasts(self, count: int) -> tuple[Tensor, Tensor]:
        """The first key that each token sees, and the last query that sees it."""
        numbers = document_numbers(self.bounds, 1, count, self.bounds.device)[0]
        tokens, reach = torch.arange(count, dtype=torch.int32, device=numbers.device), (self.window or count) - 1
        return self.bounds[numbers - 1].maximum(tokens - reach), (self.bounds[numbers] - 1).minimum(tokens + reach)


@torch.library.custom_op("headrace_kernels::attention", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, window: int, scale: float, cap: float
) -> tuple[Tensor, Tensor]:
    """The output without sinks, and the log-normalizers as heads x tokens."""
    inputs, reach = [each.contiguous() for each in (query, key, value)], _Reach(bounds, longest, window, scale, cap)
    if reach.uses_flash(query):
        return flash_attention(*inputs, bounds, bounds, longest, longest, 0.0, True, False, **reach.flash_options)[:2]
    from framework.ops.gpu import attention as kernels

    output, normalizer = _empty_outputs(query)
    kernels.forward(inputs, reach.firsts_and_lasts(len(query))[0], scale, cap, [output, normalizer])
    return output, normalizer


@_forward.register_fake
def _empty_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@torch.library.custom_op("headrace_kernels::attention_backward", mutates_args=())
def _backward(
    tensors: list[Tensor], bounds: Tensor, longest: int, window: int, scale: float, cap: float
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, output, normalizer, gradient, means = (tensor.contiguous() for tensor in tensors)
    reach = _Reach(bounds, longest, window, scale, cap)
    if reach.uses_flash(query):
        no_dropout = bounds.new_empty(2, dtype=torch.uint64), bounds.new_empty((), dtype=torch.uint64)
        saved = query, key, value, output, normalizer, bounds, bounds, longest, longest
        return flash_attention_backward(gradient, *saved, 0.0, True, *no_dropout, **reach.flash_options)
    from framework.ops.gpu import attention as kernels

    results, inputs = _empty_gradients(tensors), [query, key, value, gradient, normalizer, means]
    kernels.backward(inputs, *reach.firsts_and_lasts(len(query)), scale, cap, list(results))
    return results


@_backward.register_fake
def _empty_gradients(tensors: list[Tensor], *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = tensors[:3]
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *reach: Any) -> tuple[Tensor, Tensor]:
        output, normalizer = _forward(query, key, value, *reach)
        if sinks is None:
            return output, normalizer
        with_sinks = torch.logaddexp(normalizer, sinks.float()[:, None])
        return (output * (normalizer - with_sinks).exp().T[..., None]).to(output.dtype), with_sinks

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:5], *output)
        ctx.options = inputs[5:]
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, bounds, output, normalizer = ctx.saved_tensors
        means = (output.float() * gradients[0]).sum(-1).T
        by_inputs = _backward([query, key, value, output, normalizer, gradients[0], means], bounds, *ctx.options)
        by_sinks = None
        if ctx.needs_input_grad[3]:
            by_sinks = -((sinks.float()[:, None] - normalizer).exp() * means).sum(1).to(sinks.dtype)
        return *by_inputs, by_sinks, *[None] * len(_Reach._fields)


_attention = as_function(_Attention)


def fused_attention(
    inputs: list[Tensor], sinks: Tensor | None, bounds: Tensor, longest: int, window: int, scale: float, cap: float
) -> Tensor:
    """Takes the query, key and value as tokens x heads x features, over all rows. It needs bf16 on a GPU."""
    return _attention(*inputs, sinks, bounds, longest, window, scale, cap)[0]


def masked_attention(inputs: list[Tensor], sinks: Tensor | None, mask: Tensor, scale: float, cap: float) -> Tensor:
    """The same in plain torch, for rows x heads x tokens x features, with a mask of the keys that each query sees."""
    query, key, value = inputs
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = (query @ key.mT).float() * scale
    if cap:
        scores = (scores / cap).tanh() * cap
    scores = scores.masked_fill(~mask, -torch.inf)
    normalizer = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        normalizer = torch.logaddexp(normalizer, sinks.float()[:, None, None])
    return (scores - normalizer).exp().to(value.dtype) @ value
