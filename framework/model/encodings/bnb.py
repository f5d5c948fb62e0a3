"""The four-bit formats of bitsandbytes, NF4 and FP4: a code picks one of 16 levels, and a block shares a scale."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from framework.model.encodings.matrices import MatrixEncoding, Section
from framework.model.encodings.unpacking import blocks_in, nibbles, spread

_FP4_MAGNITUDES = tuple(twelfths / 12 for twelfths in (0, 0.0625, 8, 12, 4, 6, 2, 3))
LEVELS = {
    # Quantiles of the normal distribution, from appendix E of the QLoRA paper.
    "nf4": (
        -1.0,
        -0.6961928009986877,
        -0.5250730514526367,
        -0.39491748809814453,
        -0.28444138169288635,
        -0.18477343022823334,
        -0.09105003625154495,
        0.0,
        0.07958029955625534,
        0.16093020141124725,
        0.24611230194568634,
        0.33791524171829224,
        0.44070982933044434,
        0.5626170039176941,
        0.7229568362236023,
        1.0,
    ),
    "fp4": (*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES)),
}


@dataclass(frozen=True)
class Bnb4Bit(MatrixEncoding):
    """Blocks run through the flattened matrix, across its rows. The first of two codes is a byte's high half.

    The sections are the codes, their 16 levels, and each block's scale (`absmax`). With double quantization the scales
    are bytes, and there follow their 256 levels, a scale for each `nested_block` of them, and an offset.
    """

    kind: str = "nf4"  # or "fp4"
    block: int = 64
    nested_block: int | None = None

    @property
    def name(self) -> str:
        return self.kind

    @property
    def sections(self) -> tuple[Section, ...]:
        weights = self.rows * self.columns
        blocks = blocks_in(weights, self.block)
        codes = Section((blocks_in(weights, 2),), torch.uint8)
        levels = Section((16,), torch.float32)
        if self.nested_block is None:
            return codes, levels, Section((blocks,), torch.float32)
        scale_codes = Section((blocks,), torch.uint8)
        scale_levels = Section((256,), torch.float32)
        nested_scales = Section((blocks_in(blocks, self.nested_block),), torch.float32)
        return codes, levels, scale_codes, scale_levels, nested_scales, Section((1,), torch.float32)

    def values(self, sections: Sequence[Tensor], start: int, stop: int) -> Tensor:
        codes, levels, *scale_sections = sections
        first, last = start * self.columns, stop * self.columns
        unscaled = levels.gather(-1, nibbles(codes, first, last, high_first=True).long())
        scales = self._scales(scale_sections, first // self.block, blocks_in(last, self.block))
        skipped = first % self.block
        flat = unscaled * spread(scales, self.block, skipped, skipped + last - first)
        return flat.unflatten(-1, (stop - start, self.columns))

    def _scales(self, sections: Sequence[Tensor], start: int, stop: int) -> Tensor:
        """Returns the scales of blocks `start` to `stop`."""
        if self.nested_block is None:
            return sections[0][..., start:stop]
        codes, levels, nested_scales, offset = sections
        unscaled = levels.gather(-1, codes[..., start:stop].long())
        centered = unscaled * spread(nested_scales, self.nested_block, start, stop)
        # The clamp keeps a compiler from fusing the product and the sum, which would round once and not twice.
        return centered.clamp(max=torch.finfo(torch.float32).max) + offset
