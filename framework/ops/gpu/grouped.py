"""Matrix products over groups of rows, whose bounds stay on the device. `model/kernels/grouped.py` defines them."""

import triton
import triton.language as tl
from torch import Tensor

from framework.ops.gpu import ARCH


@triton.jit(do_not_specialize=["groups"])
def _product(
    rows_at,
    weights_at,
    ends_at,
    result_at,
    groups,
    group_stride,
    in_stride,
    out_stride,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    ROW_TILE: tl.constexpr,
    IN_TILE: tl.constexpr,
    OUT_TILE: tl.constexpr,
):
    """One program makes one tile of the result. No tile spans two groups, and spare programs do nothing."""
    across = tl.cdiv(OUTPUTS, OUT_TILE)
    tile, outputs = tl.program_id(0) // across, tl.program_id(0) % across * OUT_TILE + tl.arange(0, OUT_TILE)
    each = tl.arange(0, GROUPS)
    ends = tl.load(ends_at + each, each < groups, 0)
    starts = tl.load(ends_at + each - 1, (each > 0) & (each < groups), 0)
    tiles = tl.cdiv(ends - starts, ROW_TILE)
    tiles_so_far = tl.cumsum(tiles, 0)
    group = tl.sum((tiles_so_far <= tile).to(tl.int32), 0)
    if group < groups:
        first = tl.sum(tl.where(each == group, starts + (tile - tiles_so_far + tiles) * ROW_TILE, 0), 0)
        rows = (first + tl.arange(0, ROW_TILE)).to(tl.int64)
        has_row, has_output = rows[:, None] < tl.load(ends_at + group), outputs[None, :] < OUTPUTS
        inputs = tl.arange(0, IN_TILE)
        left_at = rows_at + rows[:, None] * INPUTS + inputs[None, :]
        right_at = weights_at + group.to(tl.int64) * group_stride
        right_at += inputs[:, None] * in_stride + outputs[None, :] * out_stride
        total = tl.zeros((ROW_TILE, OUT_TILE), tl.float32)
        for start in range(0, INPUTS, IN_TILE):
            left = tl.load(left_at, has_row & (inputs[None, :] < INPUTS - start), 0.0)
            right = tl.load(right_at, has_output & (inputs[:, None] < INPUTS - start), 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
            left_at += IN_TILE
            right_at += IN_TILE * in_stride
        places = result_at + rows[:, None] * OUTPUTS + outputs[None, :]
        tl.store(places, total.to(result_at.dtype.element_ty), has_row & has_output)


def product(rows: Tensor, weights: Tensor, ends: Tensor, result: Tensor) -> None:
    groups, inputs, outputs = weights.shape
    row_tile, in_tile, out_tile = _tile(128, rows), _tile(inputs, rows, 64), _tile(outputs, rows)
    most_tiles = triton.cdiv(len(rows), row_tile) + groups
    _product[(most_tiles * triton.cdiv(outputs, out_tile),)](
        *(rows, weights, ends, result, groups, *weights.stride()),
        *(inputs, outputs, triton.next_power_of_2(groups), row_tile, in_tile, out_tile),
        num_warps=8 if out_tile == 128 else 4,
        num_stages=3,
        arch=ARCH,
    )


@triton.jit
def _outer(
    left_at,
    right_at,
    ends_at,
    result_at,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    ROW_TILE: tl.constexpr,
    LEFT_TILE: tl.constexpr,
    RIGHT_TILE: tl.constexpr,
):
    """One program sums one tile of one group's outer products."""
    group = tl.program_id(2)
    lefts = tl.program_id(1) * LEFT_TILE + tl.arange(0, LEFT_TILE)
    rights = tl.program_id(0) * RIGHT_TILE + tl.arange(0, RIGHT_TILE)
    first, end = tl.load(ends_at + group - 1, group > 0, 0), tl.load(ends_at + group)
    total = tl.zeros((LEFT_TILE, RIGHT_TILE), tl.float32)
    for start in range(first, end, ROW_TILE):
        rows = (start + tl.arange(0, ROW_TILE)).to(tl.int64)[:, None]
        left = tl.load(left_at + rows * LEFT + lefts[None, :], (rows < end) & (lefts[None, :] < LEFT), 0.0)
        right = tl.load(right_at + rows * RIGHT + rights[None, :], (rows < end) & (rights[None, :] < RIGHT), 0.0)
        total = tl.dot(tl.trans(left), right, total, input_precision="ieee")
    places = result_at + group.to(tl.int64) * LEFT * RIGHT + lefts[:, None] * RIGHT + rights[None, :]
    tl.store(places, total.to(result_at.dtype.element_ty), (lefts[:, None] < LEFT) & (rights[None, :] < RIGHT))


def outer(left: Tensor, right: Tensor, ends: Tensor, result: Tensor) -> None:
    groups, lefts, rights = result.shape
    left_tile, right_tile = _tile(lefts, left), _tile(rights, left)
    _outer[triton.cdiv(rights, right_tile), triton.cdiv(lefts, left_tile), groups](
        *(left, right, ends, result, lefts, rights, _tile(64, left, 64), left_tile, right_tile),
        num_warps=8 if left_tile == right_tile == 128 else 4,
        num_stages=3,
        arch=ARCH,
    )


def _tile(size: int, like: Tensor, most: int = 128) -> int:
    """A tile's side. Those of fp32 are half as long, so that all fit the 99 KiB of shared memory of consumer cards."""
    return max(min(triton.next_power_of_2(size), most * 2 // like.itemsize), 16)
