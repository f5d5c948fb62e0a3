"""The chain of a language model that reads images. Its vision tower and projector are part of the stem.

pass                 is given       the tower
side arguments       no pixels      does not run. If the blocks take image features, it runs hollow, for their shape
the stem, forward    pixels         runs
the stem, backward   pixels         if frozen, gives its result again. If trained, runs one block at a time
the head             no images      does not run
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from framework.model.batch import Limits, MicroBatch, TokenFeed
from framework.model.images.calls import Remembered, Work, checkpointed, hollow, remembering, shadowing, tensors_in
from framework.model.images.examples import copies_within, is_pixels, with_images_of
from framework.model.images.positions import multimodal_positions, rope_index_of
from framework.model.images.vision import Vision, run_stem, without_weights
from framework.model.tokens import ANY_LENGTH_ATTENTION, StemCost, TokenChain
from framework.model.tracing.probe import Trial
from framework.model.tracing.standins import Reached, call_model

_CPU = torch.device("cpu")
_TEMPORARIES = 3  # of an eager block, in sizes of its matmuls' results


class Pixels:
    """A micro-batch's images. They wait on the host, since only the stem's rank needs them, and only for a moment."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    def to(self, device: torch.device) -> dict[str, Tensor]:
        return {key: tensor.to(device) for key, tensor in self._tensors.items()}


@dataclass(kw_only=True)
class ImageFeed(TokenFeed):
    """The feed of a micro-batch that has images."""

    pixels: Pixels
    features: Remembered = field(default_factory=dict)  # of frozen parts, for the stem's backward pass


