"""Learns from one run of the example which weights are used, how, and in what order."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from framework.inference.guards import Guard, data_of, replaced, tensors_in, unguarded
from framework.inference.plan import SMALL, Layer, too_small
from framework.inference.weights import Weight, declared_layers, needed_at_once


def layer_of(group: Sequence[Weight], expected: bool = True, table: bool = False) -> Layer:
    """Describes weights that are used together as one layer of a plan."""
    size = sum(weight.size for weight in group)
    flat = all(sum(length > 1 for length in weight.shape) <= 1 for weight in group)
    return Layer(tuple(weight.name for weight in group), size, expected, table, flat and size <= SMALL and not table)


class Trace:
    """Watches a module's use of its weights during one call.

    Each op gets copies of its weights, so the call needs little device memory and changes no weight.
    """

    def __init__(self, module: nn.Module, weights: dict[int, Weight], device: torch.device, budget: int | None) -> None:
        self._module, self._weights, self._device, self._budget = module, weights, device, budget
        self._unused = dict(weights)
        self._groups: list[list[Weight]] = []
        self._computed_with: set[int] = set()
        self._fellows: dict[int, list[Tensor]] = {}
        for part in module.modules():
            for tensor in (together := needed_at_once(part)):
                self._fellows.setdefault(id(tensor), together)

    def layers(self, run: Callable[[], object]) -> list[Layer]:
        """Calls `run`, and returns the layers in the order of their first use, and then the unused ones."""
        guard = Guard((weight.kind for weight in self._weights.values()), self._device, self._use)
        declared = declared_layers(self._module, self._weights)
        try:
            for weight in self._weights.values():
                weight.tensor.__class__ = guard.classes[weight.kind]
            run()
        finally:
            for weight in self._weights.values():
                weight.tensor.__class__ = weight.kind
        used = [
            layer_of(group, table=not any(id(weight.tensor) in self._computed_with for weight in group))
            for group in self._groups
        ]
        unused = ([weight for weight in group if id(weight.tensor) in self._unused] for group in declared)
        return used + [layer_of(group, expected=False) for group in unused if group]

    def _use(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        used = {id(tensor): tensor for tensor in tensors_in((*args, *kwargs.values())) if id(tensor) in self._weights}
        fellows = [fellow for key, tensor in used.items() for fellow in self._fellows.get(key, [tensor])]
        if group := [self._unused.pop(id(tensor)) for tensor in fellows if id(tensor) in self._unused]:
            self._groups.append(group)
        if function is nn.functional.embedding and list(used) == [id(args[1])] and kwargs.get("max_norm") is None:
            # On the host, since a table may be larger than the budget.
            return function(args[0].cpu(), data_of(args[1]), *args[2:], **kwargs).to(self._device)
        self._computed_with.update(used)
        size = sum(self._weights[key].size for key in used)
        if self._budget is not None and size > self._budget:
            raise too_small(self._budget, [self._weights[key].name for key in used], size)
        copies = {key: data_of(tensor).to(self._device, copy=True) for key, tensor in used.items()}
        copied_args, copied_kwargs = replaced((args, kwargs), lambda tensor: copies.get(id(tensor), tensor))
        with unguarded():
            result = function(*copied_args, **copied_kwargs)
        # `self.count += 1` assigns what the op returns.
        return next((used[key] for key, copy in copies.items() if copy is result), result)
