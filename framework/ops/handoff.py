"""Typed wrappers of the ops that hand a tensor from its loader to its users."""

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
    """`record_tensor` for a whole layer, with one event."""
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
    """`sync_device_` for the device of `other`."""
    return library.load().sync_tensor_(tensor, other, timeout, name)


def clear_(tensor: Tensor) -> None:
    """Points `tensor` back at its host copy, with no transfer. It then counts as absent, on the CPU too."""
    library.load().clear_(tensor)


def fail_(tensor: Tensor, cause: BaseException) -> None:
    """Makes those who wait for `tensor` raise its loader's error."""
    library.load().fail_(tensor, f"{type(cause).__name__}: {cause}")


def cuda_host(tensor: Tensor) -> Tensor:
    """A CUDA tensor that kernels read in place from host memory. With no GPU, a CPU alias that counts as one."""
    if torch.cuda.is_available() and tensor.is_cpu and not tensor.is_pinned():
        # The op would pin it too, but in torch's rounded-up sizes.
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        memory = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
        tensor = host.pinned_copy(memory).as_strided(tensor.shape, tensor.stride())
    return library.load().cuda_host(tensor)


def is_cuda_host(tensor: Tensor) -> bool:
    return library.load().is_cuda_host(tensor)
