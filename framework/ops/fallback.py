"""Implements the ops of `csrc/` in Python, for machines with no compiler. `handoff.py` explains the protocol."""

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from framework.ops import host
from framework.ops.arithmetic import Coefficients, Writes, adamw_in_torch
from framework.ops.compact import compact_adamw_in_torch


@dataclass
class _Residency:
    """Where a tensor's data is in the hand-off. `home` is its host copy, while it points elsewhere."""

    home: Tensor | None = None
    away: bool = False
    event: torch.cuda.Event | None = None
    failure: str = ""


_states = WeakIdKeyDictionary()
_mapped = WeakIdKeyDictionary()  # a mapped storage, to the host memory that it keeps alive
_changed = threading.Condition()
_libraries: list[torch.library.Library] = []  # ops are unregistered when their library is collected


def _state(tensor: Tensor) -> _Residency:
    return _states.get(tensor) or _Residency()


def _home(tensor: Tensor) -> Tensor:
    home = _state(tensor).home
    return tensor.data if home is None else home


def _same_device(a: torch.device, b: torch.device) -> bool:
    return a.type == b.type and (None in (a.index, b.index) or a.index == b.index)


def _is_cuda_host(tensor: Tensor) -> bool:
    return tensor.untyped_storage() in _mapped


def _record_tensors(tensors: list[Tensor], copies: list[Tensor], device: torch.device) -> None:
    if len(tensors) != len(copies):
        raise RuntimeError(f"record_tensor: {len(tensors)} tensors but {len(copies)} copies")
    pairs = [(tensor, copy) for tensor, copy in zip(tensors, copies, strict=True) if not _is_cuda_host(tensor)]
    for tensor, copy in pairs:
        if not _same_device(copy.device, device):
            raise RuntimeError(f"record_tensor: the copy is on {copy.device}, not on {device}")
        if copy.shape != tensor.shape:
            raise RuntimeError(f"record_tensor: the copy has shape {list(copy.shape)}, not {list(tensor.shape)}")
    event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
    with _changed:
        for tensor, copy in pairs:
            if tensor.numel() == 0 or tensor.data_ptr() != copy.data_ptr():
                _states[tensor] = _Residency(_home(tensor), event=event)
                tensor.data = copy
        _changed.notify_all()


def _record_tensor(tensor: Tensor, copy: Tensor, device: torch.device) -> None:
    _record_tensors([tensor], [copy], device)


def _upload(tensors: list[Tensor], copies: list[Tensor], stream: torch.Stream | None, fence: bool) -> None:
    if len(tensors) != len(copies):
        raise RuntimeError(f"upload_: {len(tensors)} tensors but {len(copies)} copies")
    if stream is not None and fence:
        stream.wait_stream(torch.accelerator.current_stream(stream.device))
    with contextlib.nullcontext() if stream is None else stream:
        for tensor, copy in zip(tensors, copies, strict=True):
            _record_tensor(tensor, copy.copy_(tensor, non_blocking=True), copy.device)


def _sync_device(tensor: Tensor, device: torch.device, timeout: float = 600.0, name: str = "a tensor") -> Tensor:
    def settled() -> bool:
        state = _state(tensor)
        return _is_cuda_host(tensor) or bool(state.failure) or (not state.away and _same_device(tensor.device, device))

    with _changed:
        if not _changed.wait_for(settled, timeout):
            raise RuntimeError(f"timed out after {timeout:g} s waiting for {name} to be loaded on {device}")
        state = _state(tensor)
    if state.failure:
        raise RuntimeError(f"loading {name} failed: {state.failure}")
    if state.event:
        torch.cuda.current_stream(device).wait_event(state.event)
    return tensor


def _sync_tensor(tensor: Tensor, other: Tensor, timeout: float = 600.0, name: str = "a tensor") -> Tensor:
    return _sync_device(tensor, other.device, timeout, name)


def _clear(tensor: Tensor) -> None:
    with _changed:
        if not _is_cuda_host(tensor):
            tensor.data = _home(tensor)
            _states[tensor] = _Residency(away=True)


def _fail(tensor: Tensor, cause: str) -> None:
    with _changed:
        _states.setdefault(tensor, _Residency()).failure = cause
        _changed.notify_all()


