"""Switches a mixture's experts to grouped products, after a trial against the model's own code."""

import copy
import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import require, warn_once
from framework.model.kernels import experts as kernel
from framework.model.kernels.trial import TRIAL_LENGTH, disagreement

_FEATURES = 128  # of the experts in a trial: few, but enough for the kernels of full size


def fused_experts(model: nn.Module) -> dict[str, Any]:
    """Returns, by name, the modules that hold all of a layer's experts in one tensor for each projection."""
    return {name: module for name, module in model.named_modules() if kernel.is_registered(module)}


def use_grouped_experts(model: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """Switches the model's fused experts over if they pass their trial, or warns. Returns whether they were."""
    modules = list(fused_experts(model).values())
    for experts in {type(module): module for module in modules}.values():
        obstacle = _disagreement(experts, device, dtype) if kernel.is_known(experts) else "they have another form"
        if obstacle:
            adapted = experts.config._experts_implementation == kernel.NAME
            require(not adapted, f"lora.experts needs Headrace's kernel for these experts, but {obstacle}")
            warn_once(
                "The kernel for the experts is dropped, and transformers' runs, which waits for the host on most "
                f"GPUs, since {obstacle}"
            )
            return False
    for experts in modules:
        kernel.switch_over(experts)
    return bool(modules)


def _disagreement(experts: Any, device: torch.device, dtype: torch.dtype) -> str:
    """Tries the kernel on narrow experts of this module's kind."""
    noise = torch.Generator().manual_seed(0)
    up, down = kernel.projections(experts)
    count, inner = len(getattr(experts, down)), _FEATURES * (2 if experts.has_gate else 1)
    shapes: dict[str, tuple[int, ...]] = {down: (_FEATURES, _FEATURES)}
    shapes[up] = (_FEATURES, inner) if experts.is_transposed else (inner, _FEATURES)
    if experts.has_bias:
        shapes |= {f"{up}_bias": (inner,), f"{down}_bias": (_FEATURES,)}
    weights = {
        name: torch.randn(count, *shape, generator=noise) / math.sqrt(_FEATURES) for name, shape in shapes.items()
    }
    chosen = torch.rand(TRIAL_LENGTH, count, generator=noise).topk(min(count, 2))
    inputs = {"rows": torch.randn(TRIAL_LENGTH, _FEATURES, generator=noise), "shares": chosen.values}

    def through(function: Any) -> Any:
        def call(rows: Tensor, choices: Tensor, shares: Tensor, **weights: Tensor) -> Tensor:
            narrow = copy.copy(experts)
            vars(narrow).update(weights, _parameters={})  # which leaves any adapters out
            return function(narrow, rows, choices, shares)

        return call

    own = inspect.unwrap(type(experts).forward)  # the model's loop over its experts
    arguments = {**inputs, "choices": chosen.indices, **weights}
    return disagreement(through(own), through(kernel.run_experts), arguments, device, dtype)
