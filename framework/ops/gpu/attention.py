"""Flash attention with a soft cap, or with heads too wide for torch's kernel.

Tokens lie in one sequence, as tokens x heads x features. Query `i` sees the keys from `firsts[i]` to `i`, and key `j`
is seen by the queries from `j` to `lasts[j]`. Both bounds never fall, and so say which tiles a program can skip.
"""

import triton
import triton.language as tl
from torch import Tensor

from framework.ops.gpu import ARCH


@triton.jit
def _places(at, tokens, head, count, HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    features = tl.arange(0, TILE)[None, :]
    places = at + (tokens[:, None].to(tl.int64) * HEADS + head) * WIDTH + features
    return places, (tokens[:, None] < count) & (features < WIDTH)


@triton.jit
def _load(at, tokens, head, count, HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    places, exists = _places(at, tokens, head, count, HEADS, WIDTH, TILE)
    return tl.load(places, exists, 0.0)


@triton.jit
def _store(at, values, tokens, head, count, HEADS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    places, exists = _places(at, tokens, head, count, HEADS, WIDTH, TILE)
    tl.store(places, values.to(at.dtype.element_ty), exists)


@triton.jit
def _scores(left, right, scale, CAP: tl.constexpr):
    """The scores, and their derivative by the plain products."""
    scores = tl.dot(left, tl.trans(right)) * scale
    slope = tl.full(scores.shape, 1.0, tl.float32) * scale
    if CAP > 0:
        tanh = 1 - 2 / (tl.exp(scores * (2 / CAP)) + 1)
        scores, slope = tanh * CAP, slope * (1 - tanh * tanh)
    return scores, slope


@triton.jit(do_not_specialize=["count"])
def _forward(
    query_at,
    key_at,
    value_at,
    firsts_at,
    output_at,
    normalizer_at,
    count,
    scale,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
):
    start, head = tl.program_id(0) * OWN, tl.program_id(1)
    queries, key_head = start + tl.arange(0, OWN), head // (HEADS // KEY_HEADS)
    query = _load(query_at, queries, head, count, HEADS, WIDTH, TILE)
    firsts = tl.load(firsts_at + queries, queries < count, 0)
    most, total = tl.full((OWN,), -1e30, tl.float32), tl.zeros((OWN,), tl.float32)
    output = tl.zeros((OWN, TILE), tl.float32)
    for first in range(tl.load(firsts_at + start), tl.minimum(start + OWN, count), OTHER):
        keys = first + tl.arange(0, OTHER)
        scores, _ = _scores(query, _load(key_at, keys, key_head, count, KEY_HEADS, WIDTH, TILE), scale, CAP)
        seen = (keys[None, :] >= firsts[:, None]) & (keys[None, :] <= queries[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        new_most = tl.maximum(most, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_most[:, None]), tl.exp(most - new_most)
        value = _load(value_at, keys, key_head, count, KEY_HEADS, WIDTH, TILE)
        output = tl.dot(weights.to(value.dtype), value, output * shrink[:, None])
        most, total = new_most, total * shrink + tl.sum(weights, 1)
    _store(output_at, output / total[:, None], queries, head, count, HEADS, WIDTH, TILE)
    tl.store(normalizer_at + head.to(tl.int64) * count + queries, most + tl.log(total), queries < count)


@triton.jit(do_not_specialize=["count"])
def _query_gradient(
    query_at,
    key_at,
    value_at,
    incoming_at,
    normalizer_at,
    mean_at,
    firsts_at,
    result_at,
    count,
    scale,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
):
    start, head = tl.program_id(0) * OWN, tl.program_id(1)
    queries, key_head = start + tl.arange(0, OWN), head // (HEADS // KEY_HEADS)
    query = _load(query_at, queries, head, count, HEADS, WIDTH, TILE)
    incoming = _load(incoming_at, queries, head, count, HEADS, WIDTH, TILE)
    firsts = tl.load(firsts_at + queries, queries < count, 0)
    normalizer = tl.load(normalizer_at + head.to(tl.int64) * count + queries, queries < count, 0.0)
    mean = tl.load(mean_at + head.to(tl.int64) * count + queries, queries < count, 0.0)
    result = tl.zeros((OWN, TILE), tl.float32)
    for first in range(tl.load(firsts_at + start), tl.minimum(start + OWN, count), OTHER):
        keys = first + tl.arange(0, OTHER)
        key = _load(key_at, keys, key_head, count, KEY_HEADS, WIDTH, TILE)
        value = _load(value_at, keys, key_head, count, KEY_HEADS, WIDTH, TILE)
        scores, slope = _scores(query, key, scale, CAP)
        seen = (keys[None, :] >= firsts[:, None]) & (keys[None, :] <= queries[:, None])
        weights = tl.where(seen, tl.exp(scores - normalizer[:, None]), 0.0)
        by_product = weights * (tl.dot(incoming, tl.trans(value)) - mean[:, None]) * slope
        result = tl.dot(by_product.to(key.dtype), key, result)
    _store(result_at, result, queries, head, count, HEADS, WIDTH, TILE)


@triton.jit(do_not_specialize=["count"])
def _key_gradients(
    query_at,
    key_at,
    value_at,
    incoming_at,
    normalizer_at,
    mean_at,
    lasts_at,
    by_key_at,
    by_value_at,
    count,
    scale,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
):
    start, key_head = tl.program_id(0) * OWN, tl.program_id(1)
    keys = start + tl.arange(0, OWN)
    key = _load(key_at, keys, key_head, count, KEY_HEADS, WIDTH, TILE)
    value = _load(value_at, keys, key_head, count, KEY_HEADS, WIDTH, TILE)
    lasts = tl.load(lasts_at + keys, keys < count, -1)
    by_key, by_value = tl.zeros((OWN, TILE), tl.float32), tl.zeros((OWN, TILE), tl.float32)
    for member in range(HEADS // KEY_HEADS):
        head = key_head * (HEADS // KEY_HEADS) + member
        for first in range(start, tl.max(lasts, 0) + 1, OTHER):
            queries = first + tl.arange(0, OTHER)
            query = _load(query_at, queries, head, count, HEADS, WIDTH, TILE)
            incoming = _load(incoming_at, queries, head, count, HEADS, WIDTH, TILE)
            normalizer = tl.load(normalizer_at + head.to(tl.int64) * count + queries, queries < count, 0.0)
            mean = tl.load(mean_at + head.to(tl.int64) * count + queries, queries < count, 0.0)
            scores, slope = _scores(key, query, scale, CAP)
            seen = (queries[None, :] >= keys[:, None]) & (queries[None, :] <= lasts[:, None])
            weights = tl.where(seen, tl.exp(scores - normalizer[None, :]), 0.0)
            by_value = tl.dot(weights.to(incoming.dtype), incoming, by_value)
            by_product = weights * (tl.dot(value, tl.trans(incoming)) - mean[None, :]) * slope
            by_key = tl.dot(by_product.to(query.dtype), query, by_key)
    _store(by_key_at, by_key, keys, key_head, count, KEY_HEADS, WIDTH, TILE)
    _store(by_value_at, by_value, keys, key_head, count, KEY_HEADS, WIDTH, TILE)


def _launch(kernel, heads: int, tensors: list[Tensor], scale: float, cap: float) -> None:
    """The tensors begin with the query and the key. Tiles fit the 99 KiB of shared memory of consumer cards."""
    query, key = tensors[:2]
    count, query_heads, width = query.shape
    tile = max(triton.next_power_of_2(width), 16)
    own, other = (64, 64) if tile <= 64 else (64, 32) if tile <= 128 else (32, 32) if tile <= 256 else (16, 16)
    if kernel is _forward and tile >= 256:
        own *= 2
    kernel[triton.cdiv(count, own), heads](
        *(*tensors, count, scale, cap, query_heads, key.shape[1], width, tile, own, other),
        num_warps=4 if tile <= 128 or kernel is _forward else 8,
        num_stages=2 if tile <= 128 or kernel is _forward else 1,
        arch=ARCH,
    )


def forward(inputs: list[Tensor], firsts: Tensor, scale: float, cap: float, results: list[Tensor]) -> None:
    """From the query, key and value to the output and each softmax's log-normalizer."""
    _launch(_forward, inputs[0].shape[1], [*inputs, firsts, *results], scale, cap)


def backward(
    inputs: list[Tensor], firsts: Tensor, lasts: Tensor, scale: float, cap: float, results: list[Tensor]
) -> None:
    """From those three, the output's gradient, the log-normalizers, and each query's output times its gradient."""
    _launch(_query_gradient, inputs[0].shape[1], [*inputs, firsts, results[0]], scale, cap)
    _launch(_key_gradients, inputs[1].shape[1], [*inputs, lasts, *results[1:]], scale, cap)
