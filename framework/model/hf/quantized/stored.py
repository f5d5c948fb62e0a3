"""Finds the tensors that make up each quantized weight of a checkpoint, and refuses those that do not fit together."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from framework.errors import HeadraceError, first_line, require
from framework.model.encodings.bnb import LEVELS, Bnb4Bit
from framework.model.encodings.fp8 import BlockFp8
from framework.model.encodings.int4 import PER_WORD, PackedInt4
from framework.model.encodings.matrices import MatrixEncoding
from framework.model.encodings.mxfp4 import MX_BLOCK, Mxfp4
from framework.model.encodings.unpacking import blocks_in
from framework.model.hf.quantized.method import QuantizationMethod, is_count
from framework.model.hf.tensor_files import TensorHeader, TensorReader, tensor_reader

_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_LONGEST_STATE = 4096  # bytes of JSON. A real quant_state has under 200.


@dataclass(frozen=True)
class StoredPacked:
    """One quantized weight, as its checkpoint has it."""

    encoding: MatrixEncoding
    sources: tuple[str | float, ...]  # for each section, the key of its tensor, or else its one value
    keys: tuple[str, ...]  # of all its tensors, with those that only describe it


@dataclass(frozen=True)
class _WeightTensors:
    """The stored tensors of one weight, by the suffixes that they add to its key."""

    key: str
    headers: dict[str, TensorHeader]
    read: TensorReader

    def header(self, suffix: str, *dtypes: str) -> TensorHeader:
        """Returns a tensor's header. Refuses a tensor that is missing, or that has none of the dtypes, if given."""
        key = self.key + suffix
        require(suffix in self.headers, f"The checkpoint lacks {key}, without which {self.key} cannot be decoded")
        header = self.headers[suffix]
        fits = not dtypes or header.dtype in dtypes
        require(fits, f"{key} is stored as {header.dtype}, but its format has {' or '.join(dtypes)}")
        return header

    def checked(self, suffix: str, shape: tuple[int, ...], *dtypes: str) -> str:
        """Returns a tensor's key, once it has this shape and one of these dtypes."""
        stored = self.header(suffix, *dtypes).shape
        key = self.key + suffix
        require(stored == shape, f"{key} is stored with shape {list(stored)}, but its format gives {list(shape)}")
        return key

    def packed(self, encoding: MatrixEncoding, *sources: str | float, described_by: str = "") -> StoredPacked:
        """Puts the weight together, and refuses a tensor that decoding would leave out."""
        keys = tuple(self.key + suffix for suffix in self.headers)
        extra = [key for key in keys if key not in (*sources, described_by)]
        require(not extra, f"The checkpoint has {', '.join(extra)}, for which its {encoding.name} format has no place")
        return StoredPacked(encoding, sources, keys)


def find_packed(method: QuantizationMethod | None, headers: dict[str, TensorHeader]) -> dict[str, StoredPacked]:
    """Returns the quantized weights, under the keys that a plain checkpoint would give them."""
    if method is None:
        return {}
    pattern, describe = _FORMATS[method.name]
    groups: dict[str, dict[str, TensorHeader]] = defaultdict(dict)
    for key, header in headers.items():
        if match := re.fullmatch(pattern, key):
            groups[match[1]][match[2]] = header
        elif method.name == "fp8" and header.dtype.startswith("F8"):
            groups[key][""] = header
    for key in groups.keys() & headers.keys():
        groups[key][""] = headers[key]
    with tensor_reader(headers) as read:
        return {key: describe(_WeightTensors(key, group, read), method) for key, group in groups.items()}


def _bitsandbytes(weight: _WeightTensors, method: QuantizationMethod) -> StoredPacked:
    kind = "fp4" if ".quant_state.bitsandbytes__fp4" in weight.headers else "nf4"
    suffix = f".quant_state.bitsandbytes__{kind}"
    state = _quant_state(weight, suffix, kind)
    encoding = Bnb4Bit(tuple(state["shape"]), kind, state["blocksize"], state.get("nested_blocksize"))
    codes, levels, scales, *nested = encoding.sections
    # For FSDP, the same bytes may be stored as a wider dtype.
    dtype = weight.header("", "U8", "I8", *_FLOATS).dtype
    width = _FLOATS.get(dtype, torch.uint8).itemsize
    sources: list[str | float] = [
        weight.checked("", (blocks_in(codes.nbytes, width), 1)),
        weight.checked(".quant_map", levels.shape, "F32"),
        weight.checked(".absmax", scales.shape, "U8" if nested else "F32"),
    ]
    if nested:
        sources.append(weight.checked(".nested_quant_map", nested[0].shape, "F32"))
        sources.append(weight.checked(".nested_absmax", nested[1].shape, "F32"))
        sources.append(float(state["nested_offset"]))
    # bitsandbytes has these levels built in, so with others it would give another model than the decoder here.
    pairs = zip(weight.read(f"{weight.key}.quant_map").tolist(), LEVELS[kind], strict=True)
    standard = all(abs(stored - level) < 1e-6 for stored, level in pairs)
    require(standard, f"{weight.key}.quant_map does not hold the levels of {kind}")
    return weight.packed(encoding, *sources, described_by=weight.key + suffix)


