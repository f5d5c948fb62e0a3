"""A block's forward pass, and its recomputation and backward pass.

The block is an argument of the compiled functions, so like blocks share their graphs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework.model.compiler import Compiled
from framework.model.router import Routing
from framework.model.tracing.standins import Side, hidden_state
from framework.model.tracing.structure import Traits
from framework.model.transforms.tiling import has_tiles
from framework.ops.torch_private import own_buffers, unsaved_buffers
from framework.plan.saving import PARTIAL, Saving

Gradients = dict[str, Tensor]


class BlockRunner:
    """Runs any block forward or backward, compiled where that is possible.

    A block's outputs are its hidden state and, given a `Routing`, its experts' load.
    """

    def __init__(self, compiled: bool) -> None:
        self._call = Compiled("the blocks", _call, _call, compiled)
        self._saving_part = {level: Compiled("the blocks", _call, _call, compiled, saving=level) for level in PARTIAL}
        self._in_one_graph = Compiled("the blocks' backward pass", _in_one_graph, self._with_autograd, compiled)

    @property
    def is_compiled(self) -> bool:
        return all(call.in_use for call in (self._call, *self._saving_part.values()))

    def forward(
        self, block: nn.Module, traits: Traits, hidden: Tensor, side: Side, routing: Routing | None
    ) -> list[Tensor]:
        """Runs a block and keeps no graph, so its backward pass will have to recompute it."""
        # A random block takes the very path of its recomputation, since kernels differ in how they draw.
        with torch.set_grad_enabled(traits.random):
            hidden = hidden.detach().requires_grad_(traits.random)
            outputs = self._call(block, hidden.clone() if traits.overwrites_input else hidden, side, routing)
            return [output.detach() for output in outputs]

    @torch.enable_grad()
    def keep(
        self,
        block: nn.Module,
        hidden: Tensor,
        side: Side,
        routing: Routing | None,
        copy: bool,
        saving: Saving = Saving.ALL,
    ) -> tuple[list[Tensor], Tensor]:
        """Runs a block with autograd. Returns the outputs with their graph, and the input as that graph's leaf.

        `copy` gives the block a copy of its input, for a block that overwrites it.
        """
        hidden = hidden.detach().requires_grad_()
        call = self._saving_part.get(saving, self._call)
        return call(block, hidden.clone() if copy else hidden, side, routing), hidden

    def backward(
        self,
        block: nn.Module,
        traits: Traits,
        hidden: Tensor,
        side: Side,
        routing: Routing | None,
        gradients: list[Tensor],
        input_only: bool = False,
    ) -> tuple[Tensor, Gradients]:
        """Recomputes a block from its input, and differentiates it.

        Returns the gradient of the input, and that of each parameter that has one, by its name within the block.
        `input_only` spares the work of the latter.
        """
        weights = {} if input_only else trainable(block)
        if not fits_one_graph(block, traits):
            return self._with_autograd(block, weights, hidden, side, gradients, routing, traits.overwrites_input)
        with torch.no_grad():
            incoming = [gradient.detach() for gradient in gradients]
            return self._in_one_graph(block, weights, hidden.detach(), side, incoming, routing)

    def _with_autograd(
        self,
        block: nn.Module,
        weights: Gradients,
        hidden: Tensor,
        side: Side,
        gradients: list[Tensor],
        routing: Routing | None = None,
        copy: bool = False,
    ) -> tuple[Tensor, Gradients]:
        outputs, leaf = self.keep(block, hidden, side, routing, copy)
        return differentiate(outputs, gradients, leaf, weights)


def trainable(block: nn.Module) -> dict[str, Tensor]:
    """Returns the block's parameters that need a gradient, by name."""
    return {name: weight for name, weight in block.named_parameters() if weight.requires_grad}


def differentiate(
    outputs: Sequence[Any], gradients: Sequence[Tensor], hidden: Tensor | None, weights: Mapping[str, Tensor]
) -> tuple[Any, Gradients]:
    """Returns the gradient of `hidden`, if it is given, and those of the weights that the outputs depend on.

    The outputs are tensors, or their edges in the graph. `gradients` has one for each.
    """
    inputs = [*weights.values(), *([] if hidden is None else [hidden])]
    results = torch.autograd.grad(outputs, inputs, gradients, allow_unused=True)
    named = {name: result for name, result in zip(weights, results, strict=False) if result is not None}
    return None if hidden is None else results[-1], named


def fits_one_graph(block: nn.Module, traits: Traits) -> bool:
    """Whether the block's recomputation and backward pass can be compiled as one graph.

    One graph would give zeros for an unused parameter, cannot write to its inputs, and cannot recompute a tile.
    """
    has_state = any(own_buffers(module).keys() - unsaved_buffers(module) for module in block.modules())
    if not traits.uses_all_parameters or traits.clamps:
        return False
    return not (traits.random or traits.overwrites_input or has_state or has_tiles(block))


def _call(block: Callable[..., Any], hidden: Tensor, side: Side, routing: Routing | None) -> list[Tensor]:
    if routing is None:
        return [hidden_state(block(hidden, *side.args, **side.kwargs))]
    routing.logits.clear()
    return [hidden_state(block(hidden, *side.args, **side.kwargs)), routing.take_load()]


def _in_one_graph(
    block: nn.Module, weights: Gradients, hidden: Tensor, side: Side, gradients: list[Tensor], routing: Routing | None
) -> tuple[Tensor, Gradients]:
    """Recomputes and differentiates a block in one function.

    Seeing both passes at once, the compiler drops the recomputation's last matmul, whose result nothing reads.
    """

    def call(hidden: Tensor, weights: Gradients) -> list[Tensor]:
        def with_weights(*args: Any, **kwargs: Any) -> Any:
            return torch.func.functional_call(block, weights, args, kwargs)

        return _call(with_weights, hidden, side, routing)

    return torch.func.vjp(call, hidden, weights)[1](gradients)
