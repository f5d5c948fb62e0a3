"""Defines the master weight's format and the AdamW step, in torch ops that run on any device.

An fp32 master weight is stored as the bf16 that the model computes with, plus a signed 16-bit *remainder*. Together
they are exactly the fp32, so no separate fp32 copy is needed.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

# What an update writes. The weights and then the moments, from the same gradient, come to the same bits as all at once.
Writes = Literal["all", "weights", "moments"]


class Coefficients(NamedTuple):
    """The scalars of one AdamW step, worked out in double precision."""

    clip: float  # multiplies the gradient
    beta1: float
    rest1: float  # 1 - beta1
    beta2: float
    rest2: float  # 1 - beta2
    keep: float  # 1 - lr * weight_decay
    step: float  # lr / (1 - beta1 ** count)
    unbias: float  # (1 - beta2 ** count) ** -0.5
    eps: float


def pieces(count: int, device: torch.device) -> list[slice]:
    """Cuts a flat buffer so that temporaries stay small, and on the CPU stay in cache."""
    size = 1 << (23 if device.type == "cuda" else 18)
    return [slice(start, start + size) for start in range(0, count, size)]


def join(weight: Tensor, remainder: Tensor | None) -> Tensor:
    """Returns the fp32 master weight of a bf16 weight and its remainder. With no remainder, that is `weight` itself."""
    if remainder is None:
        return weight
    return weight.float().view(torch.int32).add_(remainder).view(torch.float32)


def split_(master: Tensor, weight: Tensor, remainder: Tensor | None) -> None:
    """Stores an fp32 master weight in `weight` and `remainder`. It is the inverse of `join`."""
    if remainder is None:
        weight.copy_(master)
        return
    bits = master.view(torch.int32)
    # Ties round away from zero, since rounding them to even could not be undone.
    weight.view(torch.int16).copy_(((bits + 0x8000) >> 16).to(torch.int16))
    remainder.copy_(bits.to(torch.int16))


def adamw_in_torch(
    weight: Tensor,
    remainder: Tensor | None,
    mean: Tensor,
    square: Tensor,
    gradient: Tensor,
    k: Coefficients,
    writes: Writes = "all",
) -> None:
    """Runs one AdamW step in place, for where neither the C++ nor the Triton kernel is available."""
    for piece in pieces(weight.numel(), weight.device):
        first, second = (moment[piece].clone() if writes == "weights" else moment[piece] for moment in (mean, square))
        clipped = gradient[piece].float() * k.clip
        first.mul_(k.beta1).add_(clipped, alpha=k.rest1)
        second.mul_(k.beta2).addcmul_(clipped, clipped, value=k.rest2)
        if writes != "moments":
            low = None if remainder is None else remainder[piece]
            spread = torch.sqrt(second, out=clipped).mul_(k.unbias).add_(k.eps)
            split_(join(weight[piece], low).mul_(k.keep).addcdiv_(first, spread, value=-k.step), weight[piece], low)