def _quant_state(weight: _WeightTensors, suffix: str, kind: str) -> dict[str, Any]:
    """Reads the settings that bitsandbytes stores with each weight, as JSON in a tensor of bytes."""
    key = weight.key + suffix
    length = math.prod(weight.header(suffix, "U8").shape)
    require(length <= _LONGEST_STATE, f"{key} is unreadable: it has {length} bytes")
    try:
        state = json.loads(weight.read(key).numpy().tobytes())
    except (ValueError, RecursionError) as error:
        raise HeadraceError(f"{key} is unreadable: {first_line(error)}") from error
    require(isinstance(state, dict), f"{key} is unreadable: it holds no mapping")
    shape, offset = state.get("shape"), state.get("nested_offset")
    valid = {
        "quant_type": state.get("quant_type") == kind,
        "shape": isinstance(shape, list) and len(shape) == 2 and all(map(is_count, shape)),
        "blocksize": is_count(state.get("blocksize")),
    }
    if any(name.startswith("nested_") for name in state):
        valid["nested_blocksize"] = is_count(state.get("nested_blocksize"))
        valid["nested_dtype"] = state.get("nested_dtype") == "float32"
        valid["nested_offset"] = isinstance(offset, float) and abs(offset) <= torch.finfo(torch.float32).max
    for name, is_valid in valid.items():
        require(is_valid, f"{key} is unreadable: its {name} is {state.get(name)!r}")
    return state


def _mxfp4(weight: _WeightTensors, method: QuantizationMethod) -> StoredPacked:
    shape = weight.header("_blocks", "U8").shape
    require(
        len(shape) == 4 and shape[-1] == MX_BLOCK // 2,
        f"{weight.key}_blocks is stored with shape {list(shape)}, but its format gives [experts, rows, blocks, 16]",
    )
    experts, rows, blocks, _ = shape
    encoding = Mxfp4((experts, blocks * MX_BLOCK, rows), transposed=True)
    return weight.packed(encoding, f"{weight.key}_blocks", weight.checked("_scales", shape[:-1], "U8"))


def _fp8(weight: _WeightTensors, method: QuantizationMethod) -> StoredPacked:
    shape = weight.header("", "F8_E4M3").shape
    require(len(shape) >= 2, f"{weight.key} is stored with shape {list(shape)}, but its format is one of matrices")
    encoding = BlockFp8(shape, method.block, _FLOATS[weight.header("_scale_inv", *_FLOATS).dtype])
    return weight.packed(encoding, weight.key, weight.checked("_scale_inv", shape[:-2] + encoding.sections[1].shape))


def _int4(weight: _WeightTensors, method: QuantizationMethod) -> StoredPacked:
    reordered = "_g_idx" in weight.headers
    require(not reordered, f"The checkpoint has {weight.key}_g_idx, but int4 with actorder=group is not supported")
    shape_key = weight.checked("_shape", (2,), "I64", "I32")
    rows, columns = weight.read(shape_key).tolist()
    require(rows > 0 and columns > 0, f"{shape_key} holds {[rows, columns]}, which is no shape")
    scales = weight.header("_scale", *_FLOATS)
    candidates = [
        PackedInt4((rows, columns), group or columns, _FLOATS[scales.dtype], symmetric)
        for group, symmetric in method.schemes
    ]

    def fit(candidate: PackedInt4) -> tuple[bool, bool]:
        return candidate.sections[1].shape == scales.shape, candidate.symmetric != ("_zero_point" in weight.headers)

    # Layers may differ in their scheme. If none fits, the checks below name what is wrong with the nearest.
    encoding = max(candidates, key=fit)
    sources = [
        weight.checked("_packed", (rows, blocks_in(columns, PER_WORD)), "I32"),
        weight.checked("_scale", encoding.sections[1].shape),
    ]
    if not encoding.symmetric:
        sources.append(weight.checked("_zero_point", encoding.sections[2].shape, "I32"))
    return weight.packed(encoding, *sources, described_by=shape_key)


# For each method: what splits a tensor's key into its weight's key and a suffix, and what describes that weight.
_FORMATS: dict[str, tuple[str, Callable[[_WeightTensors, QuantizationMethod], StoredPacked]]] = {
    "bitsandbytes": (r"(.+)(\.(?:nested_)?(?:absmax|quant_map)|\.quant_state\.\w+)", _bitsandbytes),
    "mxfp4": (r"(.+)(_blocks|_scales)", _mxfp4),
    "fp8": (r"(.+)(_scale_inv)", _fp8),
    "compressed-tensors": (r"(.+\.weight)(_packed|_scale|_shape|_zero_point|_g_idx)", _int4),
}
# What gives a quantized weight away, in these formats and in others.
_SIGNS = re.compile(r"\.(absmax|quant_state\.\w+|qweight|SCB|weight_packed|weight_scale)$|_scale_inv$")


def is_sign_of_quantization(key: str, header: TensorHeader) -> bool:
    """Whether a tensor that the model has no use for is part of a quantized weight, in any well-known format."""
    return bool(_SIGNS.search(key)) or (key.endswith(("_blocks", "_scales")) and header.dtype == "U8")


def holds_plain_values(header: TensorHeader) -> bool:
    """Whether a tensor's dtype is one in which weights are stored as they are, with no scales."""
    return header.dtype in (*_FLOATS, "F64")
