"""Lets bitsandbytes' 4-bit layers stream, for QLoRA.

A `Linear4bit` keeps its weight's scales in `quant_state`, where they are neither parameters nor buffers, so they would
stay on the host while a kernel reads them on the GPU. Its `forward` also replaces and rewrites its own weight. So the
store holds each weight and its scales as one frozen parameter of bytes, which moves and is saved like any other:

    | 4-bit codes | scale of each block | with double quantization: the scales' own scales | their table | their mean |

Meanwhile the layer has another `forward`, which decodes those bytes with bitsandbytes' kernels.
"""

import copy
import sys
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from framework.errors import require
from framework.sizes import round_up

_ALIGNMENT = 64  # of each part, in bytes, for the kernels' wide loads
_ROW = 4096  # bytes. A trial's stand-in for a matrix takes the memory of only one row and one column
_PACKING = "_headrace_packing"


@dataclass(frozen=True)
class Packing:
    """How a 4-bit weight and its scales lie in one tensor of bytes."""

    kind: str  # nf4 or fp4
    features: tuple[int, ...]  # the shape of the decoded weight
    block: int  # how many weights share a scale
    scale_block: int | None  # with double quantization, how many scales share one of their own
    spans: tuple[tuple[int, int], ...]  # the start and stop of each part

    @staticmethod
    def of(weight: Any) -> "Packing":
        """Describes a `Params4bit`."""
        state, spans, start = weight.quant_state, [], 0
        sizes = [part.numel() * _stored_dtype(part).itemsize for part in _scales(state)]
        for size in (weight.nbytes, *sizes):
            spans.append((start, start + size))
            start += round_up(size, _ALIGNMENT)
        scale_block = state.state2.blocksize if state.nested else None
        return Packing(state.quant_type, tuple(state.shape), state.blocksize, scale_block, tuple(spans))

    def __str__(self) -> str:
        double = " with double quantization" if self.scale_block else ""
        return f"{list(self.features)} {self.kind} in blocks of {self.block}{double}"

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the tensor of bytes."""
        return round_up(self.spans[-1][1], _ROW) // _ROW, _ROW

    def pack(self, weight: Any) -> Tensor:
        """Copies a `Params4bit` and its scales into one tensor."""
        packed = torch.zeros(self.shape, dtype=torch.uint8)
        scales = [part.to(_stored_dtype(part)) for part in _scales(weight.quant_state)]
        for place, part in zip(self._parts(packed), (weight.data, *scales), strict=True):
            place.copy_(part.reshape(-1).view(torch.uint8))
        return packed

    def unpack(self, packed: Tensor, weight: Any) -> tuple[Tensor, Any]:
        """Undoes `pack`. Returns new data and a new `quant_state` for the `Params4bit`, on the CPU."""
        state = copy.deepcopy(weight.quant_state)
        state.to("cpu")
        codes, *scales = self._parts(packed)
        for place, part in zip(_scales(state), scales, strict=True):
            place.copy_(part.view(_stored_dtype(place)).view(place.shape))
        return codes.view(weight.dtype).view(weight.shape).clone(), state

    def decode(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the weight that the bytes stand for."""
        kernels = torch.ops.bitsandbytes
        codes, scales, *nested = self._parts(packed)
        if nested:
            outer, table, mean = (part.view(torch.float32) for part in nested)
            scales = kernels.dequantize_blockwise(scales, outer, table, self.scale_block, torch.float32) + mean
        else:
            scales = scales.view(torch.float32)
        return kernels.dequantize_4bit(codes.view(-1, 1), scales, self.block, self.kind, self.features, dtype)

    def _parts(self, packed: Tensor) -> list[Tensor]:
        return [packed.view(-1)[start:stop] for start, stop in self.spans]


def four_bit_layers(model: nn.Module) -> dict[str, Any]:
    """Returns the model's `Linear4bit` layers, by the names of their weights."""
    library = sys.modules.get("bitsandbytes")  # a model cannot have its layers unless it has been imported
    if library is None:
        return {}
    layers = {name: module for name, module in model.named_modules() if isinstance(module, library.nn.Linear4bit)}
    return {f"{name}.weight".removeprefix("."): layer for name, layer in layers.items()}


def require_streamable(model: nn.Module) -> None:
    """Refuses the uses of bitsandbytes' quantized weights that would not train as they do in plain PyTorch."""
    library = sys.modules.get("bitsandbytes")
    if library is None:
        return
    layers = set(four_bit_layers(model).values())
    for path, module in model.named_modules():
        name = path or "The model"
        weights = list(module.parameters(recurse=False))
        require(
            not any(isinstance(weight, library.nn.Int8Params) for weight in weights),
            f"{name} is an 8-bit layer of bitsandbytes, which keeps copies of its weights that cannot be streamed. "
            "Load the model with load_in_4bit=True, or unquantized.",
        )
        if module in layers:
            layer: Any = module
            require(
                getattr(layer.weight, "quant_state", None) is not None,
                f"{name} is a 4-bit layer that has not been quantized yet. Call model.to('cpu') first.",
            )
            require(
                not getattr(layer.weight.quant_state, "packing_format_for_cpu", False),
                f"{name} has run in evaluation mode on this CPU, where bitsandbytes repacks a 4-bit weight and cannot "
                "undo that exactly. Load the model again, and measure it with `trainer.evaluate`.",
            )
            require(
                getattr(layer.forward, "__func__", None) is library.nn.Linear4bit.forward,
                f"{name} is a 4-bit layer with a `forward` of its own, which the Trainer would not run. "
                "If a device_map gave it that, load the model with device_map='cpu'.",
            )
            continue
        require(
            not any(hasattr(holder, "quant_state") for holder in (module, *weights)),
            f"{name} is a 4-bit {type(module).__name__}, but only Linear4bit layers can be streamed. "
            "Leave it unquantized.",
        )
        require(
            getattr(module, "base_layer", None) not in layers or not any(getattr(module, "use_dora", {}).values()),
            f"{name} uses DoRA, which reads its 4-bit weight in a form that cannot be streamed. Set use_dora=False.",
        )


def streaming_attributes(layer: Any) -> dict[str, Any]:
    """Returns the attributes with which a `Linear4bit` runs on the store's bytes."""
    return {"forward": MethodType(_forward, layer), _PACKING: Packing.of(layer.weight)}


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    weight, packing = layer.weight, getattr(layer, _PACKING)
    if type(weight).__name__ == "Params4bit":  # the user calls the layer between steps
        return type(layer).forward(layer, inputs)
    dtype = layer.compute_dtype or inputs.dtype
    bias = None if layer.bias is None else layer.bias.to(dtype)
    if weight.is_contiguous():
        return functional.linear(inputs.to(dtype), packing.decode(weight, dtype), bias).to(inputs.dtype)
    # This is a trial's stand-in, whose elements overlap, so a kernel would read past its memory. A trial needs only
    # that values and gradients flow through the layer, and that the weights are used.
    outputs, features = packing.features
    picked = inputs[..., torch.arange(outputs, device=inputs.device) % features]
    return (picked + weight[0, 0] + (0 if bias is None else bias)).to(inputs.dtype)


def _stored_dtype(scales: Tensor) -> torch.dtype:
    return torch.float32 if scales.is_floating_point() else torch.uint8


def _scales(state: Any) -> list[Tensor]:
    """Returns the tensors of a `quant_state` that decoding needs."""
    return [state.absmax, state.state2.absmax, state.state2.code, state.offset] if state.nested else [state.absmax]
