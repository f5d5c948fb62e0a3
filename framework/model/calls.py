"""Calls a model's own `forward` in parts, with stand-ins for its blocks. `tracing/standins.py` explains how."""

import contextlib
import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from framework.errors import require
from framework.model.batch import Feed
from framework.model.layers import LayeredModel
from framework.model.tensors import caches_restored, substituted
from framework.model.tracing.masks import configs_around, without_masks
from framework.model.tracing.replay import Replay
from framework.model.tracing.standins import Absent, Reached, Side, StandIn, as_result, standing_in, with_unread
from framework.model.tracing.structure import Structure
from framework.model.wiring.passes import TracedPasses
from framework.model.wiring.steps import Wiring
from framework.ops.torch_private import unsaved_buffers

Fed = TypeVar("Fed", bound=Feed)


class PartialCalls(LayeredModel, ABC, Generic[Fed]):
    """Gets the side arguments and the stem's output from a model's `forward`, and leads a call on to its head."""

    def __init__(self, model: Any, device: torch.device, structure: Structure) -> None:
        super().__init__(model, device, structure)
        self.replay = Replay()
        self._masking_configs = configs_around(model, structure.blocks[0])
        self.traced = TracedPasses(model, self.blocks, self.structure, self.replay) if self.wired else None
        if self.traced and self.traced.traces_head:  # then attention may run outside the blocks' own passes
            self._masking_configs = []
        # Zeros for the weights outside the blocks, and for those of them that the head does not use.
        self._absent = {
            alias: Absent.like(self.parameters[name], device)
            for alias, name in self._first_name.items()
            if name in self.parameters and self._layer_holding(alias) == 0
        }
        self._absent_in_head = {
            name: zeros
            for name, zeros in self._absent.items()
            if self.head not in self.structure.users[self._first_name[name]]
        }
        # A rotary table may grow with the longest row so far. Then a rank, or a pass, would see its own history.
        self._caches: dict[int, list[nn.Module]] = defaultdict(list)
        for name, module in model.named_modules():
            if unsaved_buffers(module):
                self._caches[self._layer_holding(name)].append(module)
        for layer, name in enumerate(self.structure.blocks, start=1):  # of a block that is called again
            self._caches[layer] = self._caches[self._layer_holding(name)]

    @property
    def wired(self) -> bool:
        """Whether more than one hidden state passes between its layers, or micro-batches may skip blocks."""
        return self.structure.pattern is not None

    @abstractmethod
    def _call(self, feed: Fed) -> Any:
        """Calls the model's own `forward` on the micro-batch."""

    def sides(self, feed: Fed) -> list[Side]:
        """Returns each block's side arguments, such as masks and rotary tables, and keeps them in the feed.

        They come from the inputs alone, so every rank makes its own. In a wired chain they have marks in place of the
        tensors that come from other layers.
        """
        if feed.sides is not None:
            return feed.sides
        sides: list[Side] = []

        def note(index: int, hidden: Tensor, side: Side) -> Any:
            require(index == len(sides), "The model skipped a block. Turn layer dropout off in its config.")
            sides.append(with_unread(side))
            output = self._in_place_of(feed, index, hidden, side)
            if len(sides) == len(self.blocks):
                raise Reached
            return self.as_result(index, output)

        absent = self._absent | self._buffer_copies(0)
        with torch.no_grad(), substituted(self.model, absent), self.replay.recording(0) as feed.recordings[0]:
            if self.traced:
                in_head = [zeros for name, zeros in self._absent.items() if name not in self._absent_in_head]
                feed.wiring = self.traced.wiring(functools.partial(self._call_until_reached, feed), in_head)
                sides += [step.side or Side((), {}) for step in feed.wiring.steps]
            else:
                self._call_until_reached(feed, note)
        require(len(sides) == len(self.blocks), "The model skipped a block. Turn layer dropout off in its config.")
        feed.sides = sides
        return sides

    def as_result(self, index: int, hidden: Tensor) -> Any:
        """Wraps a hidden state in the form that this block returns: bare, or first in a tuple."""
        return as_result(self.structure.traits[index].extras, hidden)

    def wiring(self, feed: Fed) -> Wiring:
        """Returns what a wired chain's layers take and give for this micro-batch."""
        self.sides(feed)
        assert feed.wiring is not None
        return feed.wiring

    @torch.enable_grad()
    def _stem(self, feed: Fed) -> Tensor:
        """Runs the model's `forward` up to the first block, and returns that block's input."""
        found: list[Tensor] = []

        def stop(index: int, hidden: Tensor, side: Side) -> None:
            found.append(hidden)
            raise Reached

        with without_masks(self._masking_configs):
            self._call_until_reached(feed, stop)
        return found.pop()

    @torch.enable_grad()
    def _stem_values(self, feed: Fed) -> dict[str, Tensor]:
        """Runs a wired model's `forward` until it has made all that the blocks take from the stem."""
        assert self.traced is not None
        wiring = self.wiring(feed)
        with without_masks(self._masking_configs):
            return self.traced.stem(functools.partial(self._call_until_reached, feed), wiring)

    def _past_blocks(self, states: Tensor) -> contextlib.AbstractContextManager[StandIn]:
        """Gives a stand-in under which a language model's head gets this input, of rows x tokens x features."""
        if self.traced:
            return self.traced.past_blocks(states)

        def skip(index: int, hidden: Tensor, side: Side) -> Any:
            return self.as_result(index, states.clone() if index == len(self.blocks) - 1 else hidden)

        return contextlib.nullcontext(skip)

    def _call_until_reached(self, feed: Fed, stand_in: StandIn) -> None:
        # Not inside a generator. In Python 3.12 an exception that ends there forms a cycle with every caller's frame,
        # whose tensors then fill the workspace until the collector runs.
        with self._standing_in(stand_in), contextlib.suppress(Reached):
            self._call(feed)

    @contextlib.contextmanager
    def _standing_in(self, stand_in: StandIn) -> Iterator[None]:
        with (
            standing_in(self.blocks, self.replay.past_the_stem(stand_in)),
            caches_restored(self._caches[0]),
            self.replay.noting_reads(),
        ):
            yield

    def _in_place_of(self, feed: Fed, index: int, hidden: Tensor, side: Side) -> Tensor:
        """Returns what stands in for a block's output while side arguments are made: any tensor of its shape."""
        return hidden
