"""Both passes of chunked linear attention. `model/kernels/linear_attention.py` has the same in plain torch.

One program works on one chunk of one head, and `scan.py` joins the chunks:

    forward     _prepare -> scan -> _read
    backward    _unread -> scan in reverse -> _query_gradient -> _other_gradients

Inputs and their gradients are rows x tokens x heads x features. What passes between the kernels is rows x chunks x
heads x tokens x features. `by_x` is the gradient of `x`. Without `beta` there is no delta rule, and nothing to solve.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from framework.ops.gpu import ARCH
from framework.ops.gpu.scan import scan

CHUNK = tl.constexpr(64)
_LEVELS = tl.constexpr(6)  # the logarithm of that


@triton.jit
def _locate(length, HEADS: tl.constexpr):
    """Gives the program's head, its number among all chunks' heads, its tokens among all rows', and which exist."""
    number = tl.program_id(0).to(tl.int64)
    chunk, chunks = number // HEADS, tl.cdiv(length, CHUNK)
    positions = chunk % chunks * CHUNK + tl.arange(0, CHUNK)
    return number % HEADS, number, chunk // chunks * length + positions, positions < length


@triton.jit
def _by_token(at, tokens, exists, head, first, HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    features = first + tl.arange(0, TILE)[None, :]
    return at + (tokens[:, None] * HEADS + head) * WIDTH + features, exists[:, None] & (features < WIDTH)


@triton.jit
def _by_chunk(at, number, first, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, TILE: tl.constexpr):
    rows, features = tl.arange(0, ROWS)[:, None], first + tl.arange(0, TILE)[None, :]
    return at + number * HEIGHT * WIDTH + (rows * WIDTH + features), (rows < HEIGHT) & (features < WIDTH)


@triton.jit
def _load(place):
    return tl.load(place[0], place[1], 0.0)


@triton.jit
def _store(place, values):
    tl.store(place[0], values.to(place[0].dtype.element_ty), place[1])


@triton.jit
def _decays(g_at, documents_at, tokens, exists, head, HEADS: tl.constexpr):
    """The share of a state left between two tokens, from the chunk's start, to its end, and over all of it."""
    g = tl.load(g_at + tokens * HEADS + head, exists, 0.0)
    total, whole, order = tl.cumsum(g, 0), tl.sum(g, 0), tl.arange(0, CHUNK)
    documents = tl.load(documents_at + tokens, exists, 0)
    # That of the token before is wrong for a row's first chunk, but its state is zero.
    entering, leaving = tl.load(documents_at + tl.maximum(tl.min(tokens, 0) - 1, 0)), tl.max(documents, 0)
    reaches = (documents[:, None] == documents[None, :]) & (order[:, None] >= order[None, :])
    between = tl.exp(tl.where(reaches, total[:, None] - total[None, :], float("-inf")))
    from_start = tl.where(documents == entering, tl.exp(total), 0.0)
    to_end = tl.where(documents == leaving, tl.exp(whole - total), 0.0)
    return between, from_start, to_end, tl.where(leaving == entering, tl.exp(whole), 0.0)


@triton.jit
def _unit_lower_inverse(matrix):
    """Inverts blocks of 2 on the diagonal, and then joins neighbours. A power series would overflow for like keys."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    lower = tl.where(rows > columns, matrix, 0.0)
    inverse = tl.where(rows == columns, 1.0, 0.0) - tl.where((rows ^ columns) == 1, lower, 0.0)
    for level in range(1, _LEVELS):
        joining = tl.where(((rows ^ columns) >> level) == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, joining, input_precision="tf32"), inverse, input_precision="tf32")
    return inverse


@triton.jit(do_not_specialize=["length"])
def _prepare(
    key_at, value_at, beta_at, solver_at, readers_at, writers_at, values_at, over_chunk_at,
    g_at, documents_at, length,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    KEY_TILE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Makes the scan's inputs."""
    head, number, tokens, exists = _locate(length, HEADS)
    between, from_start, to_end, over_chunk = _decays(g_at, documents_at, tokens, exists, head, HEADS)
    key = _load(_by_token(key_at, tokens, exists, head // (HEADS // KEY_HEADS), 0, KEY_HEADS, KEYS, KEY_TILE))
    _store(_by_chunk(writers_at, number, 0, CHUNK, KEYS, CHUNK, KEY_TILE), key * to_end[:, None])
    tl.store(over_chunk_at + number, over_chunk)
    if beta_at is not None:
        beta = tl.load(beta_at + tokens * HEADS + head, exists, 0.0)
        solver = _unit_lower_inverse(tl.dot(key, tl.trans(key)) * between * beta[:, None]).to(key.dtype)
        _store(_by_chunk(solver_at, number, 0, CHUNK, CHUNK, CHUNK, CHUNK), solver)
        readers = tl.dot(solver, (key * (-beta * from_start)[:, None]).to(key.dtype))
        _store(_by_chunk(readers_at, number, 0, CHUNK, KEYS, CHUNK, KEY_TILE), readers)
    for first in tl.static_range(0, VALUES, TILE):
        values = _load(_by_token(value_at, tokens, exists, head, first, HEADS, VALUES, TILE))
        if beta_at is not None:
            values = tl.dot(solver, (values * beta[:, None]).to(key.dtype))
        _store(_by_chunk(values_at, number, first, CHUNK, VALUES, CHUNK, TILE), values)


@triton.jit(do_not_specialize=["length"])
def _read(
    query_at, key_at, states_at, written_at, output_at,
    g_at, documents_at, length,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    KEY_TILE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Makes the output, from the chunk's first state and from what its own tokens have written."""
    head, number, tokens, exists = _locate(length, HEADS)
    between, from_start, _, _ = _decays(g_at, documents_at, tokens, exists, head, HEADS)
    key_head = head // (HEADS // KEY_HEADS)
    query = _load(_by_token(query_at, tokens, exists, key_head, 0, KEY_HEADS, KEYS, KEY_TILE))
    key = _load(_by_token(key_at, tokens, exists, key_head, 0, KEY_HEADS, KEYS, KEY_TILE))
    scores = (tl.dot(query, tl.trans(key)) * between).to(key.dtype)
    for first in tl.static_range(0, VALUES, TILE):
        state = _load(_by_chunk(states_at, number, first, KEYS, VALUES, KEY_TILE, TILE))
        written = _load(_by_chunk(written_at, number, first, CHUNK, VALUES, CHUNK, TILE))
        output = tl.dot(query, state) * from_start[:, None] + tl.dot(scores, written)
        _store(_by_token(output_at, tokens, exists, head, first, HEADS, VALUES, TILE), output)


@triton.jit(do_not_specialize=["length"])
def _unread(
    query_at, key_at, by_output_at, by_states_at, by_written_at,
    g_at, documents_at, length,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    KEY_TILE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Takes the output's gradient back to the scan's results."""
    head, number, tokens, exists = _locate(length, HEADS)
    between, from_start, _, _ = _decays(g_at, documents_at, tokens, exists, head, HEADS)
    key_head = head // (HEADS // KEY_HEADS)
    query = _load(_by_token(query_at, tokens, exists, key_head, 0, KEY_HEADS, KEYS, KEY_TILE))
    key = _load(_by_token(key_at, tokens, exists, key_head, 0, KEY_HEADS, KEYS, KEY_TILE))
    scores = (tl.dot(query, tl.trans(key)) * between).to(key.dtype)
    for first in tl.static_range(0, VALUES, TILE):
        by_output = _load(_by_token(by_output_at, tokens, exists, head, first, HEADS, VALUES, TILE))
        by_state = tl.dot(tl.trans(query), (by_output * from_start[:, None]).to(key.dtype))
        _store(_by_chunk(by_states_at, number, first, KEYS, VALUES, KEY_TILE, TILE), by_state)
        _store(_by_chunk(by_written_at, number, first, CHUNK, VALUES, CHUNK, TILE), tl.dot(tl.trans(scores), by_output))


@triton.jit(do_not_specialize=["length"])
def _query_gradient(
    query_at, key_at, states_at, written_at, by_output_at, by_query_at, by_key_at, by_g_at,
    g_at, documents_at, length,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    KEY_TILE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Also starts the gradients of the key and of g's running total, with what comes through `_read`."""
    head, number, tokens, exists = _locate(length, HEADS)
    by_query, by_scores = tl.zeros((CHUNK, KEY_TILE), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for first in range(0, VALUES, TILE):
        by_output = _load(_by_token(by_output_at, tokens, exists, head, first, HEADS, VALUES, TILE))
        state = _load(_by_chunk(states_at, number, first, KEYS, VALUES, KEY_TILE, TILE))
        written = _load(_by_chunk(written_at, number, first, CHUNK, VALUES, CHUNK, TILE))
        by_query = tl.dot(by_output, tl.trans(state), by_query)
        by_scores = tl.dot(by_output, tl.trans(written), by_scores)
    between, from_start, _, _ = _decays(g_at, documents_at, tokens, exists, head, HEADS)
    key_head = head // (HEADS // KEY_HEADS)
    query = _load(_by_token(query_at, tokens, exists, key_head, 0, KEY_HEADS, KEYS, KEY_TILE))
    key = _load(_by_token(key_at, tokens, exists, key_head, 0, KEY_HEADS, KEYS, KEY_TILE))
    by_products = (by_scores * between).to(key.dtype)
    by_query = tl.dot(by_products, key, by_query * from_start[:, None])
    _store(_by_token(by_query_at, tokens, exists, head, 0, HEADS, KEYS, KEY_TILE), by_query)
    by_total = tl.sum(by_query * query, 1)
    by_key = tl.dot(tl.trans(by_products), query)
    _store(_by_token(by_key_at, tokens, exists, head, 0, HEADS, KEYS, KEY_TILE), by_key)
    tl.store(by_g_at + tokens * HEADS + head, by_total - tl.sum(by_key * key, 1), exists)


@triton.jit(do_not_specialize=["length"])
def _other_gradients(
    key_at, value_at, beta_at, solver_at, states_at, written_at, by_next_states_at, by_written_at,
    by_key_at, by_value_at, by_g_at, by_beta_at,
    g_at, documents_at, length,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    KEY_TILE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Adds what comes through the scan and through `_prepare`."""
    head, number, tokens, exists = _locate(length, HEADS)
    by_writers, by_over_chunk = tl.zeros((CHUNK, KEY_TILE), tl.float32), 0.0
    if beta_at is not None:
        beta = tl.load(beta_at + tokens * HEADS + head, exists, 0.0)
        solver = _load(_by_chunk(solver_at, number, 0, CHUNK, CHUNK, CHUNK, CHUNK))
        by_predictor, by_overlaps = tl.zeros((CHUNK, KEY_TILE), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
        by_beta = tl.zeros((CHUNK,), tl.float32)
    for first in range(0, VALUES, TILE):
        state = _load(_by_chunk(states_at, number, first, KEYS, VALUES, KEY_TILE, TILE))
        by_next_state = _load(_by_chunk(by_next_states_at, number, first, KEYS, VALUES, KEY_TILE, TILE))
        written = _load(_by_chunk(written_at, number, first, CHUNK, VALUES, CHUNK, TILE))
        by_value = _load(_by_chunk(by_written_at, number, first, CHUNK, VALUES, CHUNK, TILE))
        by_writers = tl.dot(written, tl.trans(by_next_state), by_writers)
        by_over_chunk += tl.sum(by_next_state.to(tl.float32) * state)
        if beta_at is not None:
            by_error = tl.dot(tl.trans(solver), by_value)  # of the right side of the triangular system
            value = _load(_by_token(value_at, tokens, exists, head, first, HEADS, VALUES, TILE))
            by_beta += tl.sum(by_error * value, 1)
            by_predictor = tl.dot(by_error.to(state.dtype), tl.trans(state), by_predictor)
            by_overlaps = tl.dot(by_error.to(state.dtype), tl.trans(written), by_overlaps)
            by_value = (by_error * beta[:, None]).to(state.dtype)
        _store(_by_token(by_value_at, tokens, exists, head, first, HEADS, VALUES, TILE), by_value)

    between, from_start, to_end, over_chunk = _decays(g_at, documents_at, tokens, exists, head, HEADS)
    key = _load(_by_token(key_at, tokens, exists, head // (HEADS // KEY_HEADS), 0, KEY_HEADS, KEYS, KEY_TILE))
    by_key = by_writers * to_end[:, None]
    by_total = -tl.sum(by_key * key, 1)
    by_whole = by_over_chunk * over_chunk - tl.sum(by_total, 0)
    if beta_at is not None:
        order = tl.arange(0, CHUNK)
        by_products = tl.where(order[:, None] > order[None, :], -by_overlaps * between, 0.0).to(key.dtype)
        as_later = tl.dot(by_products, key, -by_predictor * from_start[:, None])
        along_key = tl.sum(as_later * key, 1)
        tl.store(by_beta_at + tokens * HEADS + head, by_beta + along_key, exists)
        by_key += as_later * beta[:, None]
        as_earlier = tl.dot(tl.trans(by_products), (key * beta[:, None]).to(key.dtype))
        by_total += along_key * beta - tl.sum(as_earlier * key, 1)
        by_key += as_earlier
    key_place = _by_token(by_key_at, tokens, exists, head, 0, HEADS, KEYS, KEY_TILE)
    by_key += _load(key_place)
    by_total += tl.load(by_g_at + tokens * HEADS + head, exists, 0.0)
    by_g = tl.sum(by_total, 0) - tl.cumsum(by_total, 0) + by_total + by_whole
    tl.debug_barrier()  # another thread may read a place that this one overwrites
    _store(key_place, by_key)
    tl.store(by_g_at + tokens * HEADS + head, by_g, exists)


def _launch(kernel: Any, inputs: list[Tensor], documents: Tensor, *tensors: Tensor | None) -> None:
    _query, key, value, g = inputs[:4]
    rows, length, heads, values = value.shape
    key_heads, keys = key.shape[2:]
    sizes = heads, key_heads, keys, values, max(triton.next_power_of_2(keys), 16), 32
    programs = rows * triton.cdiv(length, CHUNK.value) * heads
    kernel[(programs,)](*tensors, g, documents, length, *sizes, num_warps=4, num_stages=2, arch=ARCH)


def forward(inputs: list[Tensor], documents: Tensor) -> list[Tensor]:
    """From the query, key, value, g and any beta, gives the output and then what `backward` needs."""
    query, key, value, g, *beta = inputs
    (rows, length, heads, width), keys = value.shape, key.shape[-1]
    chunks = rows, triton.cdiv(length, CHUNK.value), heads

    def by_chunk(features: int) -> Tensor:
        return value.new_empty(*chunks, CHUNK.value, features)

    writers, values, over_chunk = by_chunk(keys), by_chunk(width), g.new_empty(chunks)
    solving = [by_chunk(CHUNK.value), by_chunk(keys)] if beta else []
    gate, solver, readers = (*beta, *solving) if beta else (None, None, None)
    _launch(_prepare, inputs, documents, key, value, gate, solver, readers, writers, values, over_chunk)
    states, written = scan(readers, writers, values, over_chunk, None, keys, reverse=False)
    output = value.new_empty(value.shape)
    _launch(_read, inputs, documents, query, key, states, written, output)
    return [output, states, written, writers, over_chunk, *solving]


def backward(inputs: list[Tensor], documents: Tensor, saved: list[Tensor], by_output: Tensor) -> list[Tensor]:
    """Gives the inputs' gradients. Those of the query and the key have a part for each of the value's heads."""
    query, key, value, g, *beta = inputs
    states, written, writers, over_chunk, *solving = saved
    gate, solver, readers = (*beta, *solving) if beta else (None, None, None)
    by_states, by_written = states.new_empty(states.shape), written.new_empty(written.shape)
    _launch(_unread, inputs, documents, query, key, by_output, by_states, by_written)
    by_states, by_written = scan(writers, readers, by_written, over_chunk, by_states, key.shape[-1], reverse=True)

    by_query, by_key = (key.new_empty(*g.shape, key.shape[-1]) for _ in range(2))
    by_value, by_g, by_beta = value.new_empty(value.shape), g.new_empty(g.shape), g.new_empty(g.shape)
    _launch(_query_gradient, inputs, documents, query, key, states, written, by_output, by_query, by_key, by_g)
    known = key, value, gate, solver, states, written, by_states, by_written
    _launch(_other_gradients, inputs, documents, *known, by_key, by_value, by_g, by_beta)
    return [by_query, by_key, by_value, by_g, by_beta][: len(inputs)]
