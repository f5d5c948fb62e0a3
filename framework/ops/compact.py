"""Defines the smaller forms of optimizer state, and their AdamW step in torch ops.

There are two, and either or both may be used: a bf16 weight with no remainder, and moments of 8 bits.

A moment's *level* is its fp32 magnitude cut to three bits of mantissa. A block of 64 keeps its top level as an int16,
and each element a byte for how far it lies below: 16 powers of two for the mean, and 32 for the square. A mean below
that range is zero, and a square is the lowest level, so both shorten the step. Levels do not move with the block's
top, so a moment that hardly changes is not rounded anew each step.

All rounding is stochastic, or a decay of 0.999 and an update below half a bf16 step would be lost. The noise is a
hash of the element's place, so every device and layout draws the same.
"""

import torch
from torch import Tensor

from framework.ops.arithmetic import Coefficients, join, pieces, split_

BLOCK = 64
_DROPPED = 20  # bits of an fp32 below a level
_WORD = 0xFFFFFFFF


def compact_adamw_in_torch(
    weight: Tensor,
    remainder: Tensor | None,
    mean: Tensor,
    square: Tensor,
    gradient: Tensor,
    scales: Tensor | None,
    k: Coefficients,
    first_noise: int,
) -> None:
    """Runs one AdamW step in place on the smaller state, for where no compiled kernel is available."""
    for piece in pieces(weight.numel(), weight.device):
        low = None if remainder is None else remainder[piece]
        master = join(weight[piece], low).float()
        clipped = gradient[piece].float() * k.clip
        tops = None if scales is None else scales.view(-1, 2)[piece.start // BLOCK : piece.stop // BLOCK]
        first, second = (mean[piece], square[piece]) if tops is None else decode(mean[piece], square[piece], tops)
        first = first * k.beta1 + clipped * k.rest1
        second = second * k.beta2 + clipped * clipped * k.rest2
        master = master * k.keep - first * k.step / (second.sqrt() * k.unbias + k.eps)
        noise = _mixed(torch.arange(len(master), device=master.device) + first_noise + piece.start)
        if low is None and weight.dtype == torch.bfloat16:
            weight[piece].view(torch.int16).copy_((master.view(torch.int32) + (noise & 0xFFFF)) >> 16)
        else:
            split_(master, weight[piece], low)
        if tops is None:
            mean[piece], square[piece] = first, second
            continue
        mean_noise = noise >> 16 << (_DROPPED - 16)  # the low 16 bits are the weight's
        square_noise = _mixed(noise) >> (32 - _DROPPED)
        size, tops[:, 0] = _encode(first.abs(), mean_noise, 127)
        mean[piece] = torch.where(first.signbit(), -size, size)
        square[piece], tops[:, 1] = _encode(second, square_noise, 255)


def decode(mean: Tensor, square: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the fp32 values of the two 8-bit moments."""
    tops, codes = scales.view(-1, 2).int(), mean.view(-1, BLOCK).int()
    sizes = torch.where(codes != 0, codes.abs() + tops[:, :1] - 127, 0)
    levels = (square.view(-1, BLOCK).int() + tops[:, 1:] - 255).clamp(min=0)
    first, second = ((each << _DROPPED).view(torch.float32) for each in (sizes, levels))
    return torch.where(codes < 0, -first, first).flatten(), second.flatten()


def _encode(sizes: Tensor, noise: Tensor, codes: int) -> tuple[Tensor, Tensor]:
    """Rounds magnitudes to levels, and returns each element's code and each block's top level."""
    levels = ((sizes.view(torch.int32) + noise) >> _DROPPED).view(-1, BLOCK)
    top = levels.amax(1)
    return (levels - top[:, None] + codes).clamp(min=0).flatten(), top


def _mixed(values: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on 32 bits within 64."""
    values = values & _WORD
    values = (values ^ values >> 16) * 0x85EBCA6B & _WORD
    values = (values ^ values >> 13) * 0xC2B2AE35 & _WORD
    return values ^ values >> 16
