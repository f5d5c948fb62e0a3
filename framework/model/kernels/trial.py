"""Compares a kernel with the code that it would replace: its result, and the gradient of each input."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from framework.errors import first_line
from framework.ops.device import without_tf32

TRIAL_LENGTH = 160  # spans several of every kernel's tiles, and ends within one
# Relative errors. Rounding stays several times below these, and a lost term or tile far above.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 4e-2, torch.float16: 1e-2}

Function = Callable[..., Any]


def disagreement(
    own: Function, kernel: Function, arguments: Mapping[str, Any], device: torch.device, dtype: torch.dtype
) -> str:
    """Says how the kernel in `dtype` differs from `own` in fp32, or returns "" if it is only by rounding."""
    rounded = {
        name: value.detach().to(device, dtype if value.is_floating_point() else None)
        for name, value in arguments.items()
        if isinstance(value, Tensor)
    }
    try:
        wanted = _results(own, {**arguments, **rounded}, torch.float32)
        found = _results(kernel, {**arguments, **rounded}, dtype)
    except Exception as error:  # of a library, a compiler or a model's code
        return f"its trial failed: {first_line(error)}"
    for name, value in wanted.items():
        if found[name].shape != value.shape:
            return f"{name} has another shape than the model's own"
        error_share = float((found[name] - value).norm() / value.norm().clamp(min=1e-30))
        if not error_share <= _TOLERANCES[dtype]:
            return f"{name} is {error_share:.1%} off the model's own"
    return ""


@torch.enable_grad()
def _results(function: Function, arguments: Mapping[str, Any], dtype: torch.dtype) -> dict[str, Tensor]:
    leaves = {
        name: value.to(dtype, copy=True).requires_grad_()
        for name, value in arguments.items()
        if isinstance(value, Tensor) and value.is_floating_point()
    }
    with without_tf32():
        output = function(**{**arguments, **leaves})
        output = output[0] if isinstance(output, tuple) else output
        incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(output)
        gradients = torch.autograd.grad(output, list(leaves.values()), incoming, materialize_grads=True)
    by_input = {f"the gradient of {name}": value.float() for name, value in zip(leaves, gradients, strict=True)}
    return {"the result": output.detach().float(), **by_input}
