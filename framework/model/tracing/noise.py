"""Random weights that take no memory, for trials of what a module does."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from framework.ops.torch_private import grouped_mm, subclasses_disabled

_FEATURES = 16  # that a projection reads, which spares it a pass over its whole matrix


class Noise(Tensor):
    """A random weight that takes almost no memory: its rows are overlapping views of one short random vector."""

    @staticmethod
    def like(weight: Tensor, generator: torch.Generator) -> Tensor:
        """Draws noise of the weight's shape, on the CPU. An integer weight gets zeros."""
        values = torch.randn(sum(weight.shape) + 1, generator=generator)
        if weight.ndim > 1:
            values /= math.sqrt(weight.shape[-1])
        else:
            values = 0.5 + values / 4
        if not weight.is_floating_point():
            values = torch.zeros_like(values, dtype=weight.dtype)
        return values.as_strided(weight.shape, [1] * weight.ndim).as_subclass(Noise)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with subclasses_disabled():
            if func is nn.functional.embedding and len(args) >= 2:
                return args[1][args[0]]
            if func is nn.functional.linear and len(args) >= 2:
                return func(_front(args[0]), args[1][..., :_FEATURES], *args[2:], **kwargs)
            if func is grouped_mm and args[0].ndim == 2:
                return _front(args[0]) @ args[1][0, :_FEATURES]
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and func is Tensor.transpose:
                return result.as_subclass(Noise)
            return result


def _front(inputs: Tensor) -> Tensor:
    """Returns the first few features, scaled up to the norm that all of them would have."""
    return inputs[..., :_FEATURES] * math.sqrt(max(inputs.shape[-1] / _FEATURES, 1))
