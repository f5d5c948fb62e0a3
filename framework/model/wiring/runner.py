"""The passes of a layer whose boundaries hold several tensors. `blocks.py` has those of a plain chain.

The block is compiled, and like blocks share their graphs. Glue and packing run eagerly.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from framework.errors import HeadraceError
from framework.model.blocks import Gradients, fits_one_graph, trainable
from framework.model.compiler import Compiled
from framework.model.router import Routing
from framework.model.tensors import substituted
from framework.model.tracing.standins import Side
from framework.model.tracing.structure import Entry, Traits
from framework.model.wiring.arguments import WatchedDict, by_argument, leaves, with_arguments
from framework.model.wiring.packing import SlotLayout
from framework.model.wiring.steps import LayerStep, filled
from framework.plan.saving import PARTIAL, Saving

_GIVE_AN_EXAMPLE = "It must do so on the example too, which runs with zeros for all weights."


@dataclass(frozen=True)
class WiredLayer:
    """One layer, as one micro-batch crosses it."""

    block: nn.Module
    traits: Traits
    step: LayerStep
    before: SlotLayout
    after: SlotLayout
    routing: Routing | None
    undifferentiated: frozenset[str]  # the chain's values that get no gradient


class Results(NamedTuple):
    """What a layer has made, with the inputs from which its graph starts, if it has one."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    loads: list[Tensor]  # of its experts, if it has a router loss


class _Signature(NamedTuple):
    """How a block is called. It has no names of values, since those would cost each block a graph of its own."""

    side: Side
    writes: tuple[Entry, ...]
    outputs: tuple[int, ...]
    detached: tuple[int, ...]  # those outputs that get no gradient
    traits: Traits  # which compiled code does not read


class WiredRunner:
    """Runs any layer between two packed boundaries, forward or backward."""

    def __init__(self, compiled: bool) -> None:
        self._call = Compiled("the blocks", _call, _eager, compiled)
        self._saving_part = {level: Compiled("the blocks", _call, _eager, compiled, saving=level) for level in PARTIAL}
        self._in_one_graph = Compiled("the blocks' backward pass", _in_one_graph, lambda *_: None, compiled)

    @property
    def is_compiled(self) -> bool:
        return all(call.in_use for call in (self._call, *self._saving_part.values()))

    def forward(
        self, layer: WiredLayer, packed: Tensor, graph: bool, saving: Saving = Saving.ALL, eagerly: bool = False
    ) -> Results:
        """Runs the layer's block and its glue. With `graph`, autograd records them."""
        step = layer.step
        views = layer.before.views(packed, step.read)
        inputs = {
            name: view.detach().requires_grad_(graph and view.is_floating_point()) for name, view in views.items()
        }
        values, loads = dict(inputs), []
        with torch.set_grad_enabled(graph):
            if step.side is not None:
                given = [values[name] for name in step.inputs]
                if layer.traits.overwrites_input:
                    given[0] = given[0].clone()
                call: Callable[..., list[Tensor]] = _eager if eagerly else self._saving_part.get(saving, self._call)
                with _clamping_copies(layer.block, layer.traits.clamps):
                    results = call(layer.block, given, _signature(layer), layer.routing)
                values.update(zip(step.outputs.values(), results, strict=False))
                loads = results[len(step.outputs) :]
            for operation in step.glue:
                operation.run(values)
        return Results(inputs, {name: values[name] for name in step.made if name in layer.after.specs}, loads)

    def backward(
        self,
        layer: WiredLayer,
        packed: Tensor,
        kept: Results | None,
        incoming: Sequence[Tensor],
        input_only: bool,
    ) -> tuple[Tensor, Gradients]:
        """Differentiates a layer, which it recomputes unless that was `kept`.

        `incoming` has the packed gradient of its output, and then that of its experts' load, if it has one.
        """
        gradient, *by_load = incoming
        step = layer.step
        weights = {} if input_only or step.side is None else trainable(layer.block)
        is_whole = step.side is not None and not step.glue and fits_one_graph(layer.block, layer.traits)
        is_whole &= layer.undifferentiated.isdisjoint([*step.read, *step.made])  # one graph would give zeros
        found = None
        if kept is None and is_whole and self._in_one_graph.in_use:
            found = self._recompute_in_one_graph(layer, packed, gradient, by_load, weights)
        if found is None:
            inputs, outputs, loads = kept or self.forward(layer, packed, graph=True)
            names = [name for name in outputs if name not in layer.undifferentiated]
            pairs = [(outputs[name], layer.after.view(gradient, name)) for name in names]
            found = gradients_of([*pairs, *zip(loads, by_load, strict=False)], inputs, weights)
        own, gradients = found
        if begun := own.keys() & layer.undifferentiated:
            raise HeadraceError(f"The model has begun to differentiate {min(begun)}. {_GIVE_AN_EXAMPLE}")

        # A value that later layers read too has a gradient from them already.
        for name, spec in layer.before.specs.items():
            if name in layer.after.specs and name in own:
                own[name] = own[name] + layer.after.view(gradient, name)
            elif name not in layer.after.specs and name not in own:
                own[name] = torch.zeros((), dtype=spec.dtype, device=gradient.device).expand(spec.shape)
        return layer.before.pack(own, (layer.after, gradient)), gradients

    @torch.no_grad()
    def _recompute_in_one_graph(
        self, layer: WiredLayer, packed: Tensor, gradient: Tensor, by_load: list[Tensor], weights: Gradients
    ) -> tuple[Gradients, Gradients] | None:
        """Returns the gradients of the block's inputs and of its weights, or None if the compiler gives up."""
        inputs = {name: view.detach() for name, view in layer.before.views(packed, layer.step.inputs).items()}
        views = layer.after.views(gradient, layer.step.outputs.values()).values()
        incoming = [view.detach() for view in (*views, *by_load) if view.is_floating_point()]
        found = self._in_one_graph(layer.block, weights, [*inputs.values()], _signature(layer), incoming, layer.routing)
        if found is None:
            return None
        results, gradients = found
        floating = [name for name, value in inputs.items() if value.is_floating_point()]
        return dict(zip(floating, results, strict=True)), gradients


