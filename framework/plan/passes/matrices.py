"""The sizes of Muon's work. It updates each matrix as a whole, so neither ranks nor lanes may cut one."""

import math
from collections.abc import Sequence

from framework.sizes import round_up

Shape = tuple[int, ...]

PIECE = 1 << 23  # the elements that an elementwise pass takes at once
_PIECE_BYTES = 12  # for each of those: three buffers, of at most fp32
_ALIGNMENT = 512  # of scratch buffers, in bytes. It is the allocator's, so matmuls get the kernels that torch's would


def deal(sizes: Sequence[int], hands: int) -> list[list[int]]:
    """Deals items out so that the hands' totals are about even, and returns the indices in each hand, in order."""
    dealt: list[list[int]] = [[] for _ in range(hands)]
    totals = [0] * hands
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        emptiest = totals.index(min(totals))
        dealt[emptiest].append(index)
        totals[emptiest] += sizes[index]
    return [sorted(hand) for hand in dealt]


def newton_schulz_flops(shape: Shape, steps: int) -> int:
    """Returns the arithmetic of orthogonalising a matrix. Each step has three matmuls."""
    short, long = sorted(shape)
    return steps * (4 * short * short * long + 2 * short**3)


def aligned(size: int) -> int:
    """Returns the bytes that a buffer of this size takes in the scratch memory."""
    return round_up(size, _ALIGNMENT)


def scratch_bytes(shape: Shape) -> int:
    """Returns the device memory that updating a matrix takes.

    That is its direction in bf16. Beside it lie in turn the pieces of its state, and Newton-Schulz's products.
    """
    count = math.prod(shape)
    direction, gram = aligned(2 * count), aligned(2 * min(shape) ** 2)
    pieces = _PIECE_BYTES * aligned(min(count, PIECE))
    return direction + max(pieces, direction + 2 * gram)
