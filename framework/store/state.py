"""A rank's shard of a bundle's weights, optimizer state and gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor

from framework import ops
from framework.ops.arithmetic import join, pieces, split_
from framework.store.layout import Layout

_STAGING_ALIGNMENT = 16  # in elements; it divides any layout's count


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
    def on_host(layout: Layout, pin: bool, with_gradient: bool = True) -> "State":
        dtypes = _dtypes(layout, with_gradient)
        return _carve(layout, dtypes, ops.pinned_empty((layout.count * _itemsize(dtypes),), torch.uint8, pin))

    @staticmethod
    def on_device(layout: Layout, device: torch.device) -> "State":
        dtypes = _dtypes(layout)
        return _carve(layout, dtypes, torch.zeros(layout.count * _itemsize(dtypes), dtype=torch.uint8, device=device))

    def staged_in(self, memory: Tensor) -> "State":
        """Buffers of the same dtypes, as long as `memory` allows."""
        return _carve(self.layout, _dtypes(self.layout), memory)

    def operands(self, span: slice) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]:
        """In the order that `adamw_` takes them."""
        assert self.mean is not None and self.square is not None and self.gradient is not None
        remainder = None if self.remainder is None else self.remainder[span]
        return self.weights[span], remainder, self.mean[span], self.square[span], self.gradient[span]

    def write(self, name: str, value: Tensor) -> None:
        """Sets this shard's part of a master weight, from a whole tensor of any device, dtype and strides."""
        for entry in (entry for entry in self.layout.entries if entry.name == name):
            span = slice(entry.start, entry.stop)
            flat = value.detach().reshape(-1)[entry.skipped : entry.skipped + entry.stop - entry.start]
            for piece in pieces(flat.numel(), flat.device):
                if self.remainder is None:
                    self.weights[span][piece].copy_(flat[piece])
                else:
                    split_(flat[piece].float().contiguous(), self.weights[span][piece], self.remainder[span][piece])

    def masters(self) -> Tensor:
        """A copy of the fp32 master weights."""
        return join(self.weights, self.remainder).clone()


def _dtypes(layout: Layout, with_gradient: bool = True) -> dict[str, torch.dtype]:
    """Of the fields that a state has."""
    dtypes = {"weights": layout.dtype}
    if layout.trainable:
        dtypes |= {"mean": torch.float32, "square": torch.float32}
        dtypes |= {"gradient": layout.dtype} if with_gradient else {}
        dtypes |= {"remainder": torch.int16} if layout.dtype == torch.bfloat16 else {}
    return dtypes


def _itemsize(dtypes: dict[str, torch.dtype]) -> int:
    return sum(dtype.itemsize for dtype in dtypes.values())


def _carve(layout: Layout, dtypes: dict[str, torch.dtype], memory: Tensor) -> State:
    count = len(memory) // _itemsize(dtypes) // _STAGING_ALIGNMENT * _STAGING_ALIGNMENT
    parts = memory[: count * _itemsize(dtypes)].split([count * dtype.itemsize for dtype in dtypes.values()])
    return State(layout, **{name: part.view(dtype) for part, (name, dtype) in zip(parts, dtypes.items(), strict=True)})
