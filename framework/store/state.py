"""A rank's shard of a bundle's weights, optimizer state and gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor

from framework import ops
from framework.ops.arithmetic import join, pieces, split_
from framework.ops.compact import BLOCK
from framework.store.layout import Layout


@dataclass(frozen=True)
class Form:
    """How much of the optimizer's state is kept. `ops/compact.py` describes the smaller forms."""

    eight_bit: bool = False
    stochastic: bool = False
    moments: bool = True  # an optimizer other than the fused one keeps its own

    def fields(self, dtype: torch.dtype, trainable: bool, gradient: bool = True) -> dict[str, tuple[torch.dtype, int]]:
        """Each one's dtype, and its elements for a block of parameters."""
        fields = {"weights": (dtype, BLOCK)}
        if trainable:
            mean, square = (torch.int8, torch.uint8) if self.eight_bit else (torch.float32, torch.float32)
            fields |= {"mean": (mean, BLOCK), "square": (square, BLOCK)} if self.moments else {}
            fields |= {"gradient": (dtype, BLOCK)} if gradient else {}
            fields |= {"remainder": (torch.int16, BLOCK)} if dtype == torch.bfloat16 and not self.stochastic else {}
            fields |= {"scales": (torch.int16, 2)} if self.eight_bit else {}
        return fields

    def bytes_of(self, count: int, dtype: torch.dtype, trainable: bool = True, gradient: bool = True) -> int:
        fields = self.fields(dtype, trainable, gradient).values()
        return -(-count // BLOCK) * sum(kind.itemsize * elements for kind, elements in fields)


FULL = Form()


@dataclass(frozen=True)
class State:
    """Flat buffers, all with one layout. A frozen bundle has only weights."""

    layout: Layout
    weights: Tensor
    gradient: Tensor | None = None
    mean: Tensor | None = None
    square: Tensor | None = None
    remainder: Tensor | None = None  # what bf16 weights lack of the fp32 master weights
    scales: Tensor | None = None  # of 8-bit moments

    @staticmethod
    def on_host(layout: Layout, pin: bool, with_gradient: bool = True, form: Form = FULL) -> "State":
        size = form.bytes_of(layout.count, layout.dtype, layout.trainable, with_gradient)
        return _carve(layout, form, ops.pinned_empty((size,), torch.uint8, pin, inherit=False), with_gradient)

    @staticmethod
    def on_device(layout: Layout, device: torch.device, form: Form = FULL) -> "State":
        size = form.bytes_of(layout.count, layout.dtype, layout.trainable)
        return _carve(layout, form, torch.zeros(size, dtype=torch.uint8, device=device))

    def staged_in(self, memory: Tensor) -> "State":
        """Buffers of the same dtypes, as long as `memory` allows."""
        return _carve(self.layout, Form(self.scales is not None, self.remainder is None), memory)

    def scales_of(self, span: slice) -> Tensor | None:
        return None if self.scales is None else self.scales[span.start // BLOCK * 2 : span.stop // BLOCK * 2]

    def operands(self, span: slice) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]:
        """In the order that `adamw_` takes them."""
        assert self.mean is not None and self.square is not None and self.gradient is not None
        remainder = None if self.remainder is None else self.remainder[span]
        return self.weights[span], remainder, self.mean[span], self.square[span], self.gradient[span]

    def write(self, name: str, value: Tensor) -> None:
        """Sets this shard's part of a master weight, from a whole tensor of any device, dtype and strides."""
        for entry in (entry for entry in self.layout.entries if entry.name == name):
            self.set_masters(entry.span, value.detach().reshape(-1)[entry.in_whole])

    def set_masters(self, span: slice, flat: Tensor) -> None:
        for piece in pieces(flat.numel(), flat.device):
            if self.remainder is None:
                # Rounded where it is, since a copy from a GPU would do that on the CPU, through unpinned memory.
                self.weights[span][piece].copy_(flat[piece].to(self.weights.dtype))
            else:
                split_(flat[piece].float().contiguous(), self.weights[span][piece], self.remainder[span][piece])

    def edit(self, span: slice, flat: Tensor) -> None:
        """Takes the elements that differ from a copy of the weights in `flat`'s dtype. The rest stay exact."""
        if not self.layout.trainable:
            self.weights[span].copy_(flat.to(self.weights.dtype))
            return
        masters = self.masters(span, flat.device)
        edited = flat != masters.to(flat.dtype)
        if edited.any():
            self.set_masters(span, torch.where(edited, flat.float(), masters))

    def gradient_of(self, span: slice) -> Tensor:
        assert self.gradient is not None
        return self.gradient[span]

    def masters(self, span: slice = slice(None), device: torch.device | None = None) -> Tensor:
        """A copy of the fp32 master weights."""
        remainder = None if self.remainder is None else self.remainder[span].to(device)
        return join(self.weights[span].to(device), remainder).to(torch.float32, copy=remainder is None)


def _carve(layout: Layout, form: Form, memory: Tensor, gradient: bool = True) -> State:
    fields = form.fields(layout.dtype, layout.trainable, gradient)
    blocks = len(memory) // form.bytes_of(BLOCK, layout.dtype, layout.trainable, gradient)
    sizes = [blocks * elements * dtype.itemsize for dtype, elements in fields.values()]
    parts = zip(memory[: sum(sizes)].split(sizes), fields.items(), strict=True)
    return State(layout, **{name: part.view(dtype) for part, (name, (dtype, _)) in parts})
