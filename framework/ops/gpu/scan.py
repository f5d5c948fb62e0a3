"""The one sequential part of chunked linear attention, which carries each head's state from chunk to chunk.

    results = values + readers @ state
    state   = decays * state + writers.T @ results + additions

The state is keys x values, and starts at zero. The backward pass is the same recurrence in reverse, with the roles of
readers and writers exchanged.
"""

import triton
import triton.language as tl
from torch import Tensor

from framework.ops.gpu import ARCH


@triton.jit(do_not_specialize=["chunks"])
def _scan(
    readers_at,
    writers_at,
    values_at,
    decays_at,
    additions_at,
    states_at,
    results_at,
    chunks,
    HEADS: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    REVERSE: tl.constexpr,
):
    """One program carries some columns of one head's state through a row's chunks, in fp32."""
    row, head = tl.program_id(0).to(tl.int64) // HEADS, tl.program_id(0) % HEADS
    tokens, keys = tl.arange(0, CHUNK), tl.arange(0, KEY_TILE)
    columns = tl.program_id(1) * VALUE_TILE + tl.arange(0, VALUE_TILE)
    in_keys, has_key = tokens[:, None] * KEYS + keys[None, :], keys[None, :] < KEYS
    in_values, has_value = tokens[:, None] * VALUES + columns[None, :], columns[None, :] < VALUES
    in_state, has_state = keys[:, None] * VALUES + columns[None, :], (keys[:, None] < KEYS) & has_value
    dtype = states_at.dtype.element_ty
    state = tl.zeros((KEY_TILE, VALUE_TILE), tl.float32)
    for step in range(chunks):
        chunk = (row * chunks + (chunks - 1 - step if REVERSE else step)) * HEADS + head
        results = tl.load(values_at + chunk * CHUNK * VALUES + in_values, has_value, 0.0)
        rounded = state.to(dtype)
        tl.store(states_at + chunk * KEYS * VALUES + in_state, rounded, has_state)
        if readers_at is not None:
            readers = tl.load(readers_at + chunk * CHUNK * KEYS + in_keys, has_key, 0.0)
            results = (tl.dot(readers, rounded) + results.to(tl.float32)).to(dtype)
        tl.store(results_at + chunk * CHUNK * VALUES + in_values, results, has_value)
        state = state * tl.load(decays_at + chunk)
        if writers_at is not None:
            writers = tl.load(writers_at + chunk * CHUNK * KEYS + in_keys, has_key, 0.0)
            state += tl.dot(tl.trans(writers), results)
        if additions_at is not None:
            state += tl.load(additions_at + chunk * KEYS * VALUES + in_state, has_state, 0.0).to(tl.float32)


def scan(
    readers: Tensor | None,
    writers: Tensor | None,
    values: Tensor,
    decays: Tensor,
    additions: Tensor | None,
    keys: int,
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the state that each chunk found, and the results.

    Tensors are rows x chunks x heads x tokens x features, and `decays` lacks the last two. None stands for zeros.
    """
    rows, chunks, heads, chunk, width = values.shape
    states, results = values.new_empty(rows, chunks, heads, keys, width), values.new_empty(values.shape)
    key_tile, value_tile = max(triton.next_power_of_2(keys), 16), 32
    _scan[rows * heads, triton.cdiv(width, value_tile)](
        *(readers, writers, values, decays, additions, states, results),
        *(chunks, heads, chunk, keys, width, key_tile, value_tile, reverse),
        num_warps=4,
        num_stages=2,
        arch=ARCH,
    )
    return states, results
