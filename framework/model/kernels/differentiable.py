"""Lets a function with its own backward pass, or one that the compiler must not look into, run in a compiled block."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from framework.ops.torch_private import autograd_within_op

# From the query, key, value and any gates, and each token's document or None, to a tensor like the value.
Mixer = Callable[[list[Tensor], Any], Tensor]


def as_function(kind: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Returns the autograd function as a plain one, which the compiler's front end records without looking inside.

    The back end then traces both passes. That works under `torch.func`, unlike a custom op's own autograd.
    """

    def apply(*args: Any) -> Any:
        return kind.apply(*args)

    apply.__name__ = apply.__qualname__ = kind.__name__.strip("_").lower()
    return torch.compiler.allow_in_graph(apply)


def as_one_op(name: str, mixer: Mixer) -> Mixer:
    """Wraps a mixer that autograd can differentiate as one op for each pass. The backward one runs it again."""

    @torch.library.custom_op(f"headrace_kernels::{name}", mutates_args=())
    def forward_op(inputs: list[Tensor], documents: Tensor | None) -> Tensor:
        return mixer(inputs, documents).contiguous()

    @torch.library.custom_op(f"headrace_kernels::{name}_backward", mutates_args=())
    def backward_op(inputs: list[Tensor], documents: Tensor | None, gradient: Tensor) -> list[Tensor]:
        with autograd_within_op():
            leaves = [tensor.detach().requires_grad_() for tensor in inputs]
            results = torch.autograd.grad(mixer(leaves, documents), leaves, gradient)
        return [result.contiguous() for result in results]

    forward_op.register_fake(lambda inputs, _: inputs[2].new_empty(inputs[2].shape))
    backward_op.register_fake(lambda inputs, *_: [tensor.new_empty(tensor.shape) for tensor in inputs])

    class OneOp(torch.autograd.Function):
        @staticmethod
        def forward(documents: Tensor | None, *inputs: Tensor) -> Tensor:
            return forward_op(list(inputs), documents)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
            ctx.save_for_backward(*inputs)

        @staticmethod
        @torch.no_grad()
        def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
            documents, *inputs = ctx.saved_tensors
            return None, *backward_op(inputs, documents, gradients[0])

    function = as_function(OneOp)
    return lambda inputs, documents: function(documents, *inputs)
