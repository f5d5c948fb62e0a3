"""The `pack-quantized` int4 of compressed-tensors: four-bit integers, of which each group in a row shares a scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from framework.model.encodings.matrices import MatrixEncoding, Section
from framework.model.encodings.unpacking import blocks_in, nibbles, spread

PER_WORD = 8  # codes in an int32


@dataclass(frozen=True)
class PackedInt4(MatrixEncoding):
    """The sections are the codes, each group's scale and, unless `symmetric`, each group's zero point.

    Codes fill int32 words from the low bits up, along a row. Zero points do so down a column. Both are stored plus 8.
    """

    group: int = 128  # the whole row, for one scale per channel
    scale_dtype: torch.dtype = torch.bfloat16
    symmetric: bool = True

    @property
    def name(self) -> str:
        return "int4"

    @property
    def sections(self) -> tuple[Section, ...]:
        groups = blocks_in(self.columns, self.group)
        codes = Section((self.rows, 4 * blocks_in(self.columns, PER_WORD)), torch.uint8)
        scales = Section((self.rows, groups), self.scale_dtype)
        zero_points = Section((blocks_in(self.rows, PER_WORD), groups), torch.int32)
        return (codes, scales) if self.symmetric else (codes, scales, zero_points)

    def values(self, sections: Sequence[Tensor], start: int, stop: int) -> Tensor:
        codes = nibbles(sections[0][..., start:stop, :], 0, self.columns)
        scales = spread(sections[1][..., start:stop, :].float(), self.group, 0, self.columns)
        if self.symmetric:
            return (codes.float() - 8) * scales
        words = spread(sections[2], PER_WORD, start, stop, dim=-2)
        rows = torch.arange(start, stop, dtype=torch.int32, device=words.device)
        zero_points = (words >> (rows % PER_WORD * 4).unsqueeze(-1)) & 15
        return (codes.float() - spread(zero_points.float(), self.group, 0, self.columns)) * scales
