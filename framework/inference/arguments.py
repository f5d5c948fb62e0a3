"""Checks the arguments of `stream`, and puts each into one form."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from framework.errors import HeadraceError, first_line, require
from framework.ops.torch_private import is_compiled
from framework.sizes import parse_size

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def check_module(module: nn.Module) -> None:
    """Refuses anything but an eager `nn.Module`."""
    require(isinstance(module, nn.Module), f"stream takes a torch.nn.Module, not a {type(module).__name__}")
    for name, part in module.named_modules():
        compiled = isinstance(part, torch.jit.ScriptModule) or is_compiled(part)
        require(not compiled, f"{name or 'The module'} is scripted or compiled, which hides its use of the weights")


def device_of(device: torch.device | str) -> torch.device:
    """Returns the CPU or an existing GPU, the latter with its index."""
    try:
        target = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise HeadraceError(f"device is {device!r}, but must be cuda, cuda:N or cpu ({first_line(error)})") from error
    require(target.type in ("cuda", "cpu"), f"device is {device!r}, but must be cuda, cuda:N or cpu")
    if target.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    require((target.index or 0) < count, f"device is {device!r}, but torch sees {count} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if target.index is None else target.index)


def budget_of(gpu_memory: int | str | None) -> int | None:
    """Returns `gpu_memory` in bytes, or None for no limit."""
    budget = parse_size("gpu_memory", gpu_memory) if isinstance(gpu_memory, str) else gpu_memory
    require(
        budget is None or (type(budget) is int and budget > 0),
        f"gpu_memory is {gpu_memory!r}, but must be a positive, whole number of bytes, or a size such as 8GiB",
    )
    return budget


def inputs_of(example: object) -> Inputs | None:
    """Returns the example as the positional and the keyword arguments of a call."""
    if example is None:
        return None
    if isinstance(example, Mapping):
        return (), dict(example)
    if isinstance(example, Tensor):
        return (example,), {}
    if isinstance(example, tuple | list):
        return tuple(example), {}
    raise HeadraceError(f"example is a {type(example).__name__}, but must be a tensor, or a tuple or dict of inputs")
