"""Applies the hand-off (`handoff.py`) to all the parameters and buffers of a module."""

import itertools
import threading
from concurrent.futures import Future
from typing import TypeVar

import torch
from torch import Tensor, nn

from framework.ops import handoff, host
from framework.ops.streams import Stream

Module = TypeVar("Module", bound=nn.Module)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    """Returns the tensors that are uploaded, by name. A `cuda_host` tensor stays where it is."""
    named = itertools.chain(module.named_parameters(), module.named_buffers())
    return {name: tensor for name, tensor in named if not handoff.is_cuda_host(tensor)}


def pin_memory(module: Module) -> Module:
    """Moves the module into pinned host memory, where it waits for `to_and_record`."""
    for tensor in _tensors(module).values():
        handoff.clear_(tensor)
        if not tensor.is_pinned():
            tensor.data = host.pinned_copy(tensor)
            handoff.clear_(tensor)
    return module


def cuda_host(module: Module) -> Module:
    """Makes kernels read the module in place from host memory."""
    for tensor in _tensors(module).values():
        handoff.clear_(tensor)
        tensor.data = handoff.cuda_host(tensor.data)
    return module


def to_and_record(module: nn.Module, device: handoff.Device) -> Future[None]:
    """Starts loading the module on a thread and stream of its own, submodule by submodule, and returns at once.

    The future is done when every copy is queued. Call `clear` only after that, or after `synchronize`.
    """
    target = torch.device(device)
    stream = Stream.on(target)
    clear(module)
    layers: dict[str, list[Tensor]] = {}
    for name, tensor in _tensors(module).items():
        layers.setdefault(name.rpartition(".")[0], []).append(tensor)
    queued: Future[None] = Future()

    def load() -> None:
        try:
            with stream.current():
                for tensors in layers.values():
                    copies = [tensor.data.to(target, non_blocking=True, copy=True) for tensor in tensors]
                    handoff.record_tensors(tensors, copies, target)
        except Exception as error:
            for tensor in itertools.chain.from_iterable(layers.values()):
                handoff.fail_(tensor, error)
            queued.set_exception(error)
        else:
            queued.set_result(None)

    threading.Thread(target=load, name="headrace loader").start()
    return queued


def synchronize(module: Module, device: handoff.Device, timeout: float = handoff.TIMEOUT) -> Module:
    """Makes the current stream wait until the module has arrived on `device`."""
    for name, tensor in _tensors(module).items():
        handoff.sync_device_(tensor, device, timeout, name)
        if tensor.is_cuda:
            # The loader's stream owns this memory, and could reuse it after `clear` while ours still reads it.
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return module


def clear(module: Module) -> Module:
    """Drops the device copy, with any changes made to it, and points back at the host copy."""
    for tensor in _tensors(module).values():
        handoff.clear_(tensor)
    return module
