"""Passes over flat buffers: in one Triton kernel on a GPU, and otherwise in torch ops."""

import functools
import threading
from typing import Any

import torch
from torch import Tensor

from framework.errors import first_line, warn_once
from framework.ops.arithmetic import Coefficients, adamw_in_torch

_SMALL = 1 << 16  # up to this size, the launch costs more than the pass
_ROW = 64
_launching = threading.Lock()  # several lanes may need a kernel that is still to be compiled


def adamw_on_device_(
    weight: Tensor, remainder: Tensor | None, mean: Tensor, square: Tensor, gradient: Tensor, k: Coefficients
) -> None:
    if not _has_kernels(weight.device):
        adamw_in_torch(weight, remainder, mean, square, gradient, k)
    elif remainder is None:
        _launch("adamw", weight, weight, mean, square, gradient, scalars=(*map(float, k), False))
    else:
        _launch("adamw", weight.view(torch.int16), remainder, mean, square, gradient, scalars=(*map(float, k), True))


def accumulate_(total: Tensor, part: Tensor) -> None:
    """Adds to a contiguous fp32 sum. torch's own kernel for mixed dtypes runs at half of the memory's speed."""
    if part.dtype != total.dtype and part.numel() > _SMALL and part.is_contiguous() and _has_kernels(total.device):
        _launch("accumulate", total, part)
    else:
        total.add_(part)


def finish_(total: Tensor, rounded: Tensor) -> Tensor:
    """Copies a flat sum into `rounded`, and returns its squared norm. In two levels, since one fp32 sum would drift."""
    if _has_kernels(total.device):
        squares = total.new_empty(_blocks(total))
        _launch("finish", total, rounded, squares)
        return squares.sum(dtype=torch.float64)
    rounded.copy_(total)
    rows = torch.linalg.vector_norm(total.view(-1, _ROW), dim=1)
    return torch.linalg.vector_norm(rows, dtype=torch.float64).square()


def _kernels() -> Any:
    from framework.ops import kernels  # CPU builds of torch come without Triton

    return kernels


def _blocks(tensor: Tensor) -> int:
    return -(-tensor.numel() // _kernels().BLOCK)


def _launch(name: str, *tensors: Tensor, scalars: tuple[float, ...] = ()) -> None:
    kernel = getattr(_kernels(), name)[(_blocks(tensors[0]),)]
    with _launching:
        # The compiler would fuse other products for some elements of a block than for the rest.
        kernel(*tensors, tensors[0].numel(), *scalars, BLOCK=_kernels().BLOCK, enable_fp_fusion=False)


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    try:
        _launch("accumulate", torch.zeros(16, device=device), torch.zeros(16, dtype=torch.bfloat16, device=device))
    except Exception as error:  # Triton needs a C compiler and a recent GPU, and fails in many ways without
        warn_once(f"Triton cannot run ({first_line(error)}), so updates and gradient sums on the GPU are slower.")
        return False
    return True
