"""A rank's shard of a bundle's weights, optimizer state and gradient."""

from dataclasses import dataclass

import torch
from torch import Tensor

from framework import ops
from framework.errors import require
from framework.ops.arithmetic import join, pieces, split_
from framework.ops.compact import BLOCK
from framework.store.layout import Layout


@dataclass(frozen=True)
class Form:
    """How much of the optimizer's state is kept. `ops/compact.py` describes the smaller forms."""

    eight_bit: bool = False
    stochastic: bool = False
    moments: bool = True  # an optimizer other than the fused one keeps its own
    second_moment: bool = True  # Muon has only the first, its momentum

    def fields(self, dtype: torch.dtype, trainable: bool, gradient: bool = True) -> dict[str, tuple[torch.dtype, int]]:
        """Returns the buffers that a `State` has in this form: each one's dtype, and its elements in a block."""
        fields = {"weights": (dtype, BLOCK)}
        if not trainable:
            return fields
        if self.moments:
            fields["mean"] = (torch.int8 if self.eight_bit else torch.float32, BLOCK)
        if self.moments and self.second_moment:
            fields["square"] = (torch.uint8 if self.eight_bit else torch.float32, BLOCK)
        if gradient:
            fields["gradient"] = (dtype, BLOCK)
        if dtype == torch.bfloat16 and not self.stochastic:
            fields["remainder"] = (torch.int16, BLOCK)
        if dtype == torch.float16:
            fields["master"] = (torch.float32, BLOCK)
        if self.eight_bit:
            fields["scales"] = (torch.int16, 2)
        return fields

    def bytes_of(self, count: int, dtype: torch.dtype, trainable: bool = True, gradient: bool = True) -> int:
        """Returns the size of the state of `count` parameters, in whole blocks."""
        fields = self.fields(dtype, trainable, gradient).values()
        blocks = -(-count // BLOCK)
        return blocks * sum(kind.itemsize * elements for kind, elements in fields)

    def size_of(self, layout: Layout, gradient: bool = True) -> int:
        """Returns the bytes of a state with this layout."""
        return self.bytes_of(layout.count, layout.dtype, layout.trainable, gradient)


FULL = Form()


@dataclass(frozen=True)
class State:
    """One shard's weights, gradient and Adam moments, as flat buffers with one layout.

    A frozen bundle has only weights. One that Muon updates has its momentum in `mean`, and no `square`.
    """

    layout: Layout
    weights: Tensor
    gradient: Tensor | None = None
    mean: Tensor | None = None
    square: Tensor | None = None
    remainder: Tensor | None = None  # what bf16 weights lack of the fp32 master weights
    scales: Tensor | None = None  # of 8-bit moments
    master: Tensor | None = None  # the fp32 master weights, of which fp16 weights are a rounded copy

    @staticmethod
    def on_host(layout: Layout, pin: bool, with_gradient: bool = True, form: Form = FULL) -> "State":
        """Allocates a zeroed state in host memory, which a forked process does not inherit."""
        return State.within(host_buffer(form.size_of(layout, with_gradient), pin), layout, form, with_gradient)

    @staticmethod
    def within(memory: Tensor, layout: Layout, form: Form, gradient: bool = True) -> "State":
        """Cuts bytes into a state's buffers, with as many whole blocks as fit."""
        fields = form.fields(layout.dtype, layout.trainable, gradient)
        blocks = len(memory) // form.bytes_of(BLOCK, layout.dtype, layout.trainable, gradient)
        sizes = [blocks * elements * dtype.itemsize for dtype, elements in fields.values()]
        parts = memory[: sum(sizes)].split(sizes)
        buffers = {name: part.view(dtype) for part, (name, (dtype, _)) in zip(parts, fields.items(), strict=True)}
        return State(layout, **buffers)

    @staticmethod
    def on_device(layout: Layout, device: torch.device, form: Form = FULL) -> "State":
        """Allocates a zeroed state on the device."""
        return State.within(torch.zeros(form.size_of(layout), dtype=torch.uint8, device=device), layout, form)

    def staged_in(self, memory: Tensor) -> "State":
        """Returns a state with the same dtypes that is cut from `memory`, and is as long as that allows."""
        form = Form(eight_bit=self.scales is not None, stochastic=self.remainder is None)
        return State.within(memory, self.layout, form)

    def scales_of(self, span: slice) -> Tensor | None:
        """Returns the scales of a span's 8-bit moments, or None if the moments are fp32."""
        return None if self.scales is None else self.scales[span.start // BLOCK * 2 : span.stop // BLOCK * 2]

    def operands(self, span: slice) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]:
        """Returns a span of each buffer, in the order that `adamw_` takes them."""
        assert self.mean is not None and self.square is not None and self.gradient is not None
        beside = self.remainder if self.master is None else self.master
        return (
            self.weights[span],
            None if beside is None else beside[span],
            self.mean[span],
            self.square[span],
            self.gradient[span],
        )

    def write(self, name: str, value: Tensor) -> None:
        """Sets this shard's part of a master weight, from a whole tensor of any device, dtype and strides."""
        for entry in self.layout.entries:
            if entry.name == name:
                flat = value.detach().reshape(-1)[entry.in_whole]
                if self.weights.dtype == torch.float16:
                    require_within_fp16(name, flat)
                self.set_masters(entry.span, flat)

    def set_masters(self, span: slice, flat: Tensor) -> None:
        """Sets a span of the master weights, in whichever buffers the state has for them."""
        for piece in pieces(flat.numel(), flat.device):
            if self.master is not None:
                self.master[span][piece].copy_(flat[piece].float())
            if self.remainder is None:
                # Rounded where it is, since a copy from a GPU would do that on the CPU, through unpinned memory.
                self.weights[span][piece].copy_(flat[piece].to(self.weights.dtype))
            else:
                split_(flat[piece].float().contiguous(), self.weights[span][piece], self.remainder[span][piece])

    def edit(self, span: slice, flat: Tensor) -> None:
        """Writes the elements in which `flat` differs from the weights in its dtype. The rest stay exact."""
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
        """Returns a copy of the fp32 master weights."""
        if self.master is not None:
            return self.master[span].to(device, copy=True)
        remainder = None if self.remainder is None else self.remainder[span].to(device)
        return join(self.weights[span].to(device), remainder).to(torch.float32, copy=remainder is None)


def host_buffer(size: int, pin: bool) -> Tensor:
    """Returns zeroed bytes of host memory, which a forked process does not inherit."""
    return ops.pinned_empty((size,), torch.uint8, pin, inherit=False)


def require_within_fp16(name: str, values: Tensor) -> None:
    """Refuses finite values that fp16 would turn into infinities."""
    flat = values.reshape(-1)
    for piece in pieces(len(flat) if flat.dtype != torch.float16 else 0, flat.device):
        largest = flat[piece].abs().nan_to_num_(nan=0, posinf=0).max()
        require(
            bool(largest.half().isfinite()),
            f"{name} has a value of size {float(largest):.3g}, and fp16 ends at 65,504. "
            "Use the precision bf16 or fp32.",
        )
