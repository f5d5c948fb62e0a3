"""Runs each block's MLP over a few tokens at a time, for rows whose activations would not fit otherwise.

Each tile is recomputed in the backward pass, so only one tile's activations exist at once.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from framework.model.tensors import substituted
from framework.model.tracing.noise import Noise

_NAMES = ("mlp", "feed_forward", "ffn")
_TILE_TOKENS = 8192
_MOST_TILES = 8  # each is compiled apart, and adds a rounding to the weights' gradients


class Tiled(nn.Module):
    """A mixin that runs an MLP over its tokens in `tiles` parts. It goes before the MLP's own class in the bases."""

    tiles: int

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        untiled = super().forward
        if args or kwargs:
            return untiled(hidden, *args, **kwargs)
        tiles = hidden.flatten(0, 1)[None].chunk(self.tiles, 1)
        run = functools.partial(checkpoint, untiled, use_reentrant=False) if torch.is_grad_enabled() else untiled
        return torch.cat([run(tile) for tile in tiles], 1)[0].unflatten(0, hidden.shape[:2])


def tiles_for(tokens: int) -> int:
    """Returns how many tiles a micro-batch of this many tokens is cut into."""
    return min(math.ceil(tokens / _TILE_TOKENS), _MOST_TILES)


def tile_mlps(blocks: list[nn.Module], features: tuple[int, ...], tiles: int) -> int:
    """Makes the blocks' MLPs run in tiles, and returns how many do. One that mixes tokens is left as it is."""
    mlps = [child for block in dict.fromkeys(blocks) for name, child in block.named_children() if name in _NAMES]
    examples = {type(mlp): mlp for mlp in mlps}
    alone = {kind: _treats_tokens_alone(mlp, features) for kind, mlp in examples.items()}
    mlps = [mlp for mlp in mlps if alone[type(mlp)]]
    # One class for all like blocks, so that they still share their graphs.
    classes = {kind: type(kind.__name__, (Tiled, kind), {"tiles": tiles}) for kind in alone}
    for mlp in mlps:
        mlp.__class__ = classes[type(mlp)]
    return len(mlps)


def has_tiles(block: nn.Module) -> bool:
    return any(isinstance(child, Tiled) for child in block.children())


@torch.no_grad()
def _treats_tokens_alone(mlp: nn.Module, features: tuple[int, ...]) -> bool:
    """Whether the MLP gives the same result for a row as for its two halves, on random weights."""
    if next(mlp.buffers(), None) is not None:  # it may count its calls there
        return False
    generator = torch.Generator().manual_seed(0)
    training = mlp.training
    hidden = torch.randn(1, 6, *features, generator=generator)
    try:
        mlp.eval()
        weights = {name: Noise.like(weight, generator) for name, weight in mlp.named_parameters()}
        with substituted(mlp, weights):
            whole = mlp(hidden)
            halves = torch.cat([mlp(half) for half in hidden.chunk(2, 1)], 1)
        return bool((whole - halves).norm() <= 1e-4 * whole.norm())
    except Exception:  # it takes or gives more than a hidden state
        return False
    finally:
        mlp.train(training)
