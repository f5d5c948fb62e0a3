"""Packs a weight that is in bf16 or fp32, by rounding each value to the nearest that the format has."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import pad

from framework.errors import require_choice
from framework.model.encodings.bnb import LEVELS, Bnb4Bit
from framework.model.encodings.encoding import Encoding
from framework.model.encodings.fp8 import BlockFp8
from framework.model.encodings.mxfp4 import MX_BLOCK, Mxfp4, power_of_two

NAMES = ("nf4", "mxfp4", "fp8")

_ROWS_TOGETHER = 128  # a chunk of a multiple of these rows ends where a block ends, in each format
_E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def encoding_for(name: str, shape: tuple[int, ...], transposed: bool) -> Encoding | None:
    """Returns how a parameter is packed in the named format, or None if its shape does not allow that.

    `transposed` says that the input dimension is the second to last, as in Conv1D and in gpt-oss's experts.
    """
    require_choice("model.quantize", name, NAMES)
    shape = tuple(shape)
    if len(shape) < 2 or 0 in shape:
        return None
    if name == "nf4":
        return Bnb4Bit(shape, transposed=transposed)
    if name == "fp8":
        return BlockFp8(shape, transposed=transposed)
    encoding = Mxfp4(shape, transposed=transposed)
    return None if encoding.columns % MX_BLOCK else encoding


@torch.no_grad()
def encode(encoding: Encoding, value: Tensor, device: torch.device) -> Tensor:
    """Packs `value` on `device`, to which it moves a chunk at a time. `encoding` is one from `encoding_for`."""
    assert isinstance(encoding, Bnb4Bit | Mxfp4 | BlockFp8) and value.shape == encoding.shape
    assert encoding == encoding_for(encoding.name, encoding.shape, encoding.transposed)
    packed = torch.zeros(encoding.nbytes, dtype=torch.uint8, device=device)
    sections = encoding.split(packed)
    if isinstance(encoding, Bnb4Bit):
        sections.pop(1).copy_(torch.tensor(LEVELS["nf4"], dtype=torch.float32))
    unfilled = [section.view(-1) for section in sections]
    matrices = encoding.as_matrices(value)[:, 0]
    for stacks, start, stop in encoding.chunks(_ROWS_TOGETHER):
        chunk = matrices[stacks, start:stop].to(device).float().contiguous()
        for index, piece in enumerate(_rounded(encoding, chunk)):
            unfilled[index][: piece.numel()] = piece.flatten()
            unfilled[index] = unfilled[index][piece.numel() :]
    return packed


def _rounded(encoding: Bnb4Bit | Mxfp4 | BlockFp8, matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales of a chunk of (stacks, rows, columns)."""
    if isinstance(encoding, Bnb4Bit):
        return _to_nf4(matrices, encoding.block)
    if isinstance(encoding, BlockFp8):
        return _to_fp8(matrices, *encoding.block)
    return _to_mxfp4(matrices)


def _to_nf4(matrices: Tensor, block: int) -> tuple[Tensor, Tensor]:
    weights = matrices[0].numel()
    blocks = pad(matrices.flatten(1), (0, -weights % block)).unflatten(1, (-1, block))
    scales = blocks.abs().amax(-1, keepdim=True)
    # Times the reciprocal, as bitsandbytes does it. A division would round a few weights to another code.
    scaled = blocks * scales.clamp(min=1e-38).reciprocal()
    levels = torch.tensor(LEVELS["nf4"], dtype=torch.float32, device=matrices.device)
    codes = torch.bucketize(scaled, (levels[:-1] + levels[1:]) / 2, out_int32=True).to(torch.uint8)
    codes = codes.flatten(1)[:, : weights + weights % 2]
    return codes[:, ::2] << 4 | codes[:, 1::2], scales


def _to_mxfp4(matrices: Tensor) -> tuple[Tensor, Tensor]:
    blocks = matrices.unflatten(-1, (-1, MX_BLOCK))
    magnitudes = blocks.abs()
    # The smallest power of two under which no weight is clipped. The largest code is 6, or 1.5 * 2 ** 2.
    bits = magnitudes.amax(-1, keepdim=True).view(torch.int32)
    exponents = ((bits >> 23) - 2 + ((bits & 0x7FFFFF) > 0x400000)).clamp(min=1)
    midpoints = torch.tensor([(low + high) / 2 for low, high in itertools.pairwise(_E2M1_MAGNITUDES)])
    # A tie goes to the even code. Weights in bf16 often tie, and would shrink on average if all went down.
    midpoints[1::2] = midpoints[1::2].nextafter(torch.zeros(()))
    scaled = magnitudes / power_of_two(exponents)
    indices = torch.bucketize(scaled, midpoints.to(matrices.device), out_int32=True).to(torch.uint8)
    codes = indices | blocks.signbit().to(torch.uint8) << 3
    return codes[..., ::2] | codes[..., 1::2] << 4, exponents.to(torch.uint8)


def _to_fp8(matrices: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    _, rows, columns = matrices.shape
    padded = pad(matrices, (0, -columns % width, 0, -rows % height))
    tiles = padded.unflatten(2, (-1, width)).unflatten(1, (-1, height))
    largest = torch.finfo(torch.float8_e4m3fn).max
    # A product, since a GPU turns division by a constant into one, and the bytes must not depend on the device.
    scales = (tiles.abs().amax((2, 4), keepdim=True) * (1 / largest)).clamp(min=torch.finfo(torch.float32).tiny)
    scaled = (tiles / scales).clamp(-largest, largest).view(padded.shape)
    return scaled[:, :rows, :columns].to(torch.float8_e4m3fn).view(torch.int8), scales
