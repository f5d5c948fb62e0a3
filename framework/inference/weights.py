"""Lists a module's parameters and buffers, and keeps their host copies in one pinned buffer, the arena."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from framework import ops
from framework.errors import require
from framework.inference.guards import data_of, unguarded
from framework.inference.plan import Layer
from framework.sizes import round_up

ALIGNMENT = 512  # as torch's allocator: kernels are chosen by alignment, and another kernel gives other bits


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter or buffer, with what is needed to view it in other memory."""

    name: str
    tensor: Tensor
    kind: type  # its class, when it is not streamed
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        """The bytes that it takes in the arena or a slot, with padding."""
        return round_up(max(self.shape.numel() * self.dtype.itemsize, 1), ALIGNMENT)

    def view(self, storage: torch.UntypedStorage, offset: int) -> Tensor:
        """Returns a tensor of this shape and dtype over `storage`, from the byte `offset` on."""
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, offset // self.dtype.itemsize, self.shape, self.strides)

    def point_at(self, data: Tensor) -> None:
        """Makes the weight an ordinary, unguarded tensor over `data`."""
        with unguarded():
            ops.clear_(self.tensor)
            self.tensor.__class__ = self.kind
            self.tensor.data = data


def weights_of(module: nn.Module) -> dict[int, Weight]:
    """Returns a module's weights by `id`, so a tied one is there once. It refuses any that cannot be streamed."""
    weights: dict[int, Weight] = {}
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        _check(name, tensor)
        strides = torch.empty_like(tensor, device="meta").stride()  # those that `to` would give it
        weights.setdefault(id(tensor), Weight(name, tensor, type(tensor), tensor.shape, strides, tensor.dtype))
    return weights


def _check(name: str, tensor: Tensor) -> None:
    kind = type(tensor)
    require(kind.data is Tensor.data, f"{name} is streamed already. Call close() first")
    plain = not torch.overrides.has_torch_function((tensor,)) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    require(plain, f"{name} is a {kind.__name__}, but only plain, initialised tensors can be streamed")
    require(tensor.is_cpu, f"{name} is on {tensor.device}, but a streamed module starts in host memory")
    dense = tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested
    require(dense, f"{name} is sparse, nested or quantized, but only dense tensors can be streamed")
    require(not tensor.is_inference(), f"{name} was made in inference mode, where changes to it cannot be seen")


def needed_at_once(module: nn.Module) -> list[Tensor]:
    """Returns the weights that must all have arrived before this module's `forward` starts.

    torch's attention leaves its fused kernels, and so gives other bits, if it sees a guard on any of them.
    """
    if isinstance(module, nn.TransformerEncoder):
        return needed_at_once(module.layers[0])
    return list(module.parameters()) if isinstance(module, nn.MultiheadAttention | nn.TransformerEncoderLayer) else []


def declared_layers(module: nn.Module, weights: dict[int, Weight]) -> list[list[Weight]]:
    """Guesses the layers where there is no example: each submodule's own tensors, in the order of declaration."""
    left, groups = dict(weights), []
    for part in module.modules():
        own = [*needed_at_once(part), *part.parameters(recurse=False), *part.buffers(recurse=False)]
        group = [left.pop(id(tensor)) for tensor in own if id(tensor) in left]
        groups += [[weight] for weight in group] if isinstance(part, nn.ParameterList | nn.ParameterDict) else [group]
    return [group for group in groups if group]


class Arena:
    """One pinned buffer with the host copy of every weight. Layers lie side by side, so that one copy moves many."""

    def __init__(self, layers: Sequence[Layer], weights: Sequence[Weight], device: torch.device) -> None:
        named = {weight.name: weight for weight in weights}
        self.layers = [[named[name] for name in layer.names] for layer in layers]
        ordered = list(itertools.chain.from_iterable(self.layers))
        *offsets, size = itertools.accumulate((weight.size for weight in ordered), initial=0)
        self.offsets = dict(zip(ordered, offsets, strict=True))
        self.memory = ops.pinned_empty((size,), torch.uint8, pin=device.type == "cuda")
        self.homes = {weight: self._home(weight) for weight in ordered}
        self._mapped = self._map(device)

    def _home(self, weight: Weight) -> Tensor:
        # With a storage of its own, or else whatever saves it would take all the weights for tied.
        own = torch.from_numpy(self.memory.numpy()[self.offsets[weight] :][: weight.size])
        return weight.view(own.untyped_storage(), 0).copy_(data_of(weight.tensor))

    def _map(self, device: torch.device) -> Tensor | None:
        if device.type != "cuda":
            return self.memory
        with torch.cuda.device(device):
            return ops.cuda_host(self.memory) if self.memory.is_pinned() else None

    @property
    def readable(self) -> bool:
        """Whether kernels can read the arena in place. Where pinning was refused they cannot, and the user was told."""
        return self._mapped is not None

    def in_place(self, weight: Weight) -> Tensor:
        """Returns a view of the weight's host copy that the device's kernels can read."""
        assert self._mapped is not None
        return weight.view(self._mapped.untyped_storage(), self.offsets[weight])
