"""Finds weights that hold a NaN or an infinity."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from framework.checkpoint.parts import Piece
from framework.checkpoint.pieces import WEIGHTS, key_of
from framework.distributed.world import World
from framework.model.chain import Chain


def first_not_finite(tensors: Mapping[str, Tensor], buffers: Collection[str] = ()) -> str | None:
    """Returns the name of the first tensor that holds a NaN or an infinity, if any does.

    Those named in `buffers` may hold infinities, as masks do.
    """
    for name, tensor in tensors.items():
        if not tensor.is_floating_point() or not tensor.numel():
            continue
        values = tensor.detach() if tensor.itemsize > 1 else tensor.float()  # FP8 has no reductions
        # A NaN reaches both extremes, and unlike `isfinite` they need no memory.
        extremes = torch.stack(torch.aminmax(values))
        spoiled = extremes.isnan() if name in buffers else ~extremes.isfinite()
        if spoiled.any():
            return name
    return None


def diverged_parameter(world: World, chain: Chain, pieces: Mapping[str, Piece]) -> str | None:
    """Returns the name of a trained parameter that is not finite on some rank, if any. Every rank calls this."""
    trained = [name for bundle in chain.bundles if bundle.layout.trainable for name in bundle.layout.names]
    own = {name: pieces[key].values for name in trained if (key := key_of(name, WEIGHTS)) in pieces}
    return next(filter(None, world.gather(first_not_finite(own))), None)
