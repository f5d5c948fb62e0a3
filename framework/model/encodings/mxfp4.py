"""MXFP4, in which gpt-oss is published: four-bit floats (E2M1), of which each 32 in a row share a power of two."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from framework.model.encodings.matrices import MatrixEncoding, Section
from framework.model.encodings.unpacking import nibbles, spread

MX_BLOCK = 32


@dataclass(frozen=True)
class Mxfp4(MatrixEncoding):
    """The sections are the codes, with the first of two in a byte's low half, and each block's exponent plus 127."""

    @property
    def name(self) -> str:
        return "mxfp4"

    @property
    def sections(self) -> tuple[Section, ...]:
        codes = Section((self.rows, self.columns // 2), torch.uint8)
        return codes, Section((self.rows, self.columns // MX_BLOCK), torch.uint8)

    def values(self, sections: Sequence[Tensor], start: int, stop: int) -> Tensor:
        codes, exponents = (section[..., start:stop, :] for section in sections)
        unscaled = _e2m1(nibbles(codes, 0, self.columns))
        return unscaled * spread(power_of_two(exponents), MX_BLOCK, 0, self.columns)


def power_of_two(exponents: Tensor) -> Tensor:
    """Returns 2 ** (exponents - 127) exactly, by writing the bits of an fp32 number."""
    lowest = 1 << 22  # 2 ** -127 is subnormal
    return (exponents.int() << 23).clamp(min=lowest).view(torch.float32)


def _e2m1(codes: Tensor) -> Tensor:
    """Decodes a sign bit and three bits that count through 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    # Arithmetic, since a table would have to be copied to the device and then read for each weight.
    bits = codes.int()
    # The two bits of exponent and the one of mantissa move to their places in fp32, whose bias is larger by 126.
    normal = (((bits & 7) << 22) + (126 << 23)).view(torch.float32)
    magnitudes = torch.where(normal < 1, 2 * normal - 1, normal)  # a subnormal has no leading one
    return (magnitudes.view(torch.int32) | (bits & 8) << 28).view(torch.float32)
