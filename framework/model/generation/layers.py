"""Runs the stem and the blocks on the new tokens of several sequences, each with a cache of its own.

The sequences cross a layer together, end to end in one row, so its weights are uploaded once for all. Within the layer
each runs alone. So nothing is padded, and no answer depends on the other prompts.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from framework.model.batch import MicroBatch, TokenFeed
from framework.model.generation.cache import SequenceCache
from framework.model.kernels.rebinding import plain_functions
from framework.model.kernels.recurrences import scan_in_short_chunks
from framework.model.tokens import TokenChain
from framework.model.tracing.masks import attending_with
from framework.plan.saving import Saving

# Not cuDNN's, which builds a plan for each new length, and so for each token.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class NewTokens(NamedTuple):
    """The tokens of one sequence that a pass takes. Without a cache, they are the whole sequence."""

    ids: Sequence[int]
    cache: SequenceCache | None


class CachedLayers:
    """Takes a chain's place in one forward pass. Its blocks run eagerly, so the compiled graphs are left alone."""

    def __init__(self, chain: TokenChain, parts: Sequence[NewTokens]) -> None:
        self._chain = chain
        self._parts = parts
        self._feeds: list[TokenFeed] = []
        self.batch = _one_row([token for part in parts for token in part.ids])
        self.lengths = [len(part.ids) for part in parts]

    def feed(self, batch: MicroBatch) -> TokenFeed:
        """Returns the feed of the whole row, and keeps one for each sequence."""
        self._feeds = [self._chain.feed(_one_row(part.ids)) for part in self._parts]
        for feed, (ids, cache) in zip(self._feeds, self._parts, strict=True):
            feed.inputs |= cache.inputs(len(ids)) if cache else {}
        return self._chain.feed(batch)

    def sides(self, feed: TokenFeed) -> None:
        for own in self._feeds:
            self._chain.sides(own)

    def forward(self, layer: int, feed: TokenFeed, hidden: Tensor | None, keep: bool, saving: Saving) -> Tensor:
        if hidden is None:
            return torch.cat([self._chain.forward(layer, own, None) for own in self._feeds], 1)
        outputs = []
        for own, part, states in zip(self._feeds, self._parts, hidden.split(self.lengths, 1), strict=True):
            with part.cache.serving(layer - 1) if part.cache else contextlib.nullcontext():
                outputs.append(self._chain.forward_eagerly(layer, own, states))
        return torch.cat(outputs, 1)


class WiredLayers:
    """Takes a wired chain's place in one forward pass over whole sequences. Each is a micro-batch, and runs eagerly."""

    def __init__(self, chain: TokenChain, parts: Sequence[NewTokens]) -> None:
        self._chain = chain
        self.batches = [_one_row(part.ids) for part in parts]

    def feed(self, batch: MicroBatch) -> TokenFeed:
        return self._chain.feed(batch)

    def sides(self, feed: TokenFeed) -> None:
        self._chain.sides(feed)

    def forward(self, layer: int, feed: TokenFeed, hidden: Tensor | None, keep: bool, saving: Saving) -> Tensor:
        if hidden is None:
            return self._chain.forward(layer, feed, None)
        return self._chain.wired_forward_eagerly(layer, feed, hidden)


@contextlib.contextmanager
def with_own_code(chain: TokenChain) -> Iterator[None]:
    """Gives the model its own attention and recurrences back for a while, since training's kernels keep no cache."""
    config = chain.model.config.get_text_config()
    with (
        attending_with([config], chain.own_attention),
        sdpa_kernel(_ATTENTION_KERNELS),
        plain_functions(chain.model, {"mamba2_chunk_scan": scan_in_short_chunks}),
    ):
        yield


def _one_row(ids: Sequence[int]) -> MicroBatch:
    row = torch.tensor([ids])
    return MicroBatch(row, row)
