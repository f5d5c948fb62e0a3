"""Makes a weight report its own use, whoever uses it and in whatever order.

A weight takes on a subclass whose `__torch_function__` calls back while it has not arrived, like a page fault. Then the
callback is switched off, so only the first use of a chunk costs anything.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from framework.errors import require
from framework.ops.torch_private import NO_TORCH_FUNCTION, VERSION, is_torch_function_enabled, subclasses_disabled

Use = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
unguarded = subclasses_disabled

# What the host copy can answer as well as the device's.
_METADATA = frozenset(
    {"shape", "dtype", "ndim", "layout", "itemsize", "nbytes", "size", "dim", "stride", "numel", "nelement", "__len__"}
    | {"element_size", "is_contiguous", "is_floating_point", "is_complex", "is_meta", "is_sparse", "is_nested"}
    | {"is_quantized", "is_leaf", "requires_grad", "requires_grad_", "grad", "grad_fn", VERSION}
)


class Guard:
    """Sends every torch op on some weights to `use`, while it is armed.

    Weights that arrive together share one guard. They take its classes, so that switching it touches none of them.
    """

    def __init__(self, kinds: Iterable[type], device: torch.device, use: Use) -> None:
        self._use = use
        self._intercept = _interceptor(device, self._call)
        self.classes = {kind: _subclass(kind, self._call) for kind in set(kinds)}
        self.arm()

    def arm(self) -> None:
        self._switch(self._intercept)

    def disarm(self) -> None:
        self._switch(NO_TORCH_FUNCTION)

    def retire(self) -> None:
        """Disarms the guard for good, and lets go of `use`.

        Classes live until the garbage collector runs, and would keep pinned memory alive through it.
        """
        self.disarm()
        self._use = lambda function, args, kwargs: function(*args, **kwargs)  # for a copy of a weight

    def _switch(self, callback: object) -> None:
        for subclass in self.classes.values():
            subclass.__torch_function__ = callback  # type: ignore[attr-defined]

    def _call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._use(function, args, kwargs)


def data_of(tensor: Tensor) -> Tensor:
    """Returns `tensor.data` without setting off its guard.

    A guard reports `.data` to `use` as this function, since writes through it leave no trace in the version counter.
    """
    with unguarded():
        return Tensor.data.__get__(tensor)  # type: ignore[attr-defined]


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yields the tensors among `values`, and in the lists and tuples among them."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def replaced(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Applies `change` to each tensor in nested dicts, lists and tuples, and copies only the containers that change.

    It goes into no other container, since one such as a cache must keep its identity.
    """
    if isinstance(value, Tensor):
        return change(value)
    if type(value) is dict:
        items = {key: replaced(item, change) for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    if type(value) in (list, tuple):
        parts = [replaced(item, change) for item in value]
        return value if all(new is old for new, old in zip(parts, value, strict=True)) else type(value)(parts)
    return value


def _subclass(kind: type, use: Use) -> type:
    def get_data(tensor: Tensor) -> Tensor:
        return use(data_of, (tensor,), {}) if is_torch_function_enabled() else data_of(tensor)

    def set_data(tensor: Tensor, value: Tensor) -> None:
        require(
            not is_torch_function_enabled(),
            "A streamed weight's .data cannot be replaced. Change it in place, or call close() first",
        )
        Tensor.data.__set__(tensor, value)  # type: ignore[attr-defined]

    return type(kind.__name__, (kind,), {"data": property(get_data, set_data)})


def _interceptor(device: torch.device, use: Use) -> object:
    """Makes a `__torch_function__` that answers questions about metadata itself, and passes all else to `use`."""
    # transformers asks the first parameter where the inputs belong.
    place = {"device": device, "is_cuda": device.type == "cuda", "is_cpu": device.type == "cpu"}

    def intercept(cls: type, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", "")
        if name in place:
            return place[name]
        if name in _METADATA:
            with unguarded():
                return function(*args, **(kwargs or {}))
        return use(function, args, kwargs or {})

    return classmethod(intercept)
