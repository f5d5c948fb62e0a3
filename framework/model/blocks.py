"""A block's forward pass, and its recomputation and backward pass.

The block is an argument of the compiled functions, so like blocks share their graphs.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from framework.model.compiler import Compiled
from framework.model.probe import Traits
from framework.model.standins import Side

Gradients = dict[str, Tensor]


class BlockRunner:
    def __init__(self, compiled: bool) -> None:
        self._call = Compiled("the blocks", _call, _call, compiled)
        self._in_one_graph = Compiled("the blocks' backward pass", _in_one_graph, self._with_autograd, compiled)

    def forward(self, block: nn.Module, traits: Traits, hidden: Tensor, side: Side) -> Tensor:
        # A random block takes the very path of its recomputation, since kernels differ in how they draw.
        with torch.set_grad_enabled(traits.random):
            hidden = hidden.detach().requires_grad_(traits.random)
            return self._call(block, hidden.clone() if traits.overwrites_input else hidden, side).detach()

    @torch.enable_grad()
    def keep(self, block: nn.Module, hidden: Tensor, side: Side, copy: bool) -> tuple[Tensor, Tensor]:
        """The output with its graph, and the input as that graph's leaf."""
        hidden = hidden.detach().requires_grad_()
        return self._call(block, hidden.clone() if copy else hidden, side), hidden

    def backward(
        self, block: nn.Module, traits: Traits, hidden: Tensor, side: Side, gradient: Tensor
    ) -> tuple[Tensor, Gradients]:
        """The gradients of the input, and of each parameter that has one, by its name within the block."""
        weights = trainable(block)
        # One graph would give zeros for an unused parameter, and cannot write to its inputs.
        if traits.random or traits.overwrites_input or not traits.uses_all_parameters or _has_state(block):
            return self._with_autograd(block, weights, hidden, side, gradient, traits.overwrites_input)
        with torch.no_grad():
            return self._in_one_graph(block, weights, hidden.detach(), side, gradient.detach())

    def _with_autograd(
        self, block: nn.Module, weights: Gradients, hidden: Tensor, side: Side, gradient: Tensor, copy: bool = False
    ) -> tuple[Tensor, Gradients]:
        output, leaf = self.keep(block, hidden, side, copy)
        return differentiate(output, gradient, leaf, weights)


def trainable(block: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in block.named_parameters() if weight.requires_grad}


def differentiate(
    output: Tensor | GradientEdge, gradient: Tensor, hidden: Tensor | None, weights: Mapping[str, Tensor]
) -> tuple[Any, Gradients]:
    inputs = [*weights.values(), *([] if hidden is None else [hidden])]
    results = torch.autograd.grad(output, inputs, gradient, allow_unused=True)
    named = {name: result for name, result in zip(weights, results, strict=False) if result is not None}
    return None if hidden is None else results[-1], named


def _has_state(block: nn.Module) -> bool:
    return any(module._buffers.keys() - module._non_persistent_buffers_set for module in block.modules())


def _hidden_state(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def _call(block: Callable[..., Any], hidden: Tensor, side: Side) -> Tensor:
    return _hidden_state(block(hidden, *side.args, **side.kwargs))


def _in_one_graph(
    block: nn.Module, weights: Gradients, hidden: Tensor, side: Side, gradient: Tensor
) -> tuple[Tensor, Gradients]:
    """Seeing both passes at once, the compiler drops the recomputation's last matmul, whose result nothing reads."""

    def call(hidden: Tensor, weights: Gradients) -> Tensor:
        return _hidden_state(torch.func.functional_call(block, weights, (hidden, *side.args), side.kwargs))

    return torch.func.vjp(call, hidden, weights)[1](gradient)
