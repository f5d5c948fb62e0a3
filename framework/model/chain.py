"""Runs one layer of a model at a time. Layer 0 is the stem, the last is the head, and the blocks lie between."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from framework.errors import require
from framework.model.batch import Feed, Limits
from framework.model.blocks import BlockRunner, Gradients, differentiate, trainable
from framework.model.bundle import Bundle
from framework.model.encodings.encoding import Encoding
from framework.model.router import Router, Routing
from framework.model.tensors import aliases, caches_restored, install, substituted
from framework.model.tracing.masks import configs_around, without_masks
from framework.model.tracing.probe import Traits, Trial, layer_holding, probe
from framework.model.tracing.replay import Replay, graph_without_activations
from framework.model.tracing.snapshot import Scope
from framework.model.tracing.standins import Absent, Reached, Side, StandIn, standing_in
from framework.model.transforms.fp8 import WeightCasts
from framework.ops.torch_private import backward_hook_tables, unsaved_buffers
from framework.plan.saving import Saving
from framework.store.layout import Layout

log = logging.getLogger(__name__)

Batch = TypeVar("Batch")
Fed = TypeVar("Fed", bound=Feed)


class Chain(ABC, Generic[Batch, Fed]):
    """A model as a stem, blocks and a head, each of which can run alone.

    `tokens.py` and `module.py` add how the model is called, and its head. `tracing/standins.py` explains how the
    model's own `forward` runs in parts.
    """

    router: Router | None = None

    def __init__(self, model: Any, device: torch.device, compiled: bool, trial: Trial, blocks: Sequence[str]) -> None:
        self.model = model
        self.device = device
        self.compiled = compiled
        self.structure = probe(model, trial, blocks)
        self.blocks = [model.get_submodule(name) for name in blocks]
        self.head = len(self.blocks) + 1
        self.parameters: dict[str, Tensor] = {name: model.get_parameter(name) for name in self.structure.users}
        self._encodings: Mapping[str, Encoding] = {}
        self._muon = False
        self.bundle(unfused=())
        self.replay = Replay()
        self.casts = WeightCasts()  # of weights to FP8. Whoever runs the passes prepares them
        self.paused: frozenset[str] = frozenset()  # trainable parameters that get no gradient for now
        self.overwritten: frozenset[str] = frozenset()  # trained parameters that `forward` writes to
        self._with_autograd: set[int] = set()  # blocks that `torch.func` cannot differentiate
        self._masking_configs = configs_around(model, blocks[0])
        self._aliases = aliases(model)
        self._first_name = {alias: name for name, group in self._aliases.items() for alias in group}
        self._runner = BlockRunner(compiled)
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
        stored = model.state_dict().keys()
        self._stored_buffers: dict[int, list[str]] = defaultdict(list)
        for name, _ in model.named_buffers():
            if name in stored:
                in_head = name.rpartition(".")[0] in self.structure.in_head
                self._stored_buffers[self.head if in_head else self._layer_holding(name)].append(name)
        # A rotary table may grow with the longest row so far. Then a rank, or a pass, would see its own history.
        self._caches: dict[int, list[nn.Module]] = defaultdict(list)
        for name, module in model.named_modules():
            if unsaved_buffers(module):
                self._caches[self._layer_holding(name)].append(module)

    @property
    @abstractmethod
    def facts(self) -> object:
        """What the layers' speed depends on. Cached timings are keyed by it."""

    @abstractmethod
    def feed(self, batch: Batch) -> Fed:
        """Moves a micro-batch to the device."""

    @abstractmethod
    def largest(self, limits: Limits) -> Fed:
        """Returns a feed of the largest shape that a step may have, for profiling."""

    @abstractmethod
    def require_within(self, batches: Sequence[Batch], limits: Limits) -> None:
        """Refuses micro-batches that are larger than memory was planned for."""

    @abstractmethod
    def shape(self, feed: Fed, layer: int) -> tuple[int, ...]:
        """Returns the shape of the layer's input for this micro-batch."""

    @abstractmethod
    def _call(self, feed: Fed) -> Any:
        """Calls the model's own `forward` on the micro-batch."""

    def watch(self, scopes: dict[int, Scope]) -> None:
        """Starts to record and replay the Python state in these scopes, which are given by layer.

        It also notes which blocks have backward hooks now, since only autograd runs those.
        """
        self.replay.watch(scopes)
        for layer, modules in self._caches.items():
            self._caches[layer] = [module for module in modules if not self.replay.watches(module)]
        for layer, block in enumerate(self.blocks, start=1):
            if any(table for module in block.modules() for table in backward_hook_tables(module)):
                self._with_autograd.add(layer)

    def refuse(self, message: str) -> None:
        """Has the current step refused with this message, just before its update.

        The step runs on until then, since an error within it would end the engine.
        """
        self.replay.effects.refusals.append(message)

    def bundle(self, unfused: Collection[str]) -> None:
        """Groups the parameters into `self.bundles`.

        `unfused` names those that the user's optimizer updates. They have no moments, and so get bundles of their own.
        """
        groups: dict[tuple[Any, ...], dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in self.parameters.items():
            supported = parameter.dtype in (torch.float32, torch.bfloat16, torch.float16) or not parameter.requires_grad
            require(supported, f"{name} is {parameter.dtype}, but only fp32, bf16 and fp16 parameters can be trained")
            layers = self.structure.users[name]
            gathered = name in self.structure.gathered
            fused = name not in unfused
            packed = name in self._encodings
            muon = self._muon and self._is_block_matrix(name)
            groups[layers, gathered, fused, packed, muon, parameter.dtype, parameter.requires_grad][name] = parameter
        bundles = []
        for (layers, gathered, fused, packed, muon, *_), members in groups.items():
            encodings = {name: self._encodings[name] for name in members if packed}
            bundles.append(Bundle(layers, Layout.of(members), gathered, fused, encodings, muon))
        self.bundles = sorted(bundles, key=lambda bundle: bundle.layers)

    def pack(self, encodings: Mapping[str, Encoding]) -> None:
        """Has these frozen parameters stored packed, in bundles of their own. The engine then loads their bytes."""
        self._encodings = encodings
        self._bundle_again()

    def use_muon(self) -> None:
        """Gives the blocks' trained matrices bundles of their own, for Muon to update."""
        if self._muon:
            return
        self._muon = True
        self._bundle_again()
        trained = {name: weight.numel() for name, weight in self.parameters.items() if weight.requires_grad}
        taken = sum(count for name, count in trained.items() if self._is_block_matrix(name))
        require(taken, "optimizer=muon updates the blocks' matrices, but none is trained. Use optimizer=adamw.")
        log.info("Muon updates %s parameters, and AdamW %s", f"{taken:,}", f"{sum(trained.values()) - taken:,}")

    def _bundle_again(self) -> None:
        self.bundle(unfused=[name for bundle in self.bundles if not bundle.fused for name in bundle.layout.names])

    def _is_block_matrix(self, name: str) -> bool:
        """Whether it is a trained matrix that only blocks use. Fused experts' biases have two dimensions too."""
        parameter = self.parameters[name]
        in_blocks = all(0 < layer < self.head for layer in self.structure.users[name])
        return in_blocks and parameter.requires_grad and parameter.ndim == 2 and not name.endswith("bias")

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        """Puts these tensors into the model, as the parameters or buffers of those names."""
        install(self.model, tensors, self._aliases)
        self.parameters |= {name: self.model.get_parameter(name) for name in tensors if name in self.parameters}

    def unbind(self, names: Iterable[str]) -> None:
        """Puts the named parameters back on the meta device, so that the model holds none of their memory."""
        self.bind({name: torch.empty_like(self.parameters[name], device="meta") for name in names})

    def move_buffers(self, layers: Iterable[int]) -> None:
        """Moves these layers' buffers to the device.

        Those outside the blocks move on every rank, since the side arguments come from them.
        """
        wanted = {0, *layers}
        buffers = self.model.named_buffers()
        self.bind({name: buffer.to(self.device) for name, buffer in buffers if self._layer_holding(name) in wanted})

    def trained_by(self, layer: int) -> dict[str, Tensor]:
        """Returns the parameters that get a gradient from this layer, by name."""
        layouts = [bundle.layout for bundle in self.bundles if layer in bundle.layers and bundle.layout.trainable]
        return {name: self.parameters[name] for layout in layouts for name in layout.names if name not in self.paused}

    def stored_buffers(self, layer: int) -> dict[str, Tensor]:
        """Returns the layer's buffers that belong in a checkpoint. Training may change them."""
        return {name: self.model.get_buffer(name) for name in self._stored_buffers.get(layer, ())}

    def sides(self, feed: Fed) -> list[Side]:
        """Returns each block's side arguments, such as masks and rotary tables, and keeps them in the feed.

        They come from the inputs alone, so every rank makes its own.
        """
        if feed.sides is not None:
            return feed.sides
        sides: list[Side] = []

        def note(index: int, hidden: Tensor, side: Side) -> Any:
            require(index == len(sides), "The model skipped a block. Turn layer dropout off in its config.")
            sides.append(side)
            output = self._in_place_of(feed, index, hidden, side)
            if len(sides) == len(self.blocks):
                raise Reached
            return self.as_result(index, output)

        absent = self._absent | self._buffer_copies(0)
        with torch.no_grad(), substituted(self.model, absent), self.replay.recording(0) as feed.recordings[0]:
            self._call_until_reached(feed, note)
        require(len(sides) == len(self.blocks), "The model skipped a block. Turn layer dropout off in its config.")
        feed.sides = sides
        return sides

    def as_result(self, index: int, hidden: Tensor) -> Any:
        """Wraps a hidden state in the form that this block returns: bare, or first in a tuple."""
        extras = self.structure.traits[index].extras
        return hidden if extras is None else (hidden, *[None] * extras)

    def forward(
        self, layer: int, feed: Fed, hidden: Tensor | None, keep: bool = False, saving: Saving = Saving.ALL
    ) -> Tensor:
        """Runs the stem, for which `hidden` is None, or a block. Returns its output, detached.

        With `keep`, a block keeps those of its activations that `saving` names. Its input and weights must then stay
        where they are until its backward pass.
        """
        feed.buffers[layer] = self._buffer_copies(layer)
        if hidden is None:
            with self._unchanged(0), self.replay.correcting(feed.recordings.get(0)):
                return self._stem(feed).detach()
        index = layer - 1
        block = self.blocks[index]
        traits = self.structure.traits[index]
        side = self.sides(feed)[index]
        routing = self._routing(index, feed)
        with (
            self._unchanged(layer),
            caches_restored(self._caches[layer]),
            self.replay.recording(layer) as feed.recordings[layer],
        ):
            if keep:
                feed.graphs[layer] = self._runner.keep(block, hidden, side, routing, traits.overwrites_input, saving)
                outputs = feed.graphs[layer][0]
            elif layer in self.replay.leaking:
                # A tensor that the block leaves behind gets a graph, which shows if the loss then uses it.
                with graph_without_activations():
                    outputs, _ = self._runner.keep(block, hidden, side, routing, traits.overwrites_input)
            else:
                outputs = self._runner.forward(block, traits, hidden, side, routing)
        feed.loads += [load.detach() for load in outputs[1:]]
        return outputs[0].detach()

    def backward(
        self,
        layer: int,
        feed: Fed,
        hidden: Tensor | None,
        gradient: Tensor,
        by_load: Tensor | None = None,
        input_only: bool = False,
    ) -> tuple[Tensor | None, Gradients]:
        """Runs the backward pass of the stem or a block. Returns the gradients of its input and its parameters.

        `hidden` is the layer's input, and `gradient` is that of its output. The parameters' gradients outlast
        `gradient`'s memory. With a router loss, `by_load` is that loss's gradient for the experts' load.
        With `input_only`, a block that was not kept leaves its parameters' gradients for a second call.
        """
        if input_only:
            gradient = gradient.clone()  # a backward function may overwrite it
            if layer in self._with_autograd:
                self.refuse(
                    f"{self.structure.blocks[layer - 1]} has a backward hook, which schedule=zero_bubble would call "
                    "twice for some micro-batches. Use schedule=looped."
                )
        routed = by_load is not None and layer > 0 and self._routing(layer - 1, feed) is not None
        result, gradients = self._backward(
            layer, feed, hidden, [gradient, by_load] if routed else [gradient], input_only
        )
        # A parameter that is added to the output as it is gets a view of the output's gradient.
        address = gradient.untyped_storage().data_ptr()
        return result, {
            name: part.clone() if part.untyped_storage().data_ptr() == address else part
            for name, part in gradients.items()
            if name not in self.paused
        }

    def is_called_in_backward(self, layer: int, feed: Fed) -> bool:
        """Whether the layer's backward pass may run its code again. An eager graph does for a checkpoint within it."""
        return layer not in feed.graphs or not self._runner.is_compiled

    def _backward(
        self, layer: int, feed: Fed, hidden: Tensor | None, incoming: list[Any], input_only: bool
    ) -> tuple[Tensor | None, Gradients]:
        """Differentiates a layer. One that was not kept is recomputed first, on copies of its buffers as they were."""
        recording = None if layer in feed.graphs else feed.recordings.get(layer)
        buffers = feed.buffers.pop(layer)
        if input_only:
            feed.buffers[layer] = {name: buffer.clone() for name, buffer in buffers.items()}
        with (
            substituted(self.model, buffers),
            caches_restored(self._caches[layer]),
            self.replay.replaying(layer, recording),
        ):
            if hidden is None:
                weights = self.trained_by(0)
                output = self._stem(feed) if weights else None
                if output is None or not output.requires_grad:
                    return None, {}
                return differentiate([output], incoming, None, weights)
            index = layer - 1
            block = self.blocks[index]
            traits = self._backward_traits(layer)
            side = self.sides(feed)[index]
            if layer in feed.graphs:
                outputs, leaf = feed.graphs.pop(layer)
                result, gradients = differentiate(outputs, incoming, leaf, trainable(block))
            else:
                routing = self._routing(index, feed)
                result, gradients = self._runner.backward(block, traits, hidden, side, routing, incoming, input_only)
        prefix = f"{self.structure.blocks[index]}."
        return result, {self._first_name[prefix + name]: value for name, value in gradients.items()}

    @contextlib.contextmanager
    def _unchanged(self, layer: int) -> Iterator[None]:
        """Has the step refused if the layer changes its weights, since it has only a copy of the store's."""
        names = [name for name in self.overwritten if layer in self.structure.users[name]]
        memories = {name: self.parameters[name].data for name in sorted(names)}
        values = {name: memory.clone() for name, memory in memories.items()}
        yield
        for name, memory in memories.items():
            if memory.data_ptr() != self.parameters[name].data_ptr() or not values[name].equal(memory):
                self.refuse(
                    f"The model changes {name} as it runs, as clamping or an embedding's max_norm does, and that "
                    "would be lost. Make the edit between steps, inside `with trainer.weights():`."
                )

    def _backward_traits(self, layer: int) -> Traits:
        """Returns the traits by which a block's backward pass is chosen.

        A block that changes state, or has a backward hook, is recomputed with autograd, as a random one is.
        """
        traits = self.structure.traits[layer - 1]
        return replace(traits, random=True) if layer in self._with_autograd or layer in self.replay.stateful else traits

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

    def _routing(self, index: int, feed: Fed) -> Routing | None:
        return None

    def _buffer_copies(self, layer: int) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in self.stored_buffers(layer).items()}

    def _layer_holding(self, name: str) -> int:
        return layer_holding(self.structure.blocks, name)
