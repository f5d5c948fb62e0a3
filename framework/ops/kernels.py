"""Triton kernels that make one pass over a flat buffer. `fused.py` decides when they run."""

import triton
import triton.language as tl

BLOCK = 2048


@triton.jit
def _span(count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return at, at < count


@triton.jit
def adamw(
    weight, remainder, mean, square, gradient, count,
    clip, beta1, rest1, beta2, rest2, keep, step, unbias, eps,
    SPLIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The arithmetic of `csrc/adamw_pass.h`, to the bit above denormals. Split weights come as 16-bit integers."""
    at, inside = _span(count, BLOCK)
    if SPLIT:
        high, low = tl.load(weight + at, inside).to(tl.int32), tl.load(remainder + at, inside).to(tl.int32)
        master = ((high << 16) + low).to(tl.float32, bitcast=True)
    else:
        master = tl.load(weight + at, inside)
    clipped = tl.load(gradient + at, inside).to(tl.float32) * clip
    first = tl.load(mean + at, inside) * beta1 + clipped * rest1
    second = tl.load(square + at, inside) * beta2 + clipped * clipped * rest2
    master = master * keep - tl.div_rn(first * step, tl.sqrt_rn(second) * unbias + eps)
    tl.store(mean + at, first, inside)
    tl.store(square + at, second, inside)
    if SPLIT:
        bits = master.to(tl.int32, bitcast=True)
        tl.store(weight + at, ((bits + 0x8000) >> 16).to(tl.int16), inside)
        tl.store(remainder + at, bits.to(tl.int16), inside)
    else:
        tl.store(weight + at, master, inside)


@triton.jit(do_not_specialize=["parts", "started"])
def add_up(
    total, rounded, squares, first, second, third, fourth, count, length, parts, started,
    FINAL: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The parts have `length` elements, and count as zeros from there on."""
    at, inside = _span(count, BLOCK)
    values = tl.load(total + at, inside & (started > 0), other=0.0)
    values += tl.load(first + at, (at < length) & (parts > 0), other=0.0).to(tl.float32)
    values += tl.load(second + at, (at < length) & (parts > 1), other=0.0).to(tl.float32)
    values += tl.load(third + at, (at < length) & (parts > 2), other=0.0).to(tl.float32)
    values += tl.load(fourth + at, (at < length) & (parts > 3), other=0.0).to(tl.float32)
    if FINAL:
        tl.store(rounded + at, values.to(rounded.dtype.element_ty), inside)
        tl.store(squares + tl.program_id(0), tl.sum(values * values))
    else:
        tl.store(total + at, values, inside)
