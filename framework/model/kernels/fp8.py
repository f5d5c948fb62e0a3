"""A linear layer whose three matmuls take FP8 operands, and accumulate in fp32.

Each operand gets one scale, from its largest value. The scale is a power of two, so it only moves exponents: a value
rounds the same way whichever rows share its micro-batch, unless it is so small beside them that it underflows.
Weights and activations take the format with more digits (e4m3), and gradients the one with more range (e5m2).
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from framework.ops.torch_private import mark_cacheable, scaled_mm

MULTIPLE = 16  # of every dimension of an FP8 matmul
_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
_LEAST_PEAK = 1e-30  # which keeps the scale of zeros finite


class CastWeight(NamedTuple):
    """A weight in FP8. Each pass needs it in another order in memory."""

    rows: Tensor
    columns: Tensor  # its transpose, contiguous
    scale: Tensor  # multiplies the values back to the weight's


def cast_weights(weights: list[Tensor]) -> list[CastWeight]:
    """Casts each matrix, for both passes."""
    scaled = [_to_fp8(weight, _VALUES) for weight in weights]
    return [CastWeight(values, values.t().contiguous(), scale) for values, scale in scaled]


def linear(hidden: Tensor, weight: Tensor, cast: CastWeight, bias: Tensor | None) -> Tensor:
    """Computes what `functional.linear` does, from the weight's cast. The weight itself only gets the gradient."""
    tokens = hidden.flatten(0, -2) if hidden.ndim > 1 else hidden[None]
    output = _product(tokens, weight, *_to_fp8(tokens.detach(), _VALUES), *cast).view(*hidden.shape[:-1], -1)
    return output if bias is None else output + bias


def _to_fp8(tensor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the values and their scale. The values are in rows, as CUDA's matmul needs.

    A tensor that is not finite gives NaN, so that the step is skipped.
    """
    peak = tensor.abs().amax().float().clamp(min=_LEAST_PEAK)
    scale = torch.exp2(torch.ceil(torch.log2(peak / torch.finfo(dtype).max)))
    # The reciprocal is exact, and the peak rounds to the largest value at most. A division and a clamp for each element
    # would make the fused kernels wait for arithmetic, and not for memory.
    return (tensor.contiguous().float() * (1 / scale)).to(dtype), scale


def _with_tokens_last(values: Tensor) -> Tensor:
    """Transposes a matrix with a row for each token, and pads it with zeros to a length that can be summed over."""
    if missing := -values.shape[0] % MULTIPLE:  # `len` would tie the graph to one length
        values = functional.pad(values.view(torch.uint8), (0, 0, 0, missing)).view(values.dtype)
    return values.t().contiguous()


class _Fp8Product(torch.autograd.Function):
    @staticmethod
    def forward(
        hidden: Tensor, weight: Tensor, values: Tensor, scale: Tensor, rows: Tensor, _: Tensor, weight_scale: Tensor
    ) -> Tensor:
        return scaled_mm(values, rows.t(), scale, weight_scale, out_dtype=hidden.dtype, use_fast_accum=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        _, weight, values, scale, _, columns, weight_scale = inputs
        ctx.save_for_backward(columns, weight_scale, *((values, scale) if weight.requires_grad else ()))

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        columns, weight_scale, *hidden = ctx.saved_tensors
        dtype = gradients[0].dtype
        gradient, scale = _to_fp8(gradients[0], _GRADIENTS)
        of_hidden = of_weight = None
        if ctx.needs_input_grad[0]:
            of_hidden = scaled_mm(gradient, columns.t(), scale, weight_scale, out_dtype=dtype)
        if hidden:
            left, right = _with_tokens_last(gradient), _with_tokens_last(hidden[0]).t()
            of_weight = scaled_mm(left, right, scale, hidden[1], out_dtype=dtype)
        return of_hidden, of_weight, None, None, None, None, None


@torch.compiler.allow_in_graph  # as `as_function` does, but under a name by which the compiler's cache can find it
def _product(*args: Tensor) -> Tensor:
    return _Fp8Product.apply(*args)


mark_cacheable(_product, Path(__file__))
