"""Hands a tensor from the thread and stream that upload it to those that compute with it.

The hand-off
------------
A parameter keeps its identity while its data moves between the host and the device, so the model's own code runs
unchanged. The loader queues a copy and *records* it, which points the parameter at the copy and notes a CUDA event.
The caller *syncs* before it reads the parameter, and *clears* it afterwards. Time runs to the right:

    loader's thread       queue the copy, record_tensor
    loader's stream                     [================= copy ================] event
    caller's thread   sync_device_ .................... launch kernels, clear_
    caller's stream   [====== the layer before ======]  ........................ [== this layer ==]
    tensor.data       host copy                        |device copy           |host copy

The dots are two waits. The caller's thread sleeps until the copy is recorded, since before that there is no event to
wait for. Its stream then waits for the event, while the thread goes on launching kernels. If the loader fails,
`fail_` wakes the sleeping thread with the error.

`clear_` only repoints the tensor, and kernels that were launched may still read the device copy. The caller must not
reuse that memory until they end. In training, the program's waits see to that (`plan/passes/waits.py`).

These functions are typed wrappers. `csrc/handoff.cpp` has the ops, and `fallback.py` the same in Python.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from framework.ops import host, library

Device = torch.device | str
TIMEOUT = 600.0


def record_tensor(tensor: Tensor, new: Tensor, device: Device) -> None:
    """Points `tensor` at `new`, whose copy was queued on the current stream, and records an event there."""
    library.load().record_tensor.default(tensor, new, torch.device(device))


def record_tensors(tensors: Sequence[Tensor], new: Sequence[Tensor], device: Device) -> None:
    """Does `record_tensor` for all the tensors of a layer, with one event."""
    if tensors or new:
        library.load().record_tensor.many(list(tensors), list(new), torch.device(device))


def upload_(tensors: list[Tensor], new: list[Tensor], stream: torch.Stream | None = None, fence: bool = False) -> None:
    """Copies each tensor into its `new` on `stream`, and records it there with an event of its own.

    With `fence`, the copies wait for the current stream's work so far, which may still use their memory.
    """
    library.load().upload_.default(tensors, new, stream, fence)


def sync_device_(tensor: Tensor, device: Device, timeout: float = TIMEOUT, name: str = "a tensor") -> Tensor:
    """Makes the current stream wait for the recorded copy. Until one is recorded, the calling thread waits."""
    return library.load().sync_device_.default(tensor, torch.device(device), timeout, name)


def sync_tensor_(tensor: Tensor, other: Tensor, timeout: float = TIMEOUT, name: str = "a tensor") -> Tensor:
    """Does `sync_device_` for the device that `other` is on."""
    return library.load().sync_tensor_(tensor, other, timeout, name)


def clear_(tensor: Tensor) -> None:
    """Points `tensor` back at its host copy, with no transfer. It then counts as absent, on the CPU too."""
    library.load().clear_(tensor)


def fail_(tensor: Tensor, cause: BaseException) -> None:
    """Makes those who wait for `tensor` raise its loader's error."""
    library.load().fail_(tensor, f"{type(cause).__name__}: {cause}")


def cuda_host(tensor: Tensor) -> Tensor:
    """Returns a CUDA tensor that kernels read in place from host memory. Unpinned memory is copied first.

    With no GPU, it returns a CPU alias that `is_cuda_host` accepts.
    """
    if torch.cuda.is_available() and tensor.is_cpu and not tensor.is_pinned():
        # The op would pin it too, but in torch's rounded-up sizes.
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        memory = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
        tensor = host.pinned_copy(memory).as_strided(tensor.shape, tensor.stride())
    return library.load().cuda_host(tensor)


def is_cuda_host(tensor: Tensor) -> bool:
    """Whether the tensor's memory comes from `cuda_host`. Such a tensor is never uploaded or cleared."""
    return library.load().is_cuda_host(tensor)
