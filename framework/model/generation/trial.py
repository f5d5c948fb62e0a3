"""Finds out by trial whether a model gives the same result with a cache as it does on the whole sequence."""

import contextlib
import enum
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from framework.errors import first_line
from framework.model.batch import MicroBatch
from framework.model.generation.cache import SequenceCache
from framework.model.generation.layers import with_own_code
from framework.model.tensors import caches_restored
from framework.model.tokens import TokenChain
from framework.model.tracing.standins import Reached, Side, call_model, call_real_block, hidden_state, standing_in
from framework.model.transforms.on_noise import additions, on_noise
from framework.ops.device import own_random_state

_TOKENS = torch.tensor([[5, 9, 4, 7, 8, 6, 11, 3, 10, 12]])
_TOLERANCE = 1e-3  # as a share of what a layer adds


class Caching(enum.Enum):
    """What a model can take once its cache holds something."""

    ANY_TOKENS = enum.auto()
    ONE_TOKEN = enum.auto()  # some recurrent layers start afresh when they are given more
    NONE = enum.auto()


_PASSES = {Caching.ANY_TOKENS: (5, 3, 1, 1), Caching.ONE_TOKEN: (7, 1, 1, 1)}  # how many tokens each takes


def caching_of(chain: TokenChain) -> tuple[Caching, str]:
    """Returns how far the cache serves this model and, if it does not, the reason."""
    if chain.wired:  # keys that blocks share would have the cache's length, and outgrow their slots
        return Caching.NONE, "more than the hidden state passes between its blocks"
    obstacle = ""
    for caching, counts in _PASSES.items():
        try:
            obstacle = _difference(chain, counts)
        except Exception as error:  # a model's code may raise anything
            obstacle = f"a trial failed ({first_line(error)})"
        if not obstacle:
            return caching, ""
    return Caching.NONE, obstacle


@torch.no_grad()
def _difference(chain: TokenChain, counts: Sequence[int]) -> str:
    """Says where passes of so many tokens give another result than one pass over all, or returns ""."""
    found: dict[str, list[Tensor]] = defaultdict(list)
    with own_random_state(_TOKENS.device), with_own_code(chain), on_noise(chain, _TOKENS.shape[1]) as hidden:
        wanted = additions(chain, MicroBatch(_TOKENS, _TOKENS), hidden)
        cache = SequenceCache(chain.model, hidden.device, math.inf)
        if cache.blocks != len(chain.blocks):
            return f"its cache has {cache.blocks} layers for {len(chain.blocks)} blocks"
        for start, stop in itertools.pairwise([0, *itertools.accumulate(counts)]):
            added = _cached_additions(chain, wanted, cache, _TOKENS[:, start:stop], hidden[:, start:stop])
            for layer, values in added.items():
                found[layer].append(values)
    for layer, values in wanted.items():
        if not (torch.cat(found[layer], 1) - values).norm() <= _TOLERANCE * values.norm():
            return f"in {layer}, the cache changes the result"
    return "" if len(wanted) > 1 else "its blocks could not be tried"


def _cached_additions(
    chain: TokenChain, layers: Collection[str], cache: SequenceCache, ids: Tensor, given: Tensor
) -> dict[str, Tensor]:
    """Does what `additions` does, for the layers that it named, and for tokens that follow those in the cache."""
    found: dict[str, Tensor] = {}

    def run(index: int, hidden: Tensor, side: Side) -> Any:
        found.setdefault("the stem", hidden)
        if (name := f"block {index}") in layers:
            with cache.serving(index):
                found[name] = hidden_state(call_real_block(chain.blocks[index], given.clone(), side)) - given
        if len(found) == len(layers):
            raise Reached
        return chain.as_result(index, hidden)

    with standing_in(chain.blocks, run), caches_restored(list(chain.model.modules())), contextlib.suppress(Reached):
        call_model(chain.model, ids, **cache.inputs(ids.shape[1]))
    cache.advance(ids.shape[1])
    return found
