"""DoRA: each output's row of `W + scale * B @ A` is normalised, and multiplied by a magnitude that trains.

peft forms that whole sum at each call, through an identity matrix as wide as the input. The norms need neither:

    |w + s b A|²  =  |w|²  +  2 s b · (A w)  +  s² b (A Aᵀ) b          for one output's rows w of W and b of B
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

MAGNITUDE = ".lora_magnitude_vector.default.weight"
_LEAST_SQUARE = 1e-24  # so that a row of zeros gives no NaN


class Magnitude(nn.Module):
    """Takes the place of peft's `DoraLinearLayer`, and gives what that adds to a linear layer's output."""

    def __init__(self, outputs: int, transposed: bool) -> None:
        super().__init__()
        # In fp32, as peft trains it. bf16 would round away more than a thousand updates add up to.
        self.weight = nn.Parameter(torch.empty(outputs, dtype=torch.float32, device="meta"))
        self.transposed = transposed

    def forward(
        self, x: Tensor, *, lora_A: Any, lora_B: Any, scaling: float, base_layer: Any, base_result: Any = None, **_: Any
    ) -> Tensor:
        weight = base_layer.weight.transpose(0, 1) if self.transposed else base_layer.weight
        if base_result is None:  # the input has had dropout
            base_result = functional.linear(x, weight)
        elif base_layer.bias is not None:
            base_result = base_result - base_layer.bias
        ratio = self.weight / _norms(weight, lora_A.weight, lora_B.weight, scaling)
        return (ratio - 1).to(x.dtype) * base_result + (ratio * scaling).to(x.dtype) * lora_B(lora_A(x))


def use_own_magnitudes(model: nn.Module) -> None:
    """Replaces peft's DoRA layers in a model on the meta device."""
    layers: list[Any] = [module for module in model.modules() if getattr(module, "lora_magnitude_vector", None)]
    for layer in layers:
        layer.lora_magnitude_vector["default"] = Magnitude(layer.out_features, layer.fan_in_fan_out)


def row_norms(weight: Tensor, transposed: bool) -> Tensor:
    """Returns the norm of each output's weights, in fp32. A magnitude starts as that."""
    return torch.linalg.vector_norm(weight, dim=0 if transposed else 1, dtype=torch.float32)


def rescaled(weight: Tensor, magnitude: Tensor, transposed: bool) -> Tensor:
    """Gives each output's weights their magnitude as their norm."""
    ratio = magnitude / row_norms(weight, transposed).clamp_min(_LEAST_SQUARE**0.5)
    return weight * (ratio if transposed else ratio[:, None])


def _norms(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Returns the norms of the adapted rows. They count as constants in the backward pass, as in the paper."""
    with torch.no_grad():
        projected = functional.linear(a, weight).T.float()
        a, b = a.float(), b.float() * scale
        squares = row_norms(weight, False).square() + (b * (2 * projected + b @ (a @ a.T))).sum(1)
        return squares.clamp_min(_LEAST_SQUARE).sqrt()
