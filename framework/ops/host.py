"""Allocates pinned host memory, which the GPU can address, in exact sizes.

torch's own pinned allocator rounds sizes up to a power of two and keeps what is freed, so this maps private pages and
registers them with the driver. That also leaves /dev/shm alone.
"""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from framework.errors import warn_once
from framework.ops.torch_private import has_cuda_context

_PORTABLE_AND_MAPPED = 0x1 | 0x2
_not_inherited: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def pinned_empty(shape: Sequence[int], dtype: torch.dtype, pin: bool = True, inherit: bool = True) -> Tensor:
    """Returns a zeroed tensor, pinned where there is a GPU. Its memory goes back to the system with its last view.

    A fork, such as a DataLoader's worker, copies pinned pages at once. With `inherit=False` the child does not get
    the memory, and must not touch the tensor.
    """
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.empty(tuple(shape), dtype=dtype)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel may lack huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    if not inherit:
        pages.madvise(mmap.MADV_DONTFORK)
        _not_inherited.add(pages)
    owner = np.frombuffer(pages, dtype=np.uint8)
    memory = torch.from_numpy(owner)
    if pin and torch.cuda.is_available():
        memory[:: mmap.PAGESIZE] = 0  # the driver would fault the pages in on one core, under its lock
        if refusal := _register(memory.data_ptr(), size):
            warn_once(
                f"Host memory could not be pinned ({refusal}; the driver needs it free in RAM, and WSL limits it). "
                "Training goes on unpinned: transfers are several times slower, and nothing is read in place."
            )
        else:
            # The finalizer holds the pages, so they stay mapped until it has run.
            device = torch.cuda.current_device()
            finalizer = weakref.finalize(owner, _unregister, pages, memory.data_ptr(), device, os.getpid())
            finalizer.atexit = False
    return memory.view(dtype).view(tuple(shape))


def can_pin() -> bool:
    """Whether there is a GPU whose driver agrees to pin memory, which is tried on one MiB."""
    return pinned_empty((1 << 20,), torch.uint8).is_pinned()


def pinned_copy(source: Tensor, dtype: torch.dtype | None = None, inherit: bool = True) -> Tensor:
    """Returns a pinned copy with the source's strides, or a dense one if the source overlaps itself or has gaps."""
    strides = torch.empty_like(source, device="meta").stride()
    flat = pinned_empty((source.numel(),), dtype or source.dtype, inherit=inherit)
    return flat.as_strided(source.shape, strides).copy_(source.detach())


def device_address(address: int) -> int:
    """Translates the address of pinned host memory to the one at which the GPU sees it."""
    torch.cuda.current_stream().query()  # gives this thread a context
    result = ctypes.c_void_p()
    if error := _call("cuMemHostGetDevicePointer_v2", ctypes.byref(result), ctypes.c_void_p(address), 0):
        raise RuntimeError(f"cuda_host: the GPU cannot address this host memory ({error})")
    return result.value or 0


def _register(address: int, size: int) -> str | None:
    torch.cuda.default_stream().synchronize()  # gives this thread a context
    return _call("cuMemHostRegister_v2", ctypes.c_void_p(address), ctypes.c_size_t(size), _PORTABLE_AND_MAPPED)


def _unregister(pages: mmap.mmap, address: int, device: int, process: int) -> None:
    if os.getpid() != process:  # a forked child cannot use CUDA, and its pages are not pinned
        return
    # A copy on any stream of any GPU in use may still be touching the pages.
    for index in range(torch.cuda.device_count()):
        if has_cuda_context(index):
            torch.cuda.synchronize(index)
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        _call("cuMemHostUnregister", ctypes.c_void_p(address))


def _never_unmap_in_child() -> None:
    """Keeps a forked child from freeing the pages that it did not inherit.

    The child may put its own memory where they were, and freeing a tensor would then unmap that.
    """
    for pages in _not_inherited:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pages))


os.register_at_fork(after_in_child=_never_unmap_in_child)


def _call(function: str, *arguments: object) -> str | None:
    """Calls a function of the CUDA driver, and returns the name of its error, if any.

    The runtime API is not used, since an error there would resurface at torch's next launch.
    """
    status = getattr(_driver(), function)(*arguments)
    if status == 0:
        return None
    name = ctypes.c_char_p()
    _driver().cuGetErrorName(status, ctypes.byref(name))
    return name.value.decode() if name.value else f"CUDA error {status}"


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
