"""One sequence's key-value cache, for blocks that run apart from the model's `forward` and on several ranks.

The model's `forward` reads the cache only for its length, to build masks and positions. It may ask any layer, and most
layers are on other ranks or in host memory. So the model is given an *outline*: a transformers cache whose layers have
the right lengths, and one zero for each token. A block's real layer takes its place while that block runs:

    making side arguments     o1  o2  o3  o4          o: the outline's layer
    running block 2           o1  K2  o3  o4          K: the real keys and values, or the recurrent state
    after the pass            o1+ o2+ o3+ o4+         +: longer by the tokens of the pass
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from framework.ops.torch_private import tree_leaves, tree_map_only

_ARGUMENTS = ("past_key_values", "cache_params", "cache")  # under which a model's `forward` may take its cache
_CPU = torch.device("cpu")


class SequenceCache:
    """What this rank's blocks remember of one sequence."""

    def __init__(self, model: Any, device: torch.device, device_bytes: float) -> None:
        """Up to `device_bytes` stay on the device. The other layers wait in host memory, until their block runs."""
        parameters = inspect.signature(model.forward).parameters
        arguments = [name for name in _ARGUMENTS if name in parameters]
        if not arguments:
            raise TypeError("its forward takes no cache")
        self.length = 0
        self._argument = arguments[0]
        self._takes_positions = "position_ids" in parameters
        self._device = device
        self._device_bytes = device_bytes
        self._outline = transformers.DynamicCache(config=model.config)
        self._layers = transformers.DynamicCache(config=model.config).layers
        self._sizes_on_device: dict[int, int] = {}

    @property
    def blocks(self) -> int:
        """How many blocks it has a layer for."""
        return len(self._layers)

    def inputs(self, count: int) -> dict[str, Any]:
        """Returns the arguments with which the model's `forward` takes the next `count` tokens."""
        inputs = {"use_cache": True, self._argument: self._outline}
        if self._takes_positions:
            inputs["position_ids"] = torch.arange(self.length, self.length + count, device=self._device)[None]
        return inputs

    @contextlib.contextmanager
    def serving(self, block: int) -> Iterator[None]:
        """Puts a block's real layer into the cache that the side arguments hold, for the length of a `with` block."""
        layer, outlined = self._layers[block], self._outline.layers[block]
        if self._sizes_on_device.pop(block, None) is None:
            _move(layer, self._device)
        self._outline.layers[block] = layer
        try:
            yield
        finally:
            self._outline.layers[block] = outlined
        size = sum(leaf.untyped_storage().nbytes() for leaf in tree_leaves(vars(layer)) if isinstance(leaf, Tensor))
        if size + sum(self._sizes_on_device.values()) <= self._device_bytes:
            self._sizes_on_device[block] = size
        else:
            _move(layer, _CPU)

    def advance(self, count: int) -> None:
        """Notes that all blocks, on all ranks, have taken `count` more tokens."""
        self.length += count
        keys, inputs = torch.zeros(1, 1, count, 1), torch.zeros(1, 1, count)
        for layer in self._outline.layers:
            if isinstance(layer, CacheLayerMixin):
                layer.update(keys, keys)
            if isinstance(layer, LinearAttentionCacheLayerMixin):
                for state in range(layer.number_of_states):
                    layer.update_conv_state(inputs, state)


def _move(layer: Any, device: torch.device) -> None:
    """Moves a layer's tensors, except its counters. It copies on the current stream, and the host waits for that."""
    vars(layer).update(tree_map_only(Tensor, lambda tensor: tensor.to(device) if tensor.ndim else tensor, vars(layer)))
