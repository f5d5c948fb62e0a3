"""Runs each kind of layer once before any weights load, to compile it and to measure its temporaries."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from framework.model.batch import Feed, Limits, MicroBatch
from framework.model.chain import Chain
from framework.model.tensors import substituted
from framework.ops.device import own_random_state, peak_of
from framework.sizes import round_up

_MIB = 1 << 20


@dataclass(frozen=True)
class Workspace:
    """Memory for temporaries, in the allocator's two pools."""

    large: int = 0
    small: int = 0


def rehearse(chain: Chain, layers: Iterable[int], limits: Limits) -> Workspace:
    """On the CPU, temporaries are ordinary host memory, and are not planned."""
    device = chain.device
    if device.type != "cuda":
        return Workspace()
    _claim_library_workspaces(device)
    tokens = torch.ones(limits.rows, limits.length, dtype=torch.int64)
    feed = Feed.of(MicroBatch(tokens, tokens), device)
    kinds = {_kind(chain, feed, layer): layer for layer in layers}
    with own_random_state(device), torch.no_grad():
        peaks = [_rehearse_layer(chain, feed, layer) for layer in kinds.values()]
    tensors = [feed.input_ids, feed.positions, feed.targets, *tree_leaves(chain.sides(feed))]
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if isinstance(t, Tensor)}
    feeds = limits.micro_batches * sum(sizes.values())
    small_feeds = limits.micro_batches * sum(min(size, _MIB) for size in sizes.values())
    # A quarter more for fragmentation, and room for a resident update's temporaries.
    large = max(peak for peak, _ in peaks) * 5 // 4 + feeds + 192 * _MIB
    # Shorter rows turn large blocks into small ones.
    small = max(peak for _, peak in peaks) * 2 + small_feeds + 64 * _MIB
    return Workspace(round_up(large, 2 * _MIB), round_up(small, 2 * _MIB))


def _claim_library_workspaces(device: torch.device) -> None:
    """cuBLAS keeps a block for each thread. Cut later from a large cached segment, it would pin all of that."""
    weight = torch.ones(16, 16, device=device, requires_grad=True)
    with torch.enable_grad():
        torch.nn.functional.linear(weight, weight, weight[0]).sum().backward()


def _kind(chain: Chain, feed: Feed, layer: int) -> object:
    if layer in (0, chain.head):
        return layer
    shapes = tuple(parameter.shape for parameter in chain.blocks[layer - 1].parameters())
    sides = tuple(getattr(leaf, "shape", None) for leaf in tree_leaves(chain.sides(feed)[layer - 1]))
    return type(chain.blocks[layer - 1]), shapes, sides


def _rehearse_layer(chain: Chain, feed: Feed, layer: int) -> tuple[int, int]:
    def noise(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.zeros(shape, dtype=dtype, device=chain.device)
        return tensor.normal_(std=0.02) if dtype.is_floating_point else tensor

    def hidden_state(at: int) -> Tensor:
        boundary = chain.structure.inputs[at]
        return noise((*feed.input_ids.shape, *boundary.features), boundary.dtype)

    hidden = hidden_state(layer) if layer > 0 else None
    gradient = hidden_state(min(layer + 1, chain.head))
    scale = torch.tensor(1.0, device=chain.device)

    def work() -> None:
        if hidden is not None and layer == chain.head:
            chain.loss_and_gradient(feed, hidden, scale, gradient, lambda gradients: None)
        else:
            chain.forward(layer, feed, hidden)
            chain.backward(layer, feed, hidden, gradient, lambda gradients: None)

    layouts = [bundle.layout for bundle in chain.bundles if layer in bundle.layers]
    for layout in layouts:
        chain.bind(layout.views(noise((layout.count,), layout.dtype)))
    buffers = {name: buffer.clone() for name, buffer in chain.stored_buffers(layer).items()}
    try:
        with substituted(chain.model, buffers):
            work()  # compiling takes memory that later runs do not
            return peak_of(work, chain.device)
    finally:
        chain.unbind(name for layout in layouts for name in layout.names)
