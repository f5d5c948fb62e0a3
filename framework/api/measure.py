"""A function that a user evaluates with. A mistake in it must not cost the trainer."""

import math
from typing import Any

import torch
from torch import Tensor

from framework.errors import HeadraceError, first_line
from framework.model.module import LossFunction


class Measure:
    def __init__(self, function: LossFunction) -> None:
        self._function = function
        self._fault: Exception | None = None

    def __call__(self, output: Any, labels: Any) -> Tensor:
        try:
            return torch.as_tensor(self._function(output, labels)).reshape(())
        except Exception as error:
            self._fault = error
            return torch.tensor(math.nan)

    def require_no_fault(self) -> None:
        if self._fault:
            raise HeadraceError(
                f"The function to evaluate must give a number: {first_line(self._fault)}"
            ) from self._fault
