"""Lets one model call other functions than its source file names, and leaves all other models as they are.

A recurrent layer of transformers calls its kernels as globals of its file. So the model gets a copy of those globals,
and each such layer a subclass whose methods are the same code over that copy. Changing the copy swaps a kernel.
"""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CellType, FunctionType, ModuleType
from typing import Any

from torch import nn

_numbers = itertools.count()
_COPY, _PLAIN = "_own_globals", "_plain_functions"  # an attribute of each subclass, and a name in each copy
# What a layer with a cache calls for a single token. With a copy of the globals, these are plain torch too.
_FOR_ONE_TOKEN = (
    "causal_conv1d_update",
    "torch_recurrent_gated_delta_rule",
    "mamba2_selective_state_update",
    "mamba_selective_state_update",
)


def own_globals(model: nn.Module, names: Collection[str]) -> list[dict[str, Any]]:
    """Gives the model its own copy of each source file's globals that has one of these functions.

    Returns the copies. In them, the named functions are transformers' plain torch ones, whatever is installed.
    """
    copies: dict[str, dict[str, Any]] = {}
    subclasses: dict[type, type] = {}
    for module in model.modules():
        kind = type(module)
        source = vars(sys.modules[kind.__module__]) if kind.__module__.startswith("transformers.models.") else {}
        if not _calls(kind.forward, source, names):
            continue
        if kind.__module__ not in copies:
            copies[kind.__module__] = _copy(source, [*names, *_FOR_ONE_TOKEN])
        if kind not in subclasses:
            forward = _over(kind.forward, source, copies[kind.__module__])
            members = {"forward": forward, "__module__": kind.__module__, _COPY: copies[kind.__module__]}
            subclasses[kind] = type(kind.__name__, (kind,), members)
        module.__class__ = subclasses[kind]
    return list(copies.values())


@contextlib.contextmanager
def plain_functions(model: nn.Module, wrappers: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Puts transformers' plain torch functions back into the model's globals, for the length of a `with` block.

    A function that `wrappers` names is called through its wrapper, as that one's first argument.
    """
    copies = [getattr(kind, _COPY) for kind in set(map(type, model.modules())) if hasattr(kind, _COPY)]
    kernels = [{name: copy[name] for name in copy[_PLAIN]} for copy in copies]
    try:
        for copy in copies:
            for name, plain in copy[_PLAIN].items():
                copy[name] = functools.partial(wrappers[name], plain) if name in wrappers else plain
        yield
    finally:
        for copy, chosen in zip(copies, kernels, strict=True):
            copy.update(chosen)


def _copy(source: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    # The compiler finds a function's globals by importing the module that they name.
    module = ModuleType(f"{__name__}_{next(_numbers)}")
    sys.modules[module.__name__] = module
    copy = vars(module)
    for name, value in source.items():
        if name in names:
            copy[name] = plain_function(value)
        elif _calls(value, source, names):
            copy[name] = _over(_bare(value), source, copy)
        elif name == "__builtins__" or not name.startswith("__"):
            copy[name] = value
    copy[_PLAIN] = {name: copy[name] for name in names if name in copy}
    return copy


def plain_function(value: Any) -> Any:
    """Returns transformers' own torch code, without the decorators that may choose another package's kernel."""
    return inspect.unwrap(_bare(value))


def _bare(value: Any) -> Any:
    """Takes a function out of the module in which the `kernels` package wraps it, if that is installed."""
    if isinstance(value, nn.Module):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func", value)
    return value


def _calls(value: Any, source: dict[str, Any], names: Collection[str]) -> bool:
    """Whether this is a function of the source that calls a named one, itself or through one other."""

    def globals_of(value: Any) -> list[str]:
        function = plain_function(value) if isinstance(value, FunctionType | nn.Module) else None
        if not isinstance(function, FunctionType) or function.__globals__ is not source:
            return []
        return [name for name in function.__code__.co_names if name in source]

    direct = globals_of(value)
    indirect = [inner for name in direct for inner in globals_of(source[name])]
    return any(name in names for name in (*direct, *indirect))


def _over(function: Any, source: dict[str, Any], copy: dict[str, Any]) -> Callable[..., Any]:
    """Returns the function with `copy` for its globals, inside copies of its decorators."""
    wrapped = getattr(function, "__wrapped__", None)
    closure = function.__closure__
    if wrapped is not None:
        inner = CellType(_over(wrapped, source, copy))
        closure = tuple(inner if cell.cell_contents is wrapped else cell for cell in closure)
    scope = copy if function.__globals__ is source else function.__globals__
    result = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result
