"""Updates weights and sums gradients in flat buffers: in one Triton kernel on a GPU, and otherwise in torch ops."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from framework.errors import first_line, warn_once
from framework.ops.arithmetic import Coefficients, adamw_in_torch, pieces
from framework.ops.compact import compact_adamw_in_torch

_MOST_PARTS = 4
_ROW = 64
_launching = threading.Lock()  # several lanes may need a kernel that is still to be compiled


def adamw_on_device_(
    weight: Tensor, remainder: Tensor | None, mean: Tensor, square: Tensor, gradient: Tensor, k: Coefficients
) -> None:
    """Runs one AdamW step in place on the GPU. `ops.adamw_` describes the arguments."""
    if not _has_kernels(weight.device):
        adamw_in_torch(weight, remainder, mean, square, gradient, k)
        return
    weights = (weight, weight) if remainder is None else (weight.view(torch.int16), remainder)
    count = weight.numel()
    _launch("adamw", count, *weights, mean, square, gradient, count, *map(float, k), remainder is not None)


def compact_adamw_on_device_(
    weight: Tensor,
    remainder: Tensor | None,
    mean: Tensor,
    square: Tensor,
    gradient: Tensor,
    scales: Tensor | None,
    k: Coefficients,
    noise: int,
) -> None:
    """Does the same for the smaller forms of state, which `compact.py` defines."""
    if not _has_kernels(weight.device):
        compact_adamw_in_torch(weight, remainder, mean, square, gradient, scales, k, noise)
        return
    count, half = weight.numel(), weight.dtype == torch.bfloat16
    weight = weight.view(torch.int16) if half else weight
    # `weight` fills in for a buffer that this form lacks, and the kernel does not read it there.
    buffers = (
        weight,
        weight if remainder is None else remainder,
        mean,
        square,
        gradient,
        weight if scales is None else scales,
    )
    signed = (noise + 2**31) % 2**32 - 2**31  # so that the kernel always gets the same type
    _launch(
        "compact_adamw", count, *buffers, count, signed, *map(float, k), half, remainder is not None, scales is not None
    )


def accumulate_(total: Tensor, parts: Sequence[Tensor], started: bool) -> None:
    """Adds up to four flat gradients, in order, to the fp32 sum `total`, which may be longer than they are.

    Unless `started`, what `total` holds is ignored, and the sum starts from zero.
    """
    if _has_kernels(total.device):
        _add_up(total, total, total, parts, started, final=False)
        return
    if not started:
        total.zero_()
    for part in parts:
        total[: len(part)].add_(part)


def finish_(total: Tensor | None, parts: Sequence[Tensor], rounded: Tensor) -> Tensor:
    """Adds the last `parts` to `total`, if there is one, and writes the sum to `rounded` in that tensor's dtype.

    Returns the squared norms of the sum's pieces, and not their total, since one long fp32 sum would drift. One of
    them is not finite if the sum is too large for fp16, and `rounded` has that dtype.
    """
    squares = _finish(total, parts, rounded)
    if rounded.dtype == torch.float16 and len(rounded):
        # Zero times an infinity is a NaN. Unlike a test of each element, this needs no memory and no wait.
        squares[:1] += (torch.stack(torch.aminmax(rounded)) * 0).sum()
    return squares


def _finish(total: Tensor | None, parts: Sequence[Tensor], rounded: Tensor) -> Tensor:
    if _has_kernels(rounded.device):
        squares = rounded.new_empty(_blocks(len(rounded)), dtype=torch.float32)
        _add_up(squares if total is None else total, rounded, squares, parts, total is not None, final=True)
        return squares
    norms = []
    for piece in pieces(len(rounded), rounded.device):
        values = torch.zeros_like(rounded[piece], dtype=torch.float32) if total is None else total[piece].clone()
        for part in parts:
            values[: len(part[piece])].add_(part[piece])
        rounded[piece].copy_(values)
        row_norms = torch.linalg.vector_norm(values.view(-1, _ROW), dim=1)
        norms.append(torch.linalg.vector_norm(row_norms, dtype=torch.float64))
    return torch.stack(norms).square()


def _add_up(total: Tensor, out: Tensor, squares: Tensor, parts: Sequence[Tensor], started: bool, final: bool) -> None:
    """Launches the kernel behind `accumulate_` and `finish_`."""
    assert len(parts) <= _MOST_PARTS
    # A tensor that is not read has another in its place, so that one kernel serves any number of parts.
    filled = [*parts, *[parts[0] if parts else out] * (_MOST_PARTS - len(parts))]
    _launch("add_up", len(out), total, out, squares, *filled, len(out), len(filled[0]), len(parts), int(started), final)


def _kernels() -> Any:
    from framework.ops import kernels  # CPU builds of torch come without Triton

    return kernels


def _blocks(count: int) -> int:
    return -(-count // _kernels().BLOCK)


def _launch(name: str, count: int, *arguments: Tensor | float) -> None:
    kernel = getattr(_kernels(), name)[(_blocks(count),)]
    with _launching:
        # The compiler would fuse other products for some elements of a block than for the rest.
        kernel(*arguments, BLOCK=_kernels().BLOCK, enable_fp_fusion=False)


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    try:
        total = torch.zeros(16, device=device)
        _add_up(total, total, total, [total.bfloat16()], started=False, final=False)
    except Exception as error:  # Triton needs a C compiler and a recent GPU, and fails in many ways without
        warn_once(f"Triton cannot run ({first_line(error)}), so updates and gradient sums on the GPU are slower.")
        return False
    return True
