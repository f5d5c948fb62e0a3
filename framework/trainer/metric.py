"""Averages a user's metric, such as accuracy, over the micro-batches of an evaluation."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from framework.errors import HeadraceError, first_line
from framework.model.module import LossFunction, ModuleBatch
from framework.model.tracing.terms import CrossEntropies
from framework.ops.torch_private import tree_map_only


class Measure:
    """Sums the function's means, each times the number of its terms.

    That number is the function's own. The training loss's class weights have no part in it.
    """

    def __init__(self, function: LossFunction, count: Callable[[Any], float] | None) -> None:
        """`count` takes labels on the CPU. Without it, a micro-batch has as many terms as it has for the loss."""
        self.total = self.terms = 0.0
        self._function = function
        self._count = count
        self._fault: Exception | None = None

    def add(self, output: Any, rows: ModuleBatch) -> None:
        """Adds the function's value for one micro-batch, whose `targets` must come from `terms_of`."""
        try:
            with CrossEntropies() as calls:
                mean = float(torch.as_tensor(self._function(output, rows.labels)).reshape(()))
        except Exception as error:
            # A mistake in the function must not cost the Trainer, so it is raised after the run.
            self._fault, mean = error, math.nan
        terms = rows.targets
        if calls.only and calls.only.is_mean:
            terms = float(calls.only.terms())
        if terms:
            self.total += mean * terms
            self.terms += terms

    def require_no_fault(self) -> None:
        """Raises if the function has failed on any micro-batch."""
        if self._fault:
            raise HeadraceError(
                f"The function to evaluate must give a number: {first_line(self._fault)}"
            ) from self._fault

    def terms_of(self, rows: ModuleBatch) -> float:
        """Returns how many terms the function's mean has on these rows."""
        return float(self._count(tree_map_only(Tensor, Tensor.cpu, rows.labels))) if self._count else rows.targets
