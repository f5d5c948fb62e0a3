"""Finds how many terms a loss is the mean of, by watching its calls of torch's cross-entropy."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class CrossEntropyCall:
    """The arguments of one call of `cross_entropy` or `nll_loss` that decide how many terms it has."""

    targets: Tensor
    ignored: int
    weight: Tensor | None  # of each class
    is_mean: bool

    def terms(self) -> Tensor:
        """Returns what a mean divides by: the count or summed weight of the targets. It stays on the device."""
        counted = self.targets != self.ignored
        if self.weight is None:
            return counted.sum(dtype=torch.float64)
        return (self.weight.detach()[self.targets.long() * counted] * counted).sum(dtype=torch.float64)


class CrossEntropies(TorchFunctionMode):
    """A context that notes each call of `cross_entropy` or `nll_loss` whose targets are class indices."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[CrossEntropyCall] = []

    @property
    def only(self) -> CrossEntropyCall | None:
        """The call, if there was exactly one."""
        return self._calls[0] if len(self._calls) == 1 else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # torch passes these on with all but their first two arguments by name.
        if func in (functional.cross_entropy, functional.nll_loss) and not args[1].is_floating_point():
            is_mean = kwargs["reduction"] == "mean"
            self._calls.append(CrossEntropyCall(args[1], kwargs["ignore_index"], kwargs["weight"], is_mean))
        return func(*args, **kwargs)
