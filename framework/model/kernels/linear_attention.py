"""Linear attention with a decaying state, in chunks of tokens, as one op for the compiler.

For each token, a head's state decays, is written to, and is read by the token's query:

    state  = exp(g) * state
    state += key.T @ written       written = value, or under the delta rule beta * (value - key @ state)
    output = query @ state

Within a chunk that is a masked product, and under the delta rule a triangular system too. So only the step from chunk
to chunk is sequential (Yang, Kautz and Hatamizadeh, "Gated Delta Networks"). A document starts from a state of zero.
"""

from typing import Any

import torch
from torch import Tensor

from framework.model.kernels.differentiable import as_function, as_one_op
from framework.ops.device import has_bf16_kernels

MOST_KEYS = 128  # features of a key, for the GPU's kernels, whose sums must fit the registers
_CHUNK = 64  # as in those kernels


def linear_attention(inputs: list[Tensor], documents: Tensor) -> Tensor:
    """Takes the query, key and value as rows x tokens x heads x features, then g and any beta in fp32.

    Neighbouring heads may share a query and a key. `documents` numbers each token's, from 1 and rising.
    """
    key = inputs[1]
    if has_bf16_kernels(key.dtype, key.device) and key.shape[-1] <= MOST_KEYS:
        return _with_kernels(documents, *inputs)[0]
    return _with_torch(inputs, documents)


def _in_torch(inputs: list[Tensor], documents: Tensor) -> Tensor:
    rows, length, heads, width = inputs[2].shape
    by_head = [tensor.repeat_interleave(heads // tensor.shape[2], 2).transpose(1, 2) for tensor in inputs]
    exact = [tensor.to(inputs[3].dtype).reshape(rows, heads, length, -1) for tensor in by_head]
    state, outputs = exact[0].new_zeros(rows, heads, inputs[1].shape[-1], width), []
    entering = documents[:, None, :1, None]
    chunks = (tensor.split(_CHUNK, 2) for tensor in (documents[:, None, :, None], *exact))
    for own, query, key, written, g, *beta in zip(*chunks, strict=True):
        # The share of a state that is left between two tokens, from the chunk's start, and to its end.
        total = g.cumsum(2)
        between = torch.where((own == own.mT).tril(), total - total.mT, -torch.inf).exp()
        from_start, to_end = total.exp() * (own == entering), between[:, :, -1:].mT
        if beta:
            overlaps = key @ key.mT * between * beta[0]
            errors = (written - key @ state * from_start) * beta[0]
            written = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
        outputs.append(query @ state * from_start + (query @ key.mT * between) @ written)
        state = state * from_start[:, :, -1:] + (key * to_end).mT @ written
        entering = own[:, :, -1:]
    return torch.cat(outputs, 2).transpose(1, 2).to(inputs[2].dtype)


@torch.library.custom_op("headrace_kernels::linear_attention", mutates_args=())
def _forward(inputs: list[Tensor], documents: Tensor) -> list[Tensor]:
    from framework.ops.gpu import linear_attention as kernels

    return kernels.forward([tensor.contiguous() for tensor in inputs], documents.contiguous())


@_forward.register_fake
def _(inputs: list[Tensor], documents: Tensor) -> list[Tensor]:
    _query, key, value, g, *beta = inputs
    (rows, length, heads, width), keys = value.shape, key.shape[-1]
    chunks = rows, (length + _CHUNK - 1) // _CHUNK, heads
    scanned = [value.new_empty(*chunks, *size) for size in ((keys, width), (_CHUNK, width), (_CHUNK, keys))]
    solving = [value.new_empty(*chunks, _CHUNK, size) for size in (_CHUNK, keys) if beta]
    return [value.new_empty(value.shape), *scanned, g.new_empty(chunks), *solving]


@torch.library.custom_op("headrace_kernels::linear_attention_backward", mutates_args=())
def _backward(inputs: list[Tensor], documents: Tensor, saved: list[Tensor], gradient: Tensor) -> list[Tensor]:
    from framework.ops.gpu import linear_attention as kernels

    inputs, saved = ([tensor.contiguous() for tensor in tensors] for tensors in (inputs, saved))
    return kernels.backward(inputs, documents.contiguous(), saved, gradient.contiguous())


@_backward.register_fake
def _(inputs: list[Tensor], *_: Any) -> list[Tensor]:
    _query, key, *others = inputs
    by_head = [key.new_empty(*others[0].shape[:3], key.shape[-1]) for _ in range(2)]
    return by_head + [tensor.new_empty(tensor.shape) for tensor in others]


class _LinearAttention(torch.autograd.Function):
    @staticmethod
    def forward(documents: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(_forward(list(inputs), documents))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs, *output[1:])
        ctx.count = len(inputs) - 1
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        documents, *tensors = ctx.saved_tensors
        inputs, saved = tensors[: ctx.count], tensors[ctx.count :]
        results = _backward(inputs, documents, saved, gradients[0])
        shared = [result.unflatten(2, (inputs[0].shape[2], -1)).sum(3) for result in results[:2]]
        return None, *shared, *results[2:]


_with_kernels = as_function(_LinearAttention)
_with_torch = as_one_op("linear_attention_in_torch", _in_torch)
