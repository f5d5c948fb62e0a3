"""Sums a step's gradients over its micro-batches, in fp32."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from framework.ops.fused import accumulate_, finish_
from framework.store.layout import Layout


class Sums:
    """Holds each micro-batch's gradients until they are summed, so that one pass over memory can add several."""

    def __init__(self) -> None:
        self.names: set[str] = set()  # of the parameters that have had a gradient
        self._waiting: dict[str, list[Tensor]] = defaultdict(list)
        self._started: set[int] = set()

    def take(self, gradients: Mapping[str, Tensor]) -> None:
        """Adds one micro-batch's gradients, by parameter name, to those that wait."""
        self.names.update(gradients)
        for name, gradient in gradients.items():
            self._waiting[name].append(gradient.contiguous().view(-1))

    def add_up(self, bundle: int, layout: Layout, total: Tensor) -> None:
        """Moves the waiting parts into the accumulator, which needs no clearing first."""
        started = bundle in self._started
        for entry in layout.entries:
            parts = self._waiting.pop(entry.name, [])
            if parts or not started:
                accumulate_(total[entry.with_gap], parts, started)
        self._started.add(bundle)

    def finish(self, bundle: int, layout: Layout, total: Tensor | None, rounded: Tensor) -> Tensor:
        """Writes the sum of the accumulator and the waiting parts to `rounded`, and returns its squared norm.

        The layout may be that of a shard, which may hold no parameter at all.
        """
        squares = [rounded.new_zeros(1, dtype=torch.float32)] if not layout.entries else []
        for entry in layout.entries:
            so_far = total[entry.with_gap] if total is not None and bundle in self._started else None
            squares.append(finish_(so_far, self._waiting.pop(entry.name, []), rounded[entry.with_gap]))
        return torch.cat(squares).sum(dtype=torch.float64)
