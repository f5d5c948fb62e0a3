"""Both passes of Mamba's selective scan. `model/kernels/selective_scan.py` has the same in plain torch.

One program carries some channels of one row through its chunks of tokens. Only each chunk's first state is stored.
`by_x` is the gradient of `x`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK, TILE = 16, 32  # of tokens, and of channels


@triton.jit
def _compose(earlier_decay, earlier_input, decay, later_input):
    return earlier_decay * decay, earlier_input * decay + later_input


@triton.jit
def _load(at, rows, exists, columns, WIDTH: tl.constexpr):
    places, has_place = rows[:, None] * WIDTH + columns[None, :], exists[:, None] & (columns[None, :] < WIDTH)
    return tl.load(at + places, has_place, 0.0).to(tl.float32)


@triton.jit
def _store(at, values, rows, exists, columns, WIDTH: tl.constexpr):
    places, has_place = rows[:, None] * WIDTH + columns[None, :], exists[:, None] & (columns[None, :] < WIDTH)
    tl.store(at + places, values.to(at.dtype.element_ty), has_place)


@triton.jit
def _states(first, steps, A, B, x):
    """Gives what each token adds, and the state after it, as tokens x channels x features."""
    added = (steps * x)[:, :, None] * B[:, None, :]
    decays, states = tl.associative_scan((tl.exp(steps[:, :, None] * A[None]), added), 0, _compose)
    return added, states + decays * first[None]


@triton.jit(do_not_specialize=["length"])
def _forward(
    B_at, C_at, x_at, steps_at, A_at, output_at, firsts_at, length,
    CHANNELS: tl.constexpr, FEATURES: tl.constexpr, CHUNK: tl.constexpr, TILE: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    order, features, chunks = tl.arange(0, CHUNK), tl.arange(0, WIDE), tl.cdiv(length, CHUNK)
    A = _load(A_at, channels, channels < CHANNELS, features, FEATURES)
    state = tl.zeros((TILE, WIDE), tl.float32)
    for chunk in range(chunks):
        tokens, exists = row * length + chunk * CHUNK + order, chunk * CHUNK + order < length
        _store(firsts_at, state, (row * chunks + chunk) * CHANNELS + channels, channels < CHANNELS, features, FEATURES)
        steps, x = _load(steps_at, tokens, exists, channels, CHANNELS), _load(x_at, tokens, exists, channels, CHANNELS)
        B, C = _load(B_at, tokens, exists, features, FEATURES), _load(C_at, tokens, exists, features, FEATURES)
        _, states = _states(state, steps, A, B, x)
        _store(output_at, tl.sum(states * C[:, None, :], 2), tokens, exists, channels, CHANNELS)
        state = tl.sum(tl.where(order[:, None, None] == CHUNK - 1, states, 0.0), 0)


@triton.jit(do_not_specialize=["length"])
def _backward(
    B_at, C_at, x_at, steps_at, A_at, firsts_at, by_output_at, by_B_at, by_C_at, by_x_at, by_steps_at, by_A_at, length,
    CHANNELS: tl.constexpr, FEATURES: tl.constexpr, CHUNK: tl.constexpr, TILE: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    row, channels = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    order, features, chunks = tl.arange(0, CHUNK), tl.arange(0, WIDE), tl.cdiv(length, CHUNK)
    A = _load(A_at, channels, channels < CHANNELS, features, FEATURES)
    by_next, by_A = tl.zeros((TILE, WIDE), tl.float32), tl.zeros((TILE, WIDE), tl.float32)
    for done in range(chunks):
        chunk = chunks - 1 - done
        tokens, exists = row * length + chunk * CHUNK + order, chunk * CHUNK + order < length
        first = _load(firsts_at, (row * chunks + chunk) * CHANNELS + channels, channels < CHANNELS, features, FEATURES)
        steps, x = _load(steps_at, tokens, exists, channels, CHANNELS), _load(x_at, tokens, exists, channels, CHANNELS)
        B, C = _load(B_at, tokens, exists, features, FEATURES), _load(C_at, tokens, exists, features, FEATURES)
        by_output = _load(by_output_at, tokens, exists, channels, CHANNELS)
        added, states = _states(first, steps, A, B, x)
        parts = tokens * tl.num_programs(1) + tl.program_id(1)  # B and C get a part from each tile of channels
        _store(by_C_at, tl.sum(states * by_output[:, :, None], 1), parts, exists, features, FEATURES)

        # A state's gradient decays backwards, by the next token's decay.
        next_steps = _load(steps_at, tokens + 1, chunk * CHUNK + order + 1 < length, channels, CHANNELS)
        terms = tl.exp(next_steps[:, :, None] * A[None]), by_output[:, :, None] * C[:, None, :]
        decays, by_states = tl.associative_scan(terms, 0, _compose, reverse=True)
        by_states += decays * by_next[None]
        by_next = tl.sum(tl.where(order[:, None, None] == 0, by_states, 0.0), 0)

        by_exponent, by_scaled_x = by_states * (states - added), tl.sum(by_states * B[:, None, :], 2)
        by_A += tl.sum(by_exponent * steps[:, :, None], 0)
        _store(by_B_at, tl.sum(by_states * (steps * x)[:, :, None], 1), parts, exists, features, FEATURES)
        _store(by_x_at, by_scaled_x * steps, tokens, exists, channels, CHANNELS)
        _store(by_steps_at, tl.sum(by_exponent * A[None], 2) + by_scaled_x * x, tokens, exists, channels, CHANNELS)
    _store(by_A_at, by_A, row * CHANNELS + channels, channels < CHANNELS, features, FEATURES)


def _launch(kernel, inputs: list[Tensor], *tensors: Tensor) -> None:
    (rows, length, channels), features = inputs[2].shape, inputs[4].shape[1]
    sizes = channels, features, CHUNK, TILE, triton.next_power_of_2(features)
    kernel[rows, triton.cdiv(channels, TILE)](*inputs, *tensors, length, *sizes, num_warps=8)


class SelectiveScan(torch.autograd.Function):
    """From B, C, x, the steps and A to the output."""

    @staticmethod
    def forward(ctx, *inputs: Tensor) -> Tensor:
        contiguous = [tensor.contiguous() for tensor in inputs]
        x, A = contiguous[2], contiguous[4]
        output, firsts = torch.empty_like(x), A.new_empty(len(x), triton.cdiv(x.shape[1], CHUNK), *A.shape)
        _launch(_forward, contiguous, output, firsts)
        ctx.save_for_backward(*contiguous, firsts)
        return output

    @staticmethod
    def backward(ctx, *gradients: Tensor) -> tuple[Tensor, ...]:
        *inputs, firsts = ctx.saved_tensors
        B, C, x, steps, A = inputs
        rows, length, channels = x.shape
        by_B, by_C = (A.new_empty(rows, length, triton.cdiv(channels, TILE), A.shape[1]) for _ in range(2))
        by_x, by_steps, by_A = torch.empty_like(x), torch.empty_like(steps), A.new_empty(rows, *A.shape)
        _launch(_backward, inputs, firsts, gradients[0].contiguous(), by_B, by_C, by_x, by_steps, by_A)
        return by_B.sum(2).to(B.dtype), by_C.sum(2).to(C.dtype), by_x, by_steps, by_A.sum(0)
