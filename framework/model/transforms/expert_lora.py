"""LoRA on fused experts: each expert has its own two factors, which run as grouped products of their rank.

peft would form every expert's whole sum at each call. So the factors are parameters of Headrace's own, which are laid
out as peft's `target_parameters` only when they are saved.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import require
from framework.model.config import LoraConfig
from framework.model.kernels import experts as kernel
from framework.model.kernels.experts import LORA_A, LORA_B
from framework.model.transforms.experts import fused_experts


def add_expert_adapters(model: Any, blocks: str, config: LoraConfig) -> list[str]:
    """Adds factors on the meta device to the experts in the list `blocks`. Returns the names of their weights."""
    modules = {path: module for path, module in fused_experts(model).items() if path.startswith(f"{blocks}.")}
    require(
        modules and all(map(kernel.is_known, modules.values())),
        f"lora.experts is set, but {type(model).__name__} has no fused experts of a form that can take adapters. "
        "Leave that key out.",
    )
    assert config.rank is not None
    adapted = []
    for path, experts in modules.items():
        for name in kernel.projections(experts):
            weight = getattr(experts, name)
            count, outputs, inputs = (weight.mT if experts.is_transposed else weight).shape
            experts.register_parameter(name + LORA_A, nn.Parameter(weight.new_empty(count, config.rank, inputs)))
            experts.register_parameter(name + LORA_B, nn.Parameter(weight.new_empty(count, outputs, config.rank)))
            adapted.append(f"{path}.{name}")
        experts.lora_scaling = config.scaled_alpha / (config.rank**0.5 if config.rslora else config.rank)
        kernel.switch_over(experts)
    return adapted


def merged_experts(model: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields each adapted weight among the tensors, plus its factors' product. Sums are taken in fp32."""
    for name in _adapted(tensors):
        experts: Any = model.get_submodule(name.rpartition(".")[0])
        merged = torch.empty_like(tensors[name])
        # One expert at a time, since all of a layer's in fp32 take gigabytes.
        for number, weight in enumerate(tensors[name]):
            change = tensors[name + LORA_B][number].float() @ tensors[name + LORA_A][number].float()
            merged[number] = weight + experts.lora_scaling * (change.T if experts.is_transposed else change)
        yield name, merged


def peft_keys(model: nn.Module) -> dict[str, str]:
    """Returns the key that each of the experts' factors has in peft's file."""
    adapted, keys = _adapted(dict(model.named_parameters())), dict[str, str]()
    for name in adapted:
        path, _, own = name.rpartition(".")
        # peft wraps the module once for each weight, with the first weight innermost.
        order = [key for key, _ in model.get_submodule(path).named_parameters() if f"{path}.{key}" in adapted]
        wrapper = path + ".base_layer" * (len(order) - 1 - order.index(own))
        keys |= {name + LORA_A: f"{wrapper}.lora_A.weight", name + LORA_B: f"{wrapper}.lora_B.weight"}
    return keys


def as_peft_stores(name: str, value: Tensor) -> Tensor:
    """Puts the experts' factor of this name in peft's layout. Any other tensor stays as it is."""
    if name.endswith(LORA_B):
        return value.permute(1, 2, 0).flatten(1)
    return value.flatten(0, 1) if name.endswith(LORA_A) else value


def from_peft(name: str, stored: Tensor, shape: Sequence[int]) -> Tensor:
    """Undoes `as_peft_stores`, for a parameter of this shape."""
    if name.endswith(LORA_B):
        return stored.view(*shape[1:], shape[0]).permute(2, 0, 1).contiguous()
    return stored.view(shape)


def _adapted(tensors: Mapping[str, Tensor]) -> list[str]:
    return [name.removesuffix(LORA_A) for name in tensors if name.endswith(LORA_A)]