def gradients_of(
    pairs: Sequence[tuple[Tensor, Tensor]], inputs: Mapping[str, Tensor], weights: Mapping[str, Tensor]
) -> tuple[Gradients, Gradients]:
    """Returns the gradients of those inputs and weights that have one. Each pair is an output and its gradient."""
    pairs = [(output, gradient) for output, gradient in pairs if output.requires_grad]
    sources = [tensor for tensor in (*inputs.values(), *weights.values()) if tensor.requires_grad]
    if not pairs or not sources:
        return {}, {}
    outputs, gradients = zip(*pairs, strict=True)
    results = torch.autograd.grad(outputs, sources, gradients, allow_unused=True)
    found = {id(source): result for source, result in zip(sources, results, strict=True) if result is not None}

    def named(tensors: Mapping[str, Tensor]) -> Gradients:
        return {name: found[id(tensor)] for name, tensor in tensors.items() if id(tensor) in found}

    return named(inputs), named(weights)


@contextlib.contextmanager
def _clamping_copies(block: nn.Module, names: Sequence[str]) -> Iterator[None]:
    """Has a block clamp copies of these weights, and writes their values back in a way that autograd does not see.

    It would take a compiled clamp for a change of all the weights in the slot, and refuse the backward pass.
    """
    copies = {name: block.get_parameter(name).clone() for name in names}
    with substituted(block, copies):
        yield
    for name, copy in copies.items():
        block.get_parameter(name).data.copy_(copy.detach())


def _signature(layer: WiredLayer) -> _Signature:
    assert layer.step.side is not None
    writes = layer.traits.writes if layer.traits.hands_on else ()
    detached = tuple(position for position, name in layer.step.outputs.items() if name in layer.undifferentiated)
    return _Signature(layer.step.side, writes, tuple(layer.step.outputs), detached, layer.traits)


def _eager(block: nn.Module, inputs: list[Tensor], signature: _Signature, routing: Routing | None) -> list[Tensor]:
    """Calls a block, and refuses it if it uses other entries of a shared dict than it did in the probe."""
    traits = signature.traits

    def watching(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        side = Side(args, kwargs)
        shared = {argument: value for argument, value in by_argument(side).items() if argument in traits.shared}
        watched = {argument: WatchedDict(value) for argument, value in shared.items()}
        side = with_arguments(side, watched)
        result = block(hidden, *side.args, **side.kwargs)
        for argument, entries in watched.items():
            new = [key for key in entries.read if (argument, key) not in traits.reads]
            new += [key for key in entries.written if (argument, key) not in traits.writes]
            if new:
                raise HeadraceError(f"A block has begun to use entry {new[0]!r} of a shared dict. {_GIVE_AN_EXAMPLE}")
            shared[argument].update(entries.data)
        return result

    return _call(watching, inputs, signature, routing)


def _call(
    block: Callable[..., Any], inputs: list[Tensor], signature: _Signature, routing: Routing | None
) -> list[Tensor]:
    args, kwargs = filled(signature.side.args, inputs), filled(signature.side.kwargs, inputs)
    if routing is not None:
        routing.logits.clear()
    result = block(inputs[0], *args, **kwargs)
    written = [(kwargs[at] if isinstance(at, str) else args[at - 1])[key] for at, key in signature.writes]
    given = leaves((result if isinstance(result, Tensor) else tuple(result), written))
    outputs = [given[at].detach() if at in signature.detached else given[at] for at in signature.outputs]
    return outputs if routing is None else [*outputs, routing.take_load()]


def _in_one_graph(
    block: nn.Module,
    weights: Gradients,
    inputs: list[Tensor],
    signature: _Signature,
    gradients: list[Tensor],
    routing: Routing | None,
) -> tuple[list[Tensor], Gradients]:
    """Recomputes and differentiates a block in one function. Only floating inputs and outputs have gradients."""
    positions = [position for position, value in enumerate(inputs) if value.is_floating_point()]

    def call(floating: list[Tensor], weights: Gradients) -> list[Tensor]:
        def with_weights(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(block, weights, args, kwargs)

        given = [floating[positions.index(at)] if at in positions else value for at, value in enumerate(inputs)]
        return [output for output in _call(with_weights, given, signature, routing) if output.is_floating_point()]

    return torch.func.vjp(call, [inputs[position] for position in positions], weights)[1](gradients)
