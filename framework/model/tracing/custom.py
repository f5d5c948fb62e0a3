"""Tells a user's own code from that of torch, transformers and peft, whose behaviour is known."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from framework.ops.torch_private import (
    Hooks,
    backward_hook_tables,
    forward_hook_tables,
    global_backward_hook_tables,
    global_forward_hook_tables,
)

# `kernels` wraps the attention of transformers' models. Its bare name is left out, since a user's file may have it.
_KNOWN = ("torch.", "transformers.", "peft.", "kernels._internals.", "framework.", "builtins.")


def is_custom(code: Any) -> bool:
    """Whether a function, a class or a callable object was written outside the known libraries."""
    if isinstance(code, functools.partial):
        return is_custom(code.func)
    if inspect.ismethod(code):
        return is_custom(code.__func__)
    if inspect.isfunction(code):
        # `functools.wraps` copies `__module__`, but not the globals.
        module = code.__globals__.get("__name__", "")
        wrapped = getattr(code, "__wrapped__", None)
        return not f"{module}.".startswith(_KNOWN) or (wrapped is not None and is_custom(wrapped))
    kind = code if isinstance(code, type) else type(code)
    return not f"{kind.__module__}.".startswith(_KNOWN)


def hook_tables(module: nn.Module) -> list[Hooks]:
    """Returns the dicts that hold the module's forward and backward hooks."""
    return forward_hook_tables(module) + backward_hook_tables(module)


def global_hook_tables() -> list[Hooks]:
    """Returns the dicts that hold the hooks that run around every module."""
    return global_forward_hook_tables() + global_backward_hook_tables()


def custom_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Returns the user's hooks that run around this module, including global ones."""
    tables = hook_tables(module) + global_hook_tables()
    return [hook for table in tables for hook in table.values() if is_custom(hook)]


def custom_code(module: nn.Module) -> list[Callable[..., Any]]:
    """Returns the user's code that a call of the module runs, apart from submodules: its `forward`, and hooks."""
    entries = [type(module).__call__, module.forward]
    return [entry for entry in entries if is_custom(entry)] + custom_hooks(module)
