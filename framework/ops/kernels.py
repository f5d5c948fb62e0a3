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
    """Runs one AdamW step, with the same bits as `csrc/adamw_pass.h` but for denormals.

    With SPLIT, the bf16 weight and its remainder both come as 16-bit integers.
    """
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


@triton.jit
def _mixed(x):
    x = (x ^ (x >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit(do_not_specialize=["first_noise"])
def compact_adamw(
    weight, remainder, mean, square, gradient, scales, count, first_noise,
    clip, beta1, rest1, beta2, rest2, keep, step, unbias, eps,
    HALF: tl.constexpr, SPLIT: tl.constexpr, EIGHT_BIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Runs one AdamW step on the smaller forms of state, as `csrc/compact_pass.h` does. A row is a block of 64."""
    row = tl.program_id(0).to(tl.int64) * (BLOCK // 64) + tl.arange(0, BLOCK // 64)[:, None]
    at, whole = row * 64 + tl.arange(0, 64)[None, :], row * 64 < count
    inside = at < count
    noise = _mixed((at + first_noise).to(tl.uint32))
    if HALF:
        bits = tl.load(weight + at, inside).to(tl.int32) << 16
        if SPLIT:
            bits += tl.load(remainder + at, inside).to(tl.int32)
        master = bits.to(tl.float32, bitcast=True)
    else:
        master = tl.load(weight + at, inside)
    if EIGHT_BIT:
        code = tl.load(mean + at, inside).to(tl.int32)
        size = tl.where(code != 0, tl.abs(code) + tl.load(scales + 2 * row, whole).to(tl.int32) - 127, 0)
        first = ((size << 20) | (code >> 31 << 31)).to(tl.float32, bitcast=True)
        level = tl.load(square + at, inside).to(tl.int32) + tl.load(scales + 2 * row + 1, whole).to(tl.int32) - 255
        second = (tl.maximum(level, 0) << 20).to(tl.float32, bitcast=True)
    else:
        first, second = tl.load(mean + at, inside), tl.load(square + at, inside)
    clipped = tl.load(gradient + at, inside).to(tl.float32) * clip
    first = first * beta1 + clipped * rest1
    second = second * beta2 + clipped * clipped * rest2
    master = master * keep - tl.div_rn(first * step, tl.sqrt_rn(second) * unbias + eps)
    bits = master.to(tl.int32, bitcast=True)
    if SPLIT:
        tl.store(weight + at, ((bits + 0x8000) >> 16).to(tl.int16), inside)
        tl.store(remainder + at, bits.to(tl.int16), inside)
    elif HALF:
        tl.store(weight + at, ((bits + (noise & 0xFFFF).to(tl.int32)) >> 16).to(tl.int16), inside)
    else:
        tl.store(weight + at, master, inside)
    if EIGHT_BIT:
        bits = first.to(tl.int32, bitcast=True)
        size = ((bits & 0x7FFFFFFF) + (noise >> 16 << 4).to(tl.int32)) >> 20
        level = (second.to(tl.int32, bitcast=True) + (_mixed(noise) >> 12).to(tl.int32)) >> 20
        mean_top, square_top = tl.max(size, 1, keep_dims=True), tl.max(level, 1, keep_dims=True)
        kept = tl.maximum(size - mean_top + 127, 0)
        tl.store(mean + at, tl.where(bits < 0, -kept, kept).to(tl.int8), inside)
        tl.store(square + at, tl.maximum(level - square_top + 255, 0).to(tl.uint8), inside)
        tl.debug_barrier()  # other warps may not have read the old scales yet
        tl.store(scales + 2 * row, mean_top.to(tl.int16), whole)
        tl.store(scales + 2 * row + 1, square_top.to(tl.int16), whole)
    else:
        tl.store(mean + at, first, inside)
        tl.store(square + at, second, inside)


@triton.jit(do_not_specialize=["parts", "started"])
def add_up(
    total, rounded, squares, first, second, third, fourth, count, length, parts, started,
    FINAL: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds up to four parts to an fp32 total. With FINAL, it writes the rounded sum and its squared norms instead.

    The parts have `length` elements, and count as zeros from there on.
    """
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
