"""Runs one AdamW step over flat buffers, with the kernel that suits their device and their form of state."""

import torch
from torch import Tensor

from framework.ops import library
from framework.ops.arithmetic import Coefficients, Writes
from framework.ops.fused import adamw_on_device_, compact_adamw_on_device_


def instruction_sets() -> list[str]:
    """Lists the CPU kernels that this machine can run. The first is the one in use."""
    return library.load().instruction_sets()


def adamw_(
    weight: Tensor,
    remainder: Tensor | None,
    mean: Tensor,
    square: Tensor,
    gradient: Tensor,
    coefficients: Coefficients,
    threads: int = 1,
    instruction_set: str | None = None,
    *,
    scales: Tensor | None = None,
    noise: int = 0,
    writes: Writes = "all",
) -> None:
    """Updates a flat weight and its two moments in place, on the CPU or the GPU.

    `weight` and `gradient` have the same dtype. `remainder` extends a bf16 weight to an exact fp32 one. No 16 bits do
    that for an fp16 weight, so its `remainder` is the whole fp32 master weight, of which it is a rounded copy.

    There are two smaller forms of state (`compact.py`): bf16 with no remainder is rounded stochastically, and with
    `scales` the moments have 8 bits. Both take whole blocks, and draw their random bits from `noise` plus each
    element's index.

    Only the CPU, and only with the full form and no fp16, can leave out a part of its `writes`.
    """
    operands = weight, remainder, mean, square, gradient
    compact = scales is not None or (remainder is None and weight.dtype == torch.bfloat16)
    if writes != "all" and (compact or not weight.is_cpu or weight.dtype == torch.float16):
        raise ValueError(f"This state cannot have only its {writes} written")
    if weight.is_cpu:
        ops = library.load()
        instruction_set = instruction_set or instruction_sets()[0]
        if weight.dtype == torch.float16:
            ops.half_adamw_(*operands, scales, list(coefficients), noise, threads, instruction_set)
        elif compact:
            ops.compact_adamw_(*operands, scales, list(coefficients), noise, threads, instruction_set)
        else:
            ops.adamw_(*operands, list(coefficients), threads, instruction_set, writes)
    elif weight.dtype == torch.float16:
        assert remainder is not None, "an fp16 weight needs its master weight"
        # The GPU's kernels take a gradient of any dtype.
        adamw_(remainder, None, mean, square, gradient, coefficients, scales=scales, noise=noise)
        weight.copy_(remainder)
    elif compact:
        compact_adamw_on_device_(*operands, scales, coefficients, noise)
    else:
        adamw_on_device_(*operands, coefficients)
