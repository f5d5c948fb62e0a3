"""Generates tokens from streamed weights. Each new token is one run of the engine's evaluation program."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from framework.engine.engine import Engine
from framework.errors import warn_once
from framework.model.generation.cache import SequenceCache
from framework.model.generation.layers import CachedLayers, NewTokens, WiredLayers, with_own_code
from framework.model.generation.trial import Caching, caching_of
from framework.model.hf.source import position_limit
from framework.model.tokens import TokenChain
from framework.objectives.objective import Finder
from framework.ops.device import has_bf16_kernels

Choose = Callable[[Tensor], int]  # picks the next token from its logits. It must do so alike on every rank

MOST_AT_ONCE = 512  # of one sequence's tokens in a pass, so that eager code's temporaries stay small
_MOST_FOR_MAMBA = 128  # whose plain scan holds a state for each token
_MOST_SCORES = 1 << 24  # over all heads, where attention is not fused and so holds them all


def most_likely(logits: Tensor) -> int:
    return int(logits.argmax())


@dataclass(eq=False)
class Continuation:
    """A prompt, and the tokens that have been added to it."""

    tokens: list[int]
    cache: SequenceCache | None  # of the first of those

    @property
    def unread(self) -> list[int]:
        """The tokens that have to cross the model before the next can be chosen."""
        return self.tokens[self.cache.length if self.cache else 0 :]


class LastLogits(Finder):
    """Finds the logits that follow each of the sequences that lie end to end in a row. By default that is one."""

    def __init__(self, lengths: Sequence[int] = ()) -> None:
        self._lengths = lengths

    def find(self, chain: Any, feed: Any, hidden: Tensor) -> Tensor:
        last = torch.stack([states[-1] for states in hidden[0].split(list(self._lengths) or hidden.shape[1])])
        return chain.logits(last).float()


class Generator:
    """Continues prompts with a chain's model. Every rank makes the same calls, and gets the same tokens."""

    def __init__(self, chain: TokenChain, pass_tokens: int, row_length: int | None = None) -> None:
        """Tries the model's cache, which needs no weights.

        `pass_tokens` is the size of the engine's micro-batch, and `row_length` that of its rows, if it has several.
        """
        self._row_length = row_length
        self._chain = chain
        self._pass_tokens = pass_tokens
        has_mamba = any("Mamba" in type(module).__name__ for module in chain.model.modules())
        self._most = _MOST_FOR_MAMBA if has_mamba else MOST_AT_ONCE
        self.caching, obstacle = caching_of(chain)
        if obstacle:
            warn_once(
                f"{type(chain.model).__name__} generates without a key-value cache, since {obstacle}. Each new token "
                f"recomputes all before it, which is slower. A prompt and its reply may have {self.longest:,} tokens "
                "together. For longer texts, load the export in transformers or vLLM."
            )

    @property
    def longest(self) -> int | None:
        """The most tokens that a prompt and its continuation may have together, if there is a limit."""
        config = self._chain.model.config.get_text_config()
        limits = [position_limit(self._chain.model)]
        rotary = getattr(config, "rope_parameters", None) or {}
        if rotary.get("rope_type") == "longrope":  # whose frequencies change there, and spoil the cached keys
            limits.append(rotary.get("original_max_position_embeddings"))
        if self.caching is Caching.NONE:
            limits.append(self._pass_tokens)
        if self._chain.wired:  # a boundary may grow faster than the row, and its slot is for the planned one
            limits.append(self._row_length)
        return min(filter(None, limits), default=None)

    def start(self, prompt: Sequence[int], cache_bytes: int, earlier: Continuation | None = None) -> Continuation:
        """Returns a continuation of the prompt. Of its cache, `cache_bytes` may stay on the device.

        It takes over the cache of an `earlier` one, if the prompt begins with what that holds.
        """
        tokens = list(prompt)
        if self.caching is Caching.NONE:
            return Continuation(tokens, None)
        if earlier and earlier.cache and self.caching is Caching.ANY_TOKENS:
            known = earlier.cache.length
            if known < len(tokens) and tokens[:known] == earlier.tokens[:known]:
                return Continuation(tokens, earlier.cache)
        return Continuation(tokens, SequenceCache(self._chain.model, self._chain.device, cache_bytes))

    def generate(
        self,
        engine: Engine,
        continuations: Sequence[Continuation],
        most: int,
        stop_tokens: Collection[int],
        choose: Choose = most_likely,
    ) -> Iterator[None]:
        """Adds tokens to each continuation, until one is a stop token or there are `most`. Yields after each pass."""
        ends = {each: len(each.tokens) + most for each in continuations}
        while ends:
            counts = self._counts(list(ends))
            complete = {each for each, count in counts.items() if count == len(each.unread)}
            for each, logits in zip(counts, self._take(engine, counts), strict=True):
                if each in complete:
                    each.tokens.append(choose(logits))
                    if each.tokens[-1] in stop_tokens or len(each.tokens) == ends[each]:
                        del ends[each]
            yield

    def _take(self, engine: Engine, counts: dict[Continuation, int]) -> Tensor:
        """Takes so many of each one's unread tokens across the model. Returns the logits that follow them."""
        parts = [NewTokens(each.unread[:count], each.cache) for each, count in counts.items()]
        if self._chain.wired:
            apart = WiredLayers(self._chain, parts)
            with with_own_code(self._chain):
                return torch.cat(engine.find(apart.batches, LastLogits(), apart))
        layers = CachedLayers(self._chain, parts)
        with with_own_code(self._chain):
            [logits] = engine.find([layers.batch], LastLogits(layers.lengths), layers)
        for ids, cache in parts:
            if cache:
                cache.advance(len(ids))
        return logits

    def _counts(self, continuations: Sequence[Continuation]) -> dict[Continuation, int]:
        """Shares a pass's tokens out. A prompt that gets too few goes on in the next pass."""
        counts, room = {}, self._pass_tokens
        for each in sorted(continuations, key=lambda each: len(each.unread)):
            count = len(each.unread)
            if each.cache:
                count = min(count, room, self._most_at_once(each.cache.length, len(each.tokens)))
            if 0 < count <= room:
                counts[each] = count
                room -= count
        return counts

    def _most_at_once(self, cached: int, length: int) -> int:
        chain = self._chain
        if cached and self.caching is Caching.ONE_TOKEN:
            return 1
        if chain.own_attention == "sdpa" and has_bf16_kernels(chain.structure.inputs[1].dtype, chain.device):
            return self._most
        heads = getattr(chain.model.config.get_text_config(), "num_attention_heads", None) or 1
        return min(max(_MOST_SCORES // (heads * length), 1), self._most)
