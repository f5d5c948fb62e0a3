"""Reads the autograd graph of a loss, without running anything on the device."""

from collections import Counter
from typing import Any

from torch import Tensor

from framework.ops.torch_private import saved_factors


def sources(tensor: Tensor) -> set[int]:
    """Returns the ids of the leaves that `tensor` was computed from, or its own if it is one that needs a gradient."""
    if tensor.is_leaf:
        return {id(tensor)} if tensor.requires_grad else set()
    return {id(node.variable) for node in _nodes(tensor) if hasattr(node, "variable")}


def leaves_and_summary(loss: Tensor) -> tuple[set[int], str]:
    """Returns the ids of the tensors that would get a gradient, and a text that changes if the loss gains a term."""
    nodes = _nodes(loss)
    leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    kinds = Counter(_kind(node) for node in nodes if not hasattr(node, "variable"))
    return leaves, " ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))


def _nodes(tensor: Tensor) -> set[Any]:
    nodes: set[Any] = set()
    stack = [tensor.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            stack += [parent for parent, _ in node.next_functions]
    return nodes


def _kind(node: Any) -> str:
    """Names a node's kind. A product with zero is a kind of its own, since such a term is as good as absent."""
    kind = type(node).__name__
    if kind != "MulBackward0":
        return kind
    try:
        factors = saved_factors(node)
    except (RuntimeError, IndexError):  # the graph is a block's, and its activations are gone
        return kind
    zero = any(factor is not None and factor.is_cpu and factor.ndim == 0 and factor == 0 for factor in factors)
    return "zero" if zero else kind
