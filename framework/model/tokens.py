"""The chain of a causal language model, whose loss is taken over a few tokens at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from framework.errors import require
from framework.model.batch import Limits, MicroBatch, TokenFeed
from framework.model.blocks import differentiate
from framework.model.chain import Accumulate, Chain
from framework.model.hf.source import config_values
from framework.model.router import Router, Routing
from framework.model.tensors import substituted
from framework.model.tracing.masks import without_masks
from framework.model.tracing.probe import Trial, blocks_in, blocks_path, device_markers
from framework.model.tracing.standins import Side, StandIn, call_model
from framework.model.transforms.attention import is_variable_length
from framework.objectives.cross_entropy import Loss


class TokenChain(Chain[MicroBatch, TokenFeed]):
    def __init__(self, model: Any, device: torch.device, compiled: bool, router_loss: float = 0.0) -> None:
        super().__init__(model, device, compiled, Trial.on_tokens(model), blocks_in(model, blocks_path(model)))
        self.vocabulary = self.structure.result[-1]
        self.router = Router.of(model, router_loss) if router_loss else None
        self._routed = [bool(self.router and self.router.modules & {*block.modules()}) for block in self.blocks]
        self._loss = Loss(self.vocabulary, compiled)
        self._markers = device_markers(model, self.structure, device)

    @property
    def facts(self) -> object:
        return config_values(self.model)

    def feed(self, batch: MicroBatch) -> TokenFeed:
        return TokenFeed.of(batch, self.device, is_variable_length(self.model))

    def largest(self, limits: Limits) -> TokenFeed:
        return self.feed(limits.largest(min(self.vocabulary, self.model.get_input_embeddings().weight.shape[0])))

    def require_within(self, batches: Sequence[MicroBatch], limits: Limits) -> None:
        shapes = [tuple(batch.input_ids.shape) for batch in batches]
        fits = all(0 < rows * length <= limits.rows * limits.length for rows, length in shapes)
        require(fits, f"Micro-batches of shapes {shapes} exceed {limits}")

    def shape(self, feed: TokenFeed, layer: int) -> tuple[int, ...]:
        return *feed.input_ids.shape, *self.structure.inputs[layer].features

    def loss_chunk(self, tokens: int) -> int:
        return self._loss.chunk(tokens)

    def loss(self, feed: TokenFeed, hidden: Tensor) -> Tensor:
        with torch.no_grad():
            states = hidden.flatten(0, 1)
            parts = [self._loss(self._logits(states[at]), targets, None)[0] for at, targets in self._chunks(feed)]
        return self._total(parts)

    def loss_and_gradient(
        self, feed: TokenFeed, hidden: Tensor, scale: Tensor, gradient: Tensor, accumulate: Accumulate
    ) -> Tensor:
        weights = self.trained_by(self.head)

        @torch.enable_grad()
        def one_chunk(positions: Tensor, targets: Tensor) -> Tensor:
            states = hidden.flatten(0, 1)[positions].requires_grad_()
            logits = self._logits(states)
            loss, logits_gradient = self._loss(logits, targets, scale)
            assert logits_gradient is not None
            edge = get_gradient_edge(logits)
            del logits  # which makes room for the head's gradient
            states_gradient, gradients = differentiate([edge], [logits_gradient], states, weights)
            del logits_gradient
            gradient.flatten(0, 1).index_copy_(0, positions, states_gradient)
            accumulate(gradients)
            return loss

        gradient.zero_()
        return self._total([one_chunk(positions, targets) for positions, targets in self._chunks(feed)])

    def _call(self, feed: TokenFeed) -> Any:
        return call_model(self.model, feed.input_ids, **feed.inputs)

    def _logits(self, states: Tensor) -> Tensor:
        """The head treats each token alone, so tokens go in as rows of length one, and no mask grows with them."""
        absent, copies = self._absent_in_head, self._buffer_copies(0) | self._buffer_copies(self.head)
        input_ids = torch.zeros(len(states), 1, dtype=torch.int64, device=self.device)

        def skip(index: int, hidden: Tensor, side: Side) -> Any:
            return self.as_result(index, states[:, None].clone() if index == len(self.blocks) - 1 else hidden)

        with substituted(self.model, absent | copies), without_masks(self._masking_configs), self._standing_in(skip):
            return call_model(self.model, input_ids).logits.flatten(0, 1)

    @contextlib.contextmanager
    def _standing_in(self, stand_in: StandIn) -> Iterator[None]:
        with substituted(self.model, self._markers), super()._standing_in(stand_in):
            yield

    def _routing(self, index: int, feed: TokenFeed) -> Routing | None:
        return self.router.routing(feed.real) if self.router and self._routed[index] else None

    def _chunks(self, feed: TokenFeed) -> list[tuple[Tensor, Tensor]]:
        starts = range(0, len(feed.targets), self._loss.chunk(feed.input_ids.numel()))
        return [(feed.positions[at : at + starts.step], feed.targets[at : at + starts.step]) for at in starts]

    def _total(self, parts: list[Tensor]) -> Tensor:
        return sum(parts, torch.zeros((), dtype=torch.float64, device=self.device))
