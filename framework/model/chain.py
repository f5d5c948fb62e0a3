"""Runs one layer of a model at a time. Layer 0 is the stem, the last is the head, and the blocks lie between."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from framework.model.batch import Limits
from framework.model.blocks import BlockRunner, Gradients, differentiate, trainable
from framework.model.calls import Fed, PartialCalls
from framework.model.router import Router, Routing
from framework.model.tensors import caches_restored, substituted
from framework.model.tracing.probe import Trial, probe
from framework.model.tracing.replay import graph_without_activations
from framework.model.tracing.snapshot import Scope
from framework.model.tracing.structure import Traits
from framework.model.transforms.fp8 import WeightCasts
from framework.model.wiring.packing import Spec
from framework.model.wiring.runner import WiredLayer, WiredRunner, gradients_of
from framework.ops.torch_private import backward_hook_tables
from framework.plan.saving import Saving

Batch = TypeVar("Batch")


class Chain(PartialCalls[Fed], Generic[Batch, Fed]):
    """A model as a stem, blocks and a head, each of which can run alone.

    `tokens.py` and `module.py` add how the model is called, and its head. `calls.py` runs the parts of the model's own
    `forward` that are no block. In a *wired* chain more than the hidden state passes between layers, and their inputs
    and outputs are then packed boundaries (`wiring/`).
    """

    router: Router | None = None

    def __init__(self, model: Any, device: torch.device, compiled: bool, trial: Trial, blocks: Sequence[str]) -> None:
        super().__init__(model, device, probe(model, trial, blocks))
        self.compiled = compiled
        self.casts = WeightCasts()  # of weights to FP8. Whoever runs the passes prepares them
        self.overwritten = self.structure.overwritten  # parameters that `forward` writes to
        self._has_changed: dict[str, Tensor] = {}  # for each of those, on the device, so that no pass waits
        self._with_autograd: set[int] = set()  # blocks that `torch.func` cannot differentiate
        self._runner = BlockRunner(compiled)
        self._wired_runner = WiredRunner(compiled and self.wired)
        self._undifferentiated = self.structure.pattern.undifferentiated if self.structure.pattern else frozenset()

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
        """Returns the shape of the layer's input for this micro-batch, in a plain chain."""

    def input_spec(self, feed: Fed, layer: int) -> Spec:
        """Returns the shape and the dtype of the layer's input for this micro-batch, and of that input's gradient."""
        if not self.wired:
            return Spec(self.shape(feed, layer), self.structure.inputs[layer].dtype)
        return self.wiring(feed).packings[layer].slot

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

    def take_changed_weights(self) -> list[str]:
        """Names the trained weights that layers have changed since the last call. Such a change would be lost."""
        flags, self._has_changed = self._has_changed, {}
        return [name for name, has_changed in flags.items() if has_changed]

    def forward(
        self, layer: int, feed: Fed, hidden: Tensor | None, keep: bool = False, saving: Saving = Saving.ALL
    ) -> Tensor:
        """Runs the stem, for which `hidden` is None, or a block. Returns its output, detached.

        With `keep`, a block keeps those of its activations that `saving` names. Its input and weights must then stay
        where they are until its backward pass.
        """
        if self.wired:
            self.sides(feed)  # whose call must not be a part of the stem's
        feed.buffers[layer] = self._buffer_copies(layer)
        if hidden is None:
            with self._unchanged(0), self.replay.correcting(feed.recordings.get(0)):
                if self.wired:
                    return self.wiring(feed).packings[1].pack(self._stem_values(feed))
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
            if self.wired:
                return self._wired_forward(layer, feed, hidden, keep, saving)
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

    def wired_forward_eagerly(self, layer: int, feed: Fed, packed: Tensor) -> Tensor:
        """Runs a wired chain's block without its compiled graphs, which were made for other shapes."""
        wired = replace(self._wired_layer(layer, feed), routing=None)
        with caches_restored(self._caches[layer]):
            results = self._wired_runner.forward(wired, packed, graph=False, eagerly=True)
        if self.router:
            self.router.logits.clear()  # which its hooks have collected
        return wired.after.pack(results.outputs, (wired.before, packed))

    def _wired_forward(self, layer: int, feed: Fed, packed: Tensor, keep: bool, saving: Saving) -> Tensor:
        wired, leaks = self._wired_layer(layer, feed), layer in self.replay.leaking
        with graph_without_activations() if leaks and not keep else contextlib.nullcontext():
            results = self._wired_runner.forward(wired, packed, keep or leaks or wired.traits.random, saving)
        if keep:
            feed.graphs[layer] = results
        feed.loads += [load.detach() for load in results.loads]
        return wired.after.pack(results.outputs, (wired.before, packed))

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
        return layer not in feed.graphs or not (self._wired_runner if self.wired else self._runner).is_compiled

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
                return None, self._stem_gradients(feed, incoming[0])
            index = layer - 1
            block = self.blocks[index]
            traits = self._backward_traits(layer)
            side = self.sides(feed)[index]
            if self.wired:
                wired, kept = replace(self._wired_layer(layer, feed), traits=traits), feed.graphs.pop(layer, None)
                result, gradients = self._wired_runner.backward(wired, hidden, kept, incoming, input_only)
            elif layer in feed.graphs:
                outputs, leaf = feed.graphs.pop(layer)
                result, gradients = differentiate(outputs, incoming, leaf, trainable(block))
            else:
                routing = self._routing(index, feed)
                result, gradients = self._runner.backward(block, traits, hidden, side, routing, incoming, input_only)
        prefix = f"{self.structure.blocks[index]}."
        return result, {self._first_name[prefix + name]: value for name, value in gradients.items()}

    def _stem_gradients(self, feed: Fed, gradient: Tensor) -> Gradients:
        weights = self.trained_by(0)
        if not weights:
            return {}
        if self.wired:
            packing, values = self.wiring(feed).packings[1], self._stem_values(feed)
            names = [name for name in values if name not in self._undifferentiated]
            pairs = [(values[name], packing.view(gradient, name)) for name in names]
        else:
            pairs = [(self._stem(feed), gradient)]
        return gradients_of(pairs, {}, weights)[1]

    def _wired_layer(self, layer: int, feed: Fed) -> WiredLayer:
        index, wiring = layer - 1, self.wiring(feed)
        before, after = wiring.packings[layer], wiring.packings[layer + 1]
        traits, routing = self.structure.traits[index], self._routing(index, feed)
        return WiredLayer(
            self.blocks[index], traits, wiring.steps[index], before, after, routing, self._undifferentiated
        )

    @contextlib.contextmanager
    def _unchanged(self, layer: int) -> Iterator[None]:
        """Notes whether the layer changes its trained weights, of which it has only a copy."""
        names = [name for name in self.overwritten if layer in self.structure.users[name]]
        memories = {name: self.parameters[name].data for name in sorted(names) if self.parameters[name].requires_grad}
        values = {name: memory.clone() for name, memory in memories.items()}
        yield
        for name, memory in memories.items():
            is_replaced = memory.data_ptr() != self.parameters[name].data_ptr()
            self._has_changed[name] = (values[name] != memory).any() | is_replaced | self._has_changed.get(name, False)

    def _backward_traits(self, layer: int) -> Traits:
        """Returns the traits by which a block's backward pass is chosen.

        A block that changes state, or has a backward hook, is recomputed with autograd, as a random one is.
        """
        traits = self.structure.traits[layer - 1]
        return replace(traits, random=True) if layer in self._with_autograd or layer in self.replay.stateful else traits

    def _routing(self, index: int, feed: Fed) -> Routing | None:
        return None
