"""The chain of a causal language model, whose head gives logits for a few tokens at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from framework.errors import require
from framework.model.batch import Limits, MicroBatch, TokenFeed
from framework.model.chain import Chain
from framework.model.hf.classifier import is_classifier
from framework.model.hf.source import config_values
from framework.model.router import Router, Routing
from framework.model.tensors import caches_restored, substituted
from framework.model.tracing.masks import without_masks
from framework.model.tracing.probe import Trial, blocks_in, blocks_path, device_markers
from framework.model.tracing.standins import StandIn, call_model, hidden_state
from framework.model.transforms.attention import is_variable_length

_MANY_TOKENS = 16384
# Not cuDNN's kernel, which builds a plan for each new length.
ANY_LENGTH_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class StemCost(NamedTuple):
    """An estimate of what the stem takes for the largest micro-batch. Looking tokens up is free."""

    forward_flops: float = 0
    backward_flops: float = 0
    temporaries: int = 0  # in bytes


class TokenChain(Chain[MicroBatch, TokenFeed]):
    """The chain of a transformers causal language model, or of its sequence classifier.

    An objective calls `logits` to run its head.
    """

    image_example: MicroBatch | None = None  # one short row with an image, for trials, if the chain takes images
    takes_one_row = False  # whether a row's result would depend on the other rows of its micro-batch

    def __init__(
        self, model: Any, device: torch.device, compiled: bool, router_loss: float = 0.0, trial: Trial | None = None
    ) -> None:
        super().__init__(model, device, compiled, trial or Trial.on_tokens(model), blocks_in(model, blocks_path(model)))
        self.vocabulary = self.structure.result[-1]  # how many logits a token has: for a classifier, its labels
        self.own_attention: str = model.config.get_text_config()._attn_implementation  # before any is put in its place
        self.router = Router.of(model, router_loss) if router_loss else None
        self._routed = [bool(self.router and self.router.modules & {*block.modules()}) for block in self.blocks]
        self._markers = device_markers(model, self.structure, device)

    @property
    def facts(self) -> object:
        return config_values(self.model)

    @property
    def takes_images(self) -> bool:
        return self.image_example is not None

    def feed(self, batch: MicroBatch, device: torch.device | None = None) -> TokenFeed:
        return TokenFeed.of(batch, device or self.device, is_variable_length(self.model))

    def largest(self, limits: Limits) -> TokenFeed:
        return self.feed(self.largest_batch(limits))

    def largest_batch(self, limits: Limits) -> MicroBatch:
        """Makes up a micro-batch of the largest shape."""
        embedded = self.model.get_input_embeddings().weight.shape[0]
        return limits.largest(embedded if is_classifier(self.model) else min(self.vocabulary, embedded))

    def stem_cost(self, limits: Limits) -> StemCost:
        return StemCost()

    def require_within(self, batches: Sequence[MicroBatch], limits: Limits) -> None:
        shapes = [tuple(batch.input_ids.shape) for batch in batches]
        fits = all(0 < rows * length <= limits.rows * limits.length for rows, length in shapes)
        require(fits, f"Micro-batches of shapes {shapes} exceed {limits}")

    def shape(self, feed: TokenFeed, layer: int) -> tuple[int, ...]:
        return *feed.input_ids.shape, *self.structure.inputs[layer].features

    def logits_chunk(self, tokens: int, compiled: bool) -> int:
        """How many tokens' logits may exist at once, in a micro-batch of `tokens`, under a compiled or eager loss.

        Larger chunks mean fewer passes over the head's gradient.
        """
        most_logits = 3 << (27 if compiled else 25)  # eager code holds several fp32 copies
        if tokens >= _MANY_TOKENS:
            most_logits *= 2  # the blocks of such a micro-batch need that room anyway
        return next((size for size in (4096, 2048, 1024, 512, 256) if size * self.vocabulary <= most_logits), 128)

    def logits(self, states: Tensor) -> Tensor:
        """Runs the model's own head on some tokens' outputs of the last block, as tokens x features."""
        tensors = self._absent_in_head | self._buffer_copies(0) | self._buffer_copies(self.head)
        # The head treats each token alone, so tokens go in as rows of length one, and no mask grows with them.
        input_ids = torch.zeros(len(states), 1, dtype=torch.int64, device=self.device)
        with (
            substituted(self.model, tensors),
            without_masks(self._masking_configs),
            self._past_blocks(states[:, None]) as skip,
            self._standing_in(skip),
        ):
            return call_model(self.model, input_ids).logits.flatten(0, -2)  # a classifier's have no length

    def forward_eagerly(self, layer: int, feed: TokenFeed, hidden: Tensor) -> Tensor:
        """Runs a block without its compiled graphs, which were made for other shapes and for no cache."""
        side = self.sides(feed)[layer - 1]
        with caches_restored(self._caches[layer]):
            output = hidden_state(self.blocks[layer - 1](hidden.clone(), *side.args, **side.kwargs))
        if self.router:
            self.router.logits.clear()  # which its hooks have collected
        return output

    def call(self, feed: TokenFeed) -> Any:
        """Calls the model's own `forward` on the micro-batch. The caller stands in for the blocks and the weights."""
        return call_model(self.model, feed.input_ids, **feed.inputs)

    def _call(self, feed: TokenFeed) -> Any:
        return self.call(feed)

    @contextlib.contextmanager
    def _standing_in(self, stand_in: StandIn) -> Iterator[None]:
        with substituted(self.model, self._markers), super()._standing_in(stand_in):
            yield

    def _routing(self, index: int, feed: TokenFeed) -> Routing | None:
        return self.router.routing(feed.real) if self.router and self._routed[index] else None