def _cuda_host(tensor: Tensor) -> Tensor:
    if _is_cuda_host(tensor):
        return tensor.detach()
    if not tensor.is_cpu:
        raise RuntimeError(f"cuda_host: the tensor is on {tensor.device}, not in host memory")
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    if not torch.cuda.is_available():
        view = torch.from_dlpack(memory)  # a storage of its own, so that `tensor` is not marked too
    elif memory.numel() == 0:
        view = memory.cuda()
    else:
        memory = memory.pin_memory()
        address = host.device_address(memory.data_ptr())
        interface = {"shape": (memory.numel(),), "typestr": "|u1", "data": (address, False), "version": 2}
        view = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface))
    _mapped[view.untyped_storage()] = memory
    result = view.new_empty(0, dtype=tensor.dtype)
    return result.set_(view.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _unversioned(update: Callable[..., None]) -> Callable[..., None]:
    """Hides an update's writes from autograd, as those of the compiled op are.

    A parameter shares its version with the store even while it points at a slot, and the store may be updated between
    its two passes.
    """
    return lambda *arguments: update(*(each.data if isinstance(each, Tensor) else each for each in arguments))


@_unversioned
def _adamw(
    weight: Tensor,
    remainder: Tensor | None,
    mean: Tensor,
    square: Tensor,
    gradient: Tensor,
    coefficients: list[float],
    threads: int,
    instruction_set: str,
    writes: Writes = "all",
) -> None:
    adamw_in_torch(weight, remainder, mean, square, gradient, Coefficients(*coefficients), writes)


@_unversioned
def _compact_adamw(*arguments: Any) -> None:
    weight, remainder, mean, square, gradient, scales, coefficients, noise, _, _ = arguments
    compact_adamw_in_torch(weight, remainder, mean, square, gradient, scales, Coefficients(*coefficients), noise)


@_unversioned
def _half_adamw(*arguments: Any) -> None:
    weight, master, mean, square, gradient, scales, coefficients, noise, _, _ = arguments
    if scales is None:
        adamw_in_torch(master, None, mean, square, gradient, Coefficients(*coefficients))
    else:
        compact_adamw_in_torch(master, None, mean, square, gradient, scales, Coefficients(*coefficients), noise)
    weight.copy_(master)


def register(namespace: str) -> None:
    """Defines the ops under `torch.ops.<namespace>`, with the same schemas as the compiled ones."""
    waiting = "float timeout=600., str name='a tensor') -> Tensor(a!)"
    ops = {
        "record_tensor(Tensor(a!) self, Tensor new, Device device) -> ()": _record_tensor,
        "record_tensor.many(Tensor(a!)[] self, Tensor[] new, Device device) -> ()": _record_tensors,
        "upload_(Tensor(a!)[] self, Tensor(b!)[] new, Stream? stream, bool fence) -> ()": _upload,
        f"sync_device_(Tensor(a!) self, Device device, {waiting}": _sync_device,
        f"sync_tensor_(Tensor(a!) self, Tensor other, {waiting}": _sync_tensor,
        "clear_(Tensor(a!) self) -> ()": _clear,
        "fail_(Tensor(a!) self, str cause) -> ()": _fail,
        "cuda_host(Tensor self) -> Tensor": _cuda_host,
        "is_cuda_host(Tensor self) -> bool": _is_cuda_host,
        "adamw_(Tensor(a!) weight, Tensor(b!)? remainder, Tensor(c!) mean, Tensor(d!) square, Tensor gradient, "
        "float[] coefficients, int threads, str instruction_set, str writes='all') -> ()": _adamw,
        "compact_adamw_(Tensor(a!) weight, Tensor(b!)? remainder, Tensor(c!) mean, Tensor(d!) square, Tensor gradient, "
        "Tensor(e!)? scales, float[] coefficients, int noise, int threads, str instruction_set) -> ()": _compact_adamw,
        "half_adamw_(Tensor(a!) weight, Tensor(b!) master, Tensor(c!) mean, Tensor(d!) square, Tensor gradient, "
        "Tensor(e!)? scales, float[] coefficients, int noise, int threads, str instruction_set) -> ()": _half_adamw,
        "instruction_sets() -> str[]": lambda: ["python"],
    }
    library = torch.library.Library(namespace, "FRAGMENT")
    for schema, function in ops.items():
        library.define(schema)
        library.impl(schema.partition("(")[0], function, "CompositeImplicitAutograd")
    _libraries.append(library)
