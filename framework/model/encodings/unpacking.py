"""The steps that decoders share. Each is only indexing and arithmetic, so Inductor fuses it into its reader."""

import torch
from torch import Tensor


def blocks_in(length: int, block: int) -> int:
    """Counts the blocks that cover a length. The last may be partly filled."""
    return -(-length // block)


def covering(blocks: Tensor, block: int, start: int, stop: int, dim: int = -1) -> Tensor:
    """Of a tensor with one entry for each block, returns the entries that cover positions `start` to `stop`."""
    first = start // block
    return blocks.narrow(dim, first, blocks_in(stop, block) - first)


def spread(blocks: Tensor, block: int, start: int, stop: int, dim: int = -1) -> Tensor:
    """Gives each of the positions `start` to `stop` the entry of its block. `dim` is negative."""
    needed = covering(blocks, block, start, stop, dim).unsqueeze(dim)
    sizes = list(needed.shape)
    sizes[dim] = block
    return needed.expand(sizes).flatten(dim - 1, dim).narrow(dim, start % block, stop - start)


def nibbles(packed: Tensor, start: int, stop: int, high_first: bool = False) -> Tensor:
    """Returns the four-bit codes `start` to `stop` along the last dimension, where each byte holds two."""
    low_first = torch.arange(2, dtype=torch.uint8, device=packed.device) * 4
    shifts = 4 - low_first if high_first else low_first
    pairs = (covering(packed, 2, start, stop).unsqueeze(-1) >> shifts) & 15
    return pairs.flatten(-2).narrow(-1, start % 2, stop - start)
