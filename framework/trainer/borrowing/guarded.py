"""Guards tensors, so that a function is called before anything uses their values.

That lets the Trainer fetch a parameter's weights only when the user touches it. Its shape, dtype and the like stay free
to read. A tensor is guarded by changing its class in place, so every reference to it is covered, however old.
"""

import copy
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from framework.ops.torch_private import has_storage, subclasses_disabled, tree_map_only

# Gives the tensor to use in place of the guarded one. Its argument says whether only `.grad` is wanted.
Handler = Callable[[bool], Tensor]

_WITHOUT_VALUES = frozenset(
    """
    shape size dim ndim ndimension numel nelement __len__ dtype device layout itemsize element_size nbytes get_device
    is_cpu is_cuda is_meta is_sparse is_nested is_quantized is_floating_point is_complex is_leaf grad_fn names _version
    requires_grad requires_grad_ retains_grad grad_dtype __hash__ __dir__
    register_hook register_post_accumulate_grad_hook _backward_hooks _post_accumulate_grad_hooks
    empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_zeros new_ones new_full new_tensor
    """.split()  # noqa: SIM905
)
_HANDLER = "_headrace_handler"


class Guarded(Tensor):
    """The class that `guard` mixes into a tensor's. Before an operation uses the values, it calls the handler."""

    _plain: type[Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            name = getattr(func.__self__, "__name__", "")
        if name not in _WITHOUT_VALUES:
            args, kwargs = tree_map_only(Guarded, lambda tensor: _in_use(tensor, name == "grad"), (args, kwargs))
        with subclasses_disabled():
            return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(_in_use(self, False), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _in_use(self, False).__reduce_ex__(protocol)


def guard(tensor: Tensor, handler: Handler) -> None:
    """Has `handler` called before each use of the tensor's values, until `unguard`."""
    vars(tensor)[_HANDLER] = handler
    if not isinstance(tensor, Guarded):
        tensor.__class__ = _guarded(type(tensor))


def unguard(tensor: Tensor) -> None:
    if isinstance(tensor, Guarded):
        del vars(tensor)[_HANDLER]
        tensor.__class__ = tensor._plain  # type: ignore[assignment]


def tensors_in_memory() -> Iterator[Tensor]:
    """Yields all of this process's plain, unguarded tensors that have a storage."""
    for value in gc.get_objects():
        if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and has_storage(value):
            yield value


def _in_use(tensor: Tensor, only_gradient: bool) -> Tensor:
    handler = vars(tensor).get(_HANDLER)  # another argument's handler may have unguarded it
    return handler(only_gradient) if handler else tensor


@functools.cache
def _guarded(kind: type[Tensor]) -> type[Tensor]:
    return type(kind.__name__, (Guarded, kind), {"_plain": kind})