class ImageChain(TokenChain):
    """A `TokenChain` whose micro-batches may have images."""

    def __init__(self, model: Any, device: torch.device, compiled: bool, router_loss: float, vision: Vision) -> None:
        self.vision = vision
        self._tower_blocks = {name: model.get_submodule(name) for name in vision.blocks}
        self._image_modules = {name: model.get_submodule(name) for name in vision.modules}
        self.image_example = vision.example
        ids, images = vision.example.input_ids, dict(vision.example.image_inputs or {})

        def run() -> Tensor:
            with hollow(self._tower_blocks):
                return call_model(model, ids, **images).logits

        super().__init__(model, device, compiled, router_loss, Trial(run, _CPU, tuple(ids.shape)))
        # Each shortcut is taken only if the blocks then get what they get in the model's own call.
        own = self._side_tensors(images)
        self._rope_index = rope_index = rope_index_of(model)
        if rope_index and not self._gives(
            own, lambda: images | {"position_ids": multimodal_positions(rope_index, vision.example)}
        ):
            self._rope_index = None
        without_pixels = {key: value for key, value in images.items() if not is_pixels(key, value)}
        has_glue = bool(self.structure.pattern and self.structure.pattern.glue)  # such as adding image features
        self._sides_need_pixels = has_glue or not self._gives(own, lambda: without_pixels)
        # With cross-attention, a token that may see no image sees all, even the blanks that pad its row.
        self.takes_one_row = "cross_attention_mask" in images
        self._in_stem = False
        self._work: tuple[MicroBatch, Work] | None = None

    @property
    def facts(self) -> object:
        return super().facts, sorted(self.trained_by(0))

    def feed(self, batch: MicroBatch, device: torch.device | None = None) -> TokenFeed:
        device = device or self.device
        feed = super().feed(batch, device)
        if self._rope_index:  # also with no image, so that the blocks' compiled graphs serve both
            feed.inputs["position_ids"] = multimodal_positions(self._rope_index, batch).to(device)
        if not batch.image_inputs:
            return feed
        pixels = {key: value for key, value in batch.image_inputs.items() if is_pixels(key, value)}
        feed.inputs |= {key: value.to(device) for key, value in batch.image_inputs.items() if key not in pixels}
        return ImageFeed(**vars(feed), pixels=Pixels(pixels))

    def largest_batch(self, limits: Limits) -> MicroBatch:
        text = super().largest_batch(limits)
        return with_images_of(limits.with_images, text) if limits.with_images else text

    def stem_cost(self, limits: Limits) -> StemCost:
        real = limits.with_images
        if real is None:
            return StemCost()
        if self._work is None or self._work[0] is not real:
            with without_weights(self.model), hollow(self._tower_blocks) as work:
                run_stem(self.model, self.structure.blocks, real.input_ids, real.image_inputs or {})
            self._work = real, work
        work, copies = self._work[1], copies_within(limits.rows, real)
        held = sum(tensor.nbytes for tensor in (real.image_inputs or {}).values()) + _TEMPORARIES * work.in_a_block
        if not self._tower_trains:
            return StemCost(copies * work.flops, 0, copies * held)
        # The stem is recomputed, and then each block once more.
        return StemCost(copies * work.flops, 4 * copies * work.flops, copies * (held + work.block_inputs))

    def forward(self, layer: int, feed: TokenFeed, *args: Any, **kwargs: Any) -> Any:
        if layer or not isinstance(feed, ImageFeed):
            return super().forward(layer, feed, *args, **kwargs)
        feed.features.clear()
        with self._with_tower(feed):
            return super().forward(layer, feed, *args, **kwargs)

    def backward(self, layer: int, feed: TokenFeed, *args: Any, **kwargs: Any) -> Any:
        if layer or not isinstance(feed, ImageFeed):
            return super().backward(layer, feed, *args, **kwargs)
        with self._with_tower(feed):
            return super().backward(layer, feed, *args, **kwargs)

    def call(self, feed: TokenFeed) -> Any:
        if not isinstance(feed, ImageFeed) or not (self._in_stem or self._sides_need_pixels):
            return super().call(feed)
        with_pixels = replace(feed, inputs=feed.inputs | feed.pixels.to(feed.input_ids.device))
        with contextlib.nullcontext() if self._in_stem else hollow(self._tower_blocks):
            return super().call(with_pixels)

    @functools.cached_property
    def _tower_trains(self) -> bool:
        """Whether a gradient passes through the tower's blocks."""
        holders = self.vision.holders(self.vision.tower)
        return any(weight.requires_grad for path in holders for weight in self.model.get_submodule(path).parameters())

    @contextlib.contextmanager
    def _with_tower(self, feed: ImageFeed) -> Iterator[None]:
        """Has the stem's calls run the real tower."""
        self.sides(feed)  # which may need a call of the other kind
        with contextlib.ExitStack() as stack:
            stack.enter_context(sdpa_kernel(ANY_LENGTH_ATTENTION))
            if self._tower_trains:
                stack.enter_context(checkpointed(self._tower_blocks))
            if self.model.training and self.trained_by(0):
                stack.enter_context(remembering(self._image_modules, feed.features, self.device))
            stack.callback(setattr, self, "_in_stem", False)
            self._in_stem = True
            yield

    def _side_tensors(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """Returns all the tensors that the blocks are given, in a trial on the example's tokens with these inputs."""
        found: list[Tensor] = []
        blocks = dict(zip(self.structure.blocks, self.blocks, strict=True))

        def note(name: str, forward: Any, args: Any, kwargs: Any) -> Any:
            hidden, *others = tensors_in((args, kwargs))
            found.extend(others)
            if blocks[name] is self.blocks[-1]:
                raise Reached
            return self.as_result(self.structure.blocks.index(name), hidden)

        with (
            without_weights(self.model),
            hollow(self._tower_blocks),
            shadowing(blocks, note),
            contextlib.suppress(Reached),
        ):
            call_model(self.model, self.vision.example.input_ids, **inputs)
        return found

    def _gives(self, wanted: list[Tensor], inputs: Callable[[], Mapping[str, Tensor]]) -> bool:
        """Whether the blocks get the `wanted` tensors in a trial with what the function `inputs` makes."""
        try:
            found = self._side_tensors(inputs())
        except Exception:  # a model's code may raise anything
            return False
        return len(found) == len(wanted) and all(map(torch.equal, found, wanted))
