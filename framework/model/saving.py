"""Tells the compiler which of a block's activations to recompute, for the levels of `plan/saving.py`.

The compiler traces a block's two passes as one graph, and then cuts it in two. What crosses the cut is saved. A node
that is marked here is run again on the backward side, so that its result need not cross.

Only work that must give the same result again is marked. Random numbers, sorting and a router's choices are always
saved, since a second run might round differently and choose other experts.
"""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from framework.ops.torch_private import ELEMENTWISE_COPIES, MATMULS, hinted_size, mark_for_recomputation
from framework.plan.saving import Saving

_WIDENING = 2  # a matmul widens if its result has more than this many times the features of the hidden state


def mark(saving: Saving, graph: Graph) -> None:
    """Marks the nodes of a block's joint graph whose results this level does not save."""
    forward = _without_gradients(graph)
    (output,) = graph.find_nodes(op="output")
    features = hinted_size(output.all_input_nodes[0].meta["val"], -1)  # the block's result comes first
    for node in forward:
        value = node.meta.get("val")
        if not isinstance(value, Tensor) or not value.is_floating_point():
            continue
        widens = node.target in MATMULS and hinted_size(value, -1) > _WIDENING * features
        if _is_cheap(node) or (widens and saving is Saving.NARROW):
            mark_for_recomputation(node)


def _without_gradients(graph: Graph) -> list[Node]:
    """Returns the calls that need no incoming gradient, and so can run in the forward pass."""
    backward = {node for node in graph.find_nodes(op="placeholder") if node.name.startswith("tangents")}
    for node in graph.nodes:
        if not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    return [node for node in graph.nodes if node.op == "call_function" and node not in backward]


def _is_cheap(node: Node) -> bool:
    """Whether the node is elementwise or only moves data, so that it fuses into the kernel that reads it."""
    tags = getattr(node.target, "tags", ())
    if torch.Tag.nondeterministic_seeded in tags:
        return False
    return torch.Tag.pointwise in tags or getattr(node.target, "is_view", False) or node.target in ELEMENTWISE_COPIES
