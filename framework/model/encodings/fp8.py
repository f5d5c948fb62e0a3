"""Block-wise FP8, as DeepSeek and Qwen publish it: eight-bit floats (E4M3), of which each tile shares a scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from framework.model.encodings.matrices import MatrixEncoding, Section
from framework.model.encodings.unpacking import blocks_in, spread


@dataclass(frozen=True)
class BlockFp8(MatrixEncoding):
    """The sections are the codes and each tile's scale (`weight_scale_inv`). Tiles at the edges may be partial."""

    block: tuple[int, int] = (128, 128)
    scale_dtype: torch.dtype = torch.float32

    @property
    def name(self) -> str:
        return "fp8"

    @property
    def sections(self) -> tuple[Section, ...]:
        tiles = (blocks_in(self.rows, self.block[0]), blocks_in(self.columns, self.block[1]))
        return Section((self.rows, self.columns), torch.int8), Section(tiles, self.scale_dtype)

    def values(self, sections: Sequence[Tensor], start: int, stop: int) -> Tensor:
        codes, scales = sections
        of_rows = spread(scales.float(), self.block[0], start, stop, dim=-2)
        return _e4m3(codes[..., start:stop, :]) * spread(of_rows, self.block[1], 0, self.columns)


def _e4m3(codes: Tensor) -> Tensor:
    """Decodes a sign, four bits of exponent and three of mantissa. Triton has no such type on GPUs before Ada."""
    bits = codes.int() & 127
    # fp32 has 20 more bits of mantissa, and its exponent's bias is larger by 120.
    normal = ((bits << 20) + (120 << 23)).view(torch.float32)
    magnitudes = torch.where(bits < 8, 2 * normal - 2**-6, normal)  # a subnormal has no leading one
    return magnitudes.masked_fill(bits == 127, torch.nan) * torch.where(codes < 0, -1.0, 1.0)
