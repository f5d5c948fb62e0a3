"""Micro-batches of tokens, the limits on their size, and the feed that carries one through a chain."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor

from framework.model.tracing.replay import Recording
from framework.model.tracing.standins import Side
from framework.model.transforms import attention
from framework.model.wiring.steps import Wiring

IGNORE = -100
COMPILED_LENGTH_MULTIPLE = 64
_MICRO_BATCH_TOKENS = 8192


def usual_micro_batch_size(batch_size: int, length: int, depth: int, replicas: int) -> int:
    """Returns a default number of rows for a micro-batch, from the batch's shape and the layout of ranks."""
    rows = math.ceil(batch_size / replicas)
    # A pipeline is kept busy by having more micro-batches than positions.
    most_for_pipeline = rows if depth == 1 else rows // (2 * depth)
    most = max(min(_MICRO_BATCH_TOKENS // length, most_for_pipeline), 1)
    if replicas <= 1:
        return most
    # Even sizes give each replica as many micro-batches as the others, where that can be.
    micro_batches = math.ceil(rows / most)
    return math.ceil(rows / micro_batches)


@dataclass(frozen=True)
class Sequences:
    """The sequences of a micro-batch, for objectives that score each as a whole. A packed row holds several.

    Those of a group are neighbours: a pair's chosen sequence is number 2n here, and its rejected one 2n + 1.
    """

    of_token: Tensor  # the sequence that each token of each row belongs to, or -1 for padding
    numbers: Tensor  # where each sequence is among the rows of its data set
    labels: Tensor | None = None  # each one's class, or 1 if it is desirable and 0 if not
    values: Mapping[str, Tensor] = field(default_factory=dict)  # what passes before the step have found for each

    def __len__(self) -> int:
        return len(self.numbers)

    def to(self, device: torch.device) -> "Sequences":
        labels = None if self.labels is None else self.labels.to(device)
        values = {name: value.to(device) for name, value in self.values.items()}
        return Sequences(self.of_token.to(device), self.numbers.to(device), labels, values)


@dataclass(frozen=True)
class MicroBatch:
    """Rows of tokens that cross a layer together.

    They are padded on the right, where causal attention needs no mask. Labels are unshifted.
    """

    input_ids: Tensor
    labels: Tensor
    real: Tensor | None = None  # which tokens are not padding; by default, all
    position_ids: Tensor | None = None  # of packed rows: they start from 0 with each document
    longest: int | None = None  # a bound on those documents' lengths that holds for the whole run
    mask: Tensor | None = None  # for attention, where there is other padding than that
    sequences: Sequences | None = None
    teacher_states: Tensor | None = None  # in distillation, a row for each target
    # What the model's processor gives for these rows beside their tokens, such as `pixel_values`, on the CPU. Tensors
    # with an entry for each token are padded as `input_ids` is. It is None if no row has an image.
    image_inputs: Mapping[str, Tensor] | None = None

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.input_ids)

    @property
    def targets(self) -> int:
        """The number of tokens that the model is to predict."""
        return int((self.labels[:, 1:] != IGNORE).sum())


@dataclass(frozen=True)
class Limits:
    """The largest step that an engine must take."""

    micro_batches: int
    rows: int  # in a micro-batch
    length: int
    documents: int | None = None  # in a row, if rows are packed
    longest: int | None = None  # of those
    # A real micro-batch with the most image work that the run can have, if it has images. It may have fewer rows.
    with_images: MicroBatch | None = field(default=None, repr=False, compare=False)

    def __repr__(self) -> str:
        """Gives the images by their shapes. Cached timings are keyed by this text."""
        sizes = [f"{each.name}={getattr(self, each.name)}" for each in fields(self) if each.repr]
        images = self.with_images and self.with_images.image_inputs
        shapes = [f"{key}={list(tensor.shape)}" for key, tensor in (images or {}).items()]
        return f"Limits({', '.join(sizes + shapes)})"

    def shared_by(self, replicas: int) -> "Limits":
        """Returns the limits of one replica, when the micro-batches are divided among `replicas`."""
        return replace(self, micro_batches=-(-self.micro_batches // replicas))

    def largest(self, vocabulary: int) -> MicroBatch:
        """Makes up a micro-batch of the largest shape, for profiling."""
        # The tokens vary, since one row of an embedding that is hit by all makes its gradient slow.
        tokens = torch.arange(self.rows * self.length).view(self.rows, -1) % vocabulary
        if self.documents is None:
            return MicroBatch(tokens, tokens)
        even_length = -(-self.length // self.documents)
        document_length = min(even_length, self.longest or self.length)
        positions = torch.arange(self.length) % document_length
        return MicroBatch(tokens, tokens, None, positions.repeat(self.rows, 1), self.longest)


@dataclass(kw_only=True)
class Feed:
    """A micro-batch on the device, and what its layers keep between their passes."""

    sides: list[Side] | None = None
    wiring: Wiring | None = None  # of a wired chain, made with the sides
    buffers: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # as each layer's forward pass found them
    recordings: dict[int, Recording | None] = field(default_factory=dict)  # the same for its Python state
    graphs: dict[int, Any] = field(default_factory=dict)  # the outputs and input of kept blocks
    loads: list[Tensor] = field(default_factory=list)  # of the experts, from each block that has a router loss


@dataclass
class TokenFeed(Feed):
    """The feed of a causal language model, with its labels shifted and reduced to the targets."""

    input_ids: Tensor
    positions: Tensor  # of the tokens that predict a target, counted over all rows
    targets: Tensor
    real: Tensor  # 1 for each token that is not padding
    inputs: dict[str, Any]  # what else the model's `forward` is given
    sequences: Sequences | None = None
    teacher_states: Tensor | None = None

    @staticmethod
    def of(batch: MicroBatch, device: torch.device, variable_length: bool = False) -> "TokenFeed":
        """Moves a micro-batch to the device. `variable_length` adds the arguments of attention over packed rows."""
        following = torch.nn.functional.pad(batch.labels[:, 1:], (0, 1), value=IGNORE).flatten()
        positions = (following != IGNORE).nonzero().flatten()
        input_ids = batch.input_ids.to(device, torch.int64)
        targets = following[positions].to(device, torch.int64)
        real = torch.ones(input_ids.shape) if batch.real is None else batch.real.float()

        inputs: dict[str, Any] = {}
        position_ids = batch.position_ids
        if position_ids is not None:
            inputs["position_ids"] = position_ids.to(device)
        if batch.mask is not None:
            inputs["attention_mask"] = batch.mask.to(device)
        if variable_length:
            rows, length = input_ids.shape
            if position_ids is None:
                position_ids = torch.arange(length).expand(rows, -1)
            inputs |= attention.arguments(position_ids, batch.longest or length, device)
        sequences = None if batch.sequences is None else batch.sequences.to(device)
        taught = None if batch.teacher_states is None else batch.teacher_states.to(device)
        return TokenFeed(input_ids, positions.to(device), targets, real.flatten().to(device), inputs, sequences, taught)
