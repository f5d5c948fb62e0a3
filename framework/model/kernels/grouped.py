"""Multiplies each group of rows by its own matrix, without the host ever learning the groups' sizes.

torch has such a kernel only for bf16 on Hopper and B200. Elsewhere it reads the sizes back and loops, and that read
waits behind every queued transfer. So other GPUs, and narrow matrices such as adapters, get Triton kernels.
"""

import itertools
import os
from typing import Any

import torch
from torch import Tensor

from framework.model.kernels.differentiable import as_function
from framework.model.tracing.noise import Noise
from framework.model.tracing.standins import Absent
from framework.ops.torch_private import grouped_mm

_NATIVE_MAJORS = (9, 10)
_NARROW = 64  # torch's tiles are mostly empty up to this width
_ALIGNMENT = 16  # bytes
_MOST_GROUPS = 1023


def is_native(rows: Tensor, inputs: int, outputs: int, groups: int) -> bool:
    """Whether torch's own kernel takes these. HEADRACE_GROUPED_MM=triton says no, to try the path of other GPUs."""
    if rows.dtype != torch.bfloat16 or os.environ.get("HEADRACE_GROUPED_MM") == "triton":
        return False
    fits = all(size > _NARROW and size * rows.itemsize % _ALIGNMENT == 0 for size in (inputs, outputs))
    return fits and groups <= _MOST_GROUPS and torch.cuda.get_device_capability(rows.device)[0] in _NATIVE_MAJORS


def _groups(ends: Tensor) -> list[slice]:
    return [slice(*bounds) for bounds in itertools.pairwise([0, *ends.tolist()])]


@torch.library.custom_op("headrace_kernels::grouped_product", mutates_args=())
def _product(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    groups, inputs, outputs = weights.shape
    if not rows.is_cuda:
        return torch.cat([rows[group] @ weight for group, weight in zip(_groups(ends), weights, strict=True)])
    if is_native(rows, inputs, outputs, groups):
        return grouped_mm(rows.contiguous(), weights, ends)
    from framework.ops.gpu import grouped as kernels

    kernels.product(rows.contiguous(), weights, ends, result := rows.new_empty(len(rows), outputs))
    return result


@_product.register_fake
def _(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[2])


@torch.library.custom_op("headrace_kernels::grouped_outer", mutates_args=())
def _outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """`left.T @ right` for each group of rows. An empty group gives zeros."""
    if not left.is_cuda:
        return torch.stack([left[group].T @ right[group] for group in _groups(ends)])
    left, right = left.contiguous(), right.contiguous()
    if is_native(left, left.shape[1], right.shape[1], len(ends)):
        return grouped_mm(left.T, right, ends)
    from framework.ops.gpu import grouped as kernels

    kernels.outer(left, right, ends, result := _empty_outer(left, right, ends))
    return result


@_outer.register_fake
def _empty_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(rows: Tensor, weights: Tensor, ends: Tensor, outputs_first: bool) -> Tensor:
        return _product(rows, weights.mT if outputs_first else weights, ends)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        rows, weights, ends, ctx.outputs_first = inputs
        # Frozen weights need no gradient, and then the rows need not be kept.
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, ends)

    @staticmethod
    @torch.no_grad()
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weights, ends), (gradient,) = ctx.saved_tensors, gradients
        by_rows = by_weights = None
        if ctx.needs_input_grad[0]:
            by_rows = _product(gradient, weights if ctx.outputs_first else weights.mT, ends)
        if ctx.needs_input_grad[1]:
            by_weights = _outer(gradient, rows, ends) if ctx.outputs_first else _outer(rows, gradient, ends)
        return by_rows, by_weights, None, None


_grouped_product = as_function(_GroupedProduct)


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor, outputs_first: bool = True) -> Tensor:
    """Applies `weights[i]` to the rows from `ends[i - 1]` up to `ends[i]`. The groups must cover all rows.

    Weights are groups x outputs x inputs, as in `nn.Linear`, or else groups x inputs x outputs.
    """
    if isinstance(weights, (Absent, Noise)):  # these stand-ins make torch's op cheap
        return grouped_mm(rows, weights.transpose(1, 2) if outputs_first else weights, ends)
    return _grouped_product(rows.to(weights.dtype), weights, ends, outputs_first)
