"""A bundle's weights, optimizer state and gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor

from framework import ops
from framework.ops.arithmetic import join, pieces, split_
from framework.store.layout import Layout


@dataclass(frozen=True)
class State:
    """Flat buffers, all with one layout. A frozen bundle has only weights."""

    layout: Layout
    weights: Tensor
    gradient: Tensor | None = None
    mean: Tensor | None = None
    square: Tensor | None = None
    remainder: Tensor | None = None  # what bf16 weights lack of the fp32 master weights

    @staticmethod
    def on_host(layout: Layout, pin: bool) -> "State":
        return _carve(layout, ops.pinned_empty((_size(layout),), torch.uint8, pin))

    @staticmethod
    def on_device(layout: Layout, device: torch.device) -> "State":
        return _carve(layout, torch.zeros(_size(layout), dtype=torch.uint8, device=device))

    def write(self, name: str, value: Tensor) -> None:
        """Sets a master weight from a tensor of any device, dtype and strides."""
        weights, remainder = self._parts(name)
        flat = value.detach().reshape(-1)
        for piece in pieces(flat.numel(), flat.device):
            if remainder is None:
                weights[piece].copy_(flat[piece])
            else:
                split_(flat[piece].float().contiguous(), weights[piece], remainder[piece])

    def master(self, name: str) -> Tensor:
        """A copy of a master weight."""
        return join(*self._parts(name)).clone().view_as(self.layout.views(self.weights)[name])

    def _parts(self, name: str) -> tuple[Tensor, Tensor | None]:
        span = next(slice(entry.start, entry.stop) for entry in self.layout.entries if entry.name == name)
        return self.weights[span], None if self.remainder is None else self.remainder[span]


def _dtypes(layout: Layout) -> list[torch.dtype]:
    """In the order of State's fields."""
    if not layout.trainable:
        return [layout.dtype]
    remainder = [torch.int16] if layout.dtype == torch.bfloat16 else []
    return [layout.dtype, layout.dtype, torch.float32, torch.float32, *remainder]


def _size(layout: Layout) -> int:
    return layout.count * sum(dtype.itemsize for dtype in _dtypes(layout))


def _carve(layout: Layout, memory: Tensor) -> State:
    dtypes = _dtypes(layout)
    parts = memory.split([layout.count * dtype.itemsize for dtype in dtypes])
    return State(layout, *(part.view(dtype) for part, dtype in zip(parts, dtypes, strict=True)))
