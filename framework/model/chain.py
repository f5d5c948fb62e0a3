"""Runs one layer of a model at a time. Layer 0 is the stem, the last is the head, and the blocks lie between."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from framework.errors import require
from framework.model.attention import is_variable_length
from framework.model.batch import Feed, MicroBatch
from framework.model.blocks import BlockRunner, Gradients, differentiate, trainable
from framework.model.loss import Loss
from framework.model.probe import layer_holding, probe
from framework.model.router import Router, Routing
from framework.model.standins import Absent, Reached, Side, call_model, masks_unread, standing_in
from framework.model.tensors import aliases, caches_restored, install, substituted
from framework.store.layout import Layout

Accumulate = Callable[[Gradients], None]


@dataclass(frozen=True)
class Bundle:
    layers: tuple[int, ...]
    layout: Layout
    gathered: bool


class Chain:
    def __init__(self, model: Any, device: torch.device, compiled: bool, router_loss: float = 0.0) -> None:
        self.model = model
        self.device = device
        self.compiled = compiled
        self.structure = probe(model)
        self.blocks = list(model.get_submodule(self.structure.blocks_path))
        self.head = len(self.blocks) + 1
        self.parameters: dict[str, Tensor] = {name: model.get_parameter(name) for name in self.structure.users}
        self.router = Router.of(model, router_loss) if router_loss else None
        self._routed = [bool(self.router and self.router.modules & {*block.modules()}) for block in self.blocks]
        self.bundles = self._bundle()
        self._aliases = aliases(model)
        self._first_name = {alias: name for name, group in self._aliases.items() for alias in group}
        self._runner = BlockRunner(compiled)
        self._loss = Loss(self.structure.vocabulary, compiled)
        self._absent = {
            alias: Absent.like(self.parameters[name], device)
            for alias, name in self._first_name.items()
            if name in self.parameters and self._layer_holding(alias) == 0
        }
        stored = model.state_dict().keys()
        self._stored_buffers: dict[int, list[str]] = defaultdict(list)
        for name, _ in model.named_buffers():
            if name in stored:
                self._stored_buffers[self._layer_holding(name)].append(name)
        # A rotary table may grow with the longest row so far. Then a rank, or a pass, would see its own history.
        self._caches: dict[int, list[nn.Module]] = defaultdict(list)
        for name, module in model.named_modules():
            if module._non_persistent_buffers_set:
                self._caches[self._layer_holding(name)].append(module)

    def feed(self, batch: MicroBatch) -> Feed:
        return Feed.of(batch, self.device, is_variable_length(self.model))

    def loss_chunk(self, tokens: int) -> int:
        return self._loss.chunk(tokens)

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        """Gives parameters or buffers their memory."""
        install(self.model, tensors, self._aliases)
        self.parameters |= {name: self.model.get_parameter(name) for name in tensors if name in self.parameters}

    def unbind(self, names: Iterable[str]) -> None:
        self.bind({name: torch.empty_like(self.parameters[name], device="meta") for name in names})

    def move_buffers(self, layers: Iterable[int]) -> None:
        """Those outside the blocks move on every rank, since the side arguments come from them."""
        wanted = {0, *layers}
        buffers = self.model.named_buffers()
        self.bind({name: buffer.to(self.device) for name, buffer in buffers if self._layer_holding(name) in wanted})

    def stored_buffers(self, layer: int) -> dict[str, Tensor]:
        """Those that belong in a checkpoint, and that training may change."""
        return {name: self.model.get_buffer(name) for name in self._stored_buffers.get(layer, ())}

    def sides(self, feed: Feed) -> list[Side]:
        """Each block's side arguments. They come from the token ids, so every rank makes its own."""
        if feed.sides is None:
            sides: list[Side] = []

            def note(index: int, hidden: Tensor, side: Side) -> Any:
                require(index == len(sides), "The model skipped a block. Turn layer dropout off in its config.")
                sides.append(side)
                if len(sides) == len(self.blocks):
                    raise Reached
                return self.as_result(index, hidden)

            with torch.no_grad(), substituted(self.model, self._absent | self._buffer_copies(0)):
                self._run(feed.input_ids, note, **feed.inputs)
            require(len(sides) == len(self.blocks), "The model skipped a block. Turn layer dropout off in its config.")
            feed.sides = sides
        return feed.sides

    def as_result(self, index: int, hidden: Tensor) -> Any:
        """In the form that the block returns it."""
        extras = self.structure.traits[index].extras
        return hidden if extras is None else (hidden, *[None] * extras)

    def forward(self, layer: int, feed: Feed, hidden: Tensor | None, keep: bool = False) -> Tensor:
        """With `keep`, a block's input and weights must stay where they are until its backward pass."""
        feed.buffers[layer] = self._buffer_copies(layer)
        if hidden is None:
            return self._stem(feed).detach()
        index = layer - 1
        block, traits, side = self.blocks[index], self.structure.traits[index], self.sides(feed)[index]
        routing = self._routing(index, feed)
        with caches_restored(self._caches[layer]):
            if keep:
                feed.graphs[layer] = self._runner.keep(block, hidden, side, routing, traits.overwrites_input)
            outputs = feed.graphs[layer][0] if keep else self._runner.forward(block, traits, hidden, side, routing)
        feed.loads += [load.detach() for load in outputs[1:]]
        return outputs[0].detach()

    def backward(
        self, layer: int, feed: Feed, hidden: Tensor | None, gradient: Tensor, by_load: Tensor | None = None
    ) -> tuple[Tensor | None, Gradients]:
        """The gradients of the input and of the parameters. The latter outlast `gradient`'s memory.

        With a router loss, `by_load` is that loss's gradient for the experts' load.
        """
        routed = by_load is not None and layer > 0 and self._routed[layer - 1]
        result, gradients = self._backward(layer, feed, hidden, [gradient, by_load] if routed else [gradient])
        # A parameter that is added to the output as it is gets a view of the output's gradient.
        address = gradient.untyped_storage().data_ptr()
        return result, {
            name: part.clone() if part.untyped_storage().data_ptr() == address else part
            for name, part in gradients.items()
        }

    def loss(self, feed: Feed, hidden: Tensor) -> Tensor:
        """The loss, summed over the targets."""
        with torch.no_grad():
            states = hidden.flatten(0, 1)
            parts = [self._loss(self._logits(states[at]), targets, None)[0] for at, targets in self._chunks(feed)]
        return self._total(parts)

    def loss_and_gradient(
        self, feed: Feed, hidden: Tensor, scale: Tensor, gradient: Tensor, accumulate: Accumulate
    ) -> Tensor:
        """The same, while differentiating `scale` times it. The input's gradient goes into `gradient`."""
        weights = self._trainable(self.head)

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

    def _backward(
        self, layer: int, feed: Feed, hidden: Tensor | None, incoming: list[Any]
    ) -> tuple[Tensor | None, Gradients]:
        """A layer that was not kept is recomputed, on copies of its buffers as they were."""
        with substituted(self.model, feed.buffers.pop(layer)), caches_restored(self._caches[layer]):
            if hidden is None:
                weights = self._trainable(0)
                return differentiate([self._stem(feed)], incoming, None, weights) if weights else (None, {})
            index = layer - 1
            block, traits, side = self.blocks[index], self.structure.traits[index], self.sides(feed)[index]
            if layer in feed.graphs:
                outputs, leaf = feed.graphs.pop(layer)
                result, gradients = differentiate(outputs, incoming, leaf, trainable(block))
            else:
                routing = self._routing(index, feed)
                result, gradients = self._runner.backward(block, traits, hidden, side, routing, incoming)
        prefix = f"{self.structure.blocks_path}.{index}."
        return result, {self._first_name[prefix + name]: value for name, value in gradients.items()}

    @torch.enable_grad()
    def _stem(self, feed: Feed) -> Tensor:
        found: list[Tensor] = []

        def stop(index: int, hidden: Tensor, side: Side) -> None:
            found.append(hidden)
            raise Reached

        with masks_unread():
            self._run(feed.input_ids, stop, **feed.inputs)
        return found.pop()

    def _logits(self, states: Tensor) -> Tensor:
        """The head treats each token alone, so tokens go in as rows of length one, and no mask grows with them."""
        users = self.structure.users
        absent = {name: zeros for name, zeros in self._absent.items() if self.head not in users[self._first_name[name]]}
        input_ids = torch.zeros(len(states), 1, dtype=torch.int64, device=self.device)

        def skip(index: int, hidden: Tensor, side: Side) -> Any:
            return self.as_result(index, states[:, None].clone() if index == len(self.blocks) - 1 else hidden)

        with substituted(self.model, absent | self._buffer_copies(0)), masks_unread():
            return self._run(input_ids, skip).logits.flatten(0, 1)

    def _run(self, input_ids: Tensor, stand_in: Callable[[int, Tensor, Side], Any], **inputs: Any) -> Any:
        with standing_in(self.blocks, stand_in), caches_restored(self._caches[0]), contextlib.suppress(Reached):
            return call_model(self.model, input_ids, **inputs)

    def _routing(self, index: int, feed: Feed) -> Routing | None:
        return Routing(feed.real, self.router.chosen) if self.router and self._routed[index] else None

    def _chunks(self, feed: Feed) -> list[tuple[Tensor, Tensor]]:
        starts = range(0, len(feed.targets), self._loss.chunk(feed.input_ids.numel()))
        return [(feed.positions[at : at + starts.step], feed.targets[at : at + starts.step]) for at in starts]

    def _total(self, parts: list[Tensor]) -> Tensor:
        return sum(parts, torch.zeros((), dtype=torch.float64, device=self.device))

    def _buffer_copies(self, layer: int) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in self.stored_buffers(layer).items()}

    def _trainable(self, layer: int) -> dict[str, Tensor]:
        layouts = [bundle.layout for bundle in self.bundles if layer in bundle.layers and bundle.layout.trainable]
        return {name: self.parameters[name] for layout in layouts for name in layout.names}

    def _layer_holding(self, name: str) -> int:
        return layer_holding(self.structure.blocks_path, name)

    def _bundle(self) -> list[Bundle]:
        groups: dict[tuple[Any, ...], dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in self.parameters.items():
            supported = parameter.dtype in (torch.float32, torch.bfloat16) or not parameter.requires_grad
            require(supported, f"{name} is {parameter.dtype}, but only fp32 and bf16 parameters can be trained")
            use = self.structure.users[name], name in self.structure.gathered
            groups[*use, parameter.dtype, parameter.requires_grad][name] = parameter
        bundles = [Bundle(layers, Layout.of(members), gathered) for (layers, gathered, *_), members in groups.items()]
        return sorted(bundles, key=lambda bundle: bundle.layers)
