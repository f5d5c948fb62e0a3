"""Writes tiny models as quantized checkpoints, with each format's own library, and says what that library reads."""

import contextlib
import functools
import json
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from framework.model.encodings.quantize import encode, encoding_for
from tests.support.jobs import tiny_model

_PROJECTION = r"\.(\w+_proj|w[123])\.weight$"


@functools.cache
def bitsandbytes():
    """Imports the library. With `kernels` in sight, it would ask the hub for a kernel on some CPUs."""
    with contextlib.ExitStack() as stack:
        if "kernels" in sys.modules:
            stack.callback(sys.modules.__setitem__, "kernels", sys.modules["kernels"])
        else:
            stack.callback(sys.modules.pop, "kernels")
        sys.modules["kernels"] = None
        import bitsandbytes

    return bitsandbytes


# Each of these packs one weight. It returns the tensors to store, by their suffixes, and what its library decodes.


@torch.compiler.set_stance("force_eager")  # the library would compile for each odd shape
def pack_bnb(weight, kind="nf4", double=False, block=64, storage=torch.uint8):
    functional = bitsandbytes().functional
    codes, state = functional.quantize_4bit(
        weight, blocksize=block, compress_statistics=double, quant_type=kind, quant_storage=storage
    )
    tensors = {f".{name}": tensor.clone() for name, tensor in state.as_dict(packed=True).items()}
    return {"": codes, **tensors}, functional.dequantize_4bit(codes, state)


def pack_mxfp4(weight):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    # transformers rounds with a kernel from the hub, so only the decoding is its own.
    encoding = encoding_for("mxfp4", weight.shape, transposed=True)
    assert encoding, f"MXFP4 needs widths that 32 divides, unlike {list(weight.shape)}. See quantizable_model."
    codes, scales = (section[:, 0].clone() for section in encoding.split(encode(encoding, weight, weight.device)))
    blocks = codes.unflatten(-1, (-1, 16))
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=weight.dtype)


def pack_fp8(weight, block=(16, 16), scale_dtype=torch.float32):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt="float"))
    # transformers takes whole tiles only. Zeros fill those at the edges, and change no scale.
    rows, columns = weight.shape[-2:]
    whole = pad(weight, (0, -columns % block[1], 0, -rows % block[0]))
    codes, scales = Fp8Quantize(quantizer).convert({"x.weight": whole}).values()
    scales = scales.to(scale_dtype)
    decoded = Fp8Dequantize(quantizer)._dequantize_one(codes, scales, weight.dtype)
    return {"": codes[..., :rows, :columns].contiguous(), "_scale_inv": scales}, decoded[..., :rows, :columns]


def _int4_weights(group, symmetric):
    strategy = "group" if group else "channel"
    return {"num_bits": 4, "type": "int", "strategy": strategy, "group_size": group, "symmetric": symmetric}


def pack_int4(weight, group=16, symmetric=True):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=_int4_weights(group, symmetric))
    groups = weight.unflatten(-1, (-1, group or weight.shape[-1]))
    scale, zero_point = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    plain = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
    stored = PackedQuantizationCompressor.compress(plain, scheme)
    decoded = PackedQuantizationCompressor.decompress(stored, scheme)["weight"]
    return {name.removeprefix("weight"): tensor for name, tensor in stored.items()}, decoded


class Format(NamedTuple):
    pack: Callable
    config: dict
    keys: str = _PROJECTION  # finds those that are quantized


def bnb_format(kind="nf4", double=False, **options):
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}
    config |= {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": double}
    return Format(functools.partial(pack_bnb, kind=kind, double=double, **options), config)


def fp8_format(block=(16, 16), **options):
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return Format(functools.partial(pack_fp8, block=block, **options), config)


def int4_format(group=16, symmetric=True):
    groups = {"group_0": {"targets": ["Linear"], "weights": _int4_weights(group, symmetric)}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    config |= {"quantization_status": "compressed", "ignore": ["lm_head"]}
    return Format(functools.partial(pack_int4, group=group, symmetric=symmetric), config)


RECIPES = {
    "nf4": bnb_format(),
    "nf4-double": bnb_format(double=True),
    "fp4": bnb_format("fp4"),
    "mxfp4": Format(pack_mxfp4, {"quant_method": "mxfp4"}, r"\.experts\.\w+_proj$"),
    "fp8": fp8_format(),
    "int4": int4_format(),
    "int4-channel": int4_format(group=None),
    "int4-asymmetric": int4_format(symmetric=False),
}
FORMATS = tuple(RECIPES)


def quantizable_model(format, architecture="llama", **changes):
    """A tiny model that `format` can pack. For mxfp4 that is gpt-oss, whatever the architecture."""
    if format == "mxfp4":
        return tiny_model("gpt_oss", **{"intermediate_size": 64} | changes)
    return tiny_model(architecture, **changes)


def save_quantized(model, format, folder):
    """Writes `model` as a checkpoint is published in `format`, one of FORMATS or a Format.

    Returns the state dict that the format's library decodes from it, in the model's dtype and under its names.
    """
    pack, config, keys = RECIPES[format] if isinstance(format, str) else format
    folder = Path(folder)
    model.save_pretrained(folder)
    plain_config = (folder / "config.json").read_text()
    stored = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    decoded = dict(stored)
    chosen = [key for key in stored if re.search(keys, key)]
    assert chosen, f"A {type(model).__name__} has no weight that {format} packs"
    for key in chosen:
        tensors, values = pack(stored.pop(key))
        stored |= {key + suffix: tensor for suffix, tensor in tensors.items()}
        decoded[key] = values.contiguous()
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads(plain_config) | {"quantization_config": config}))
    with tempfile.TemporaryDirectory() as plain:  # for transformers to fuse the experts
        save_file(decoded, Path(plain, "model.safetensors"), {"format": "pt"})
        Path(plain, "config.json").write_text(plain_config)
        loaded = type(model).from_pretrained(plain, dtype=model.dtype)
        return {name: tensor.clone() for name, tensor in loaded.state_dict().items()}
