"""Accounts for memory and controls random state, with the same calls on CUDA and on the CPU."""

import contextlib
import random
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from framework.errors import first_line
from framework.garbage import collector_paused

_SMALL_BLOCK = 1 << 20  # up to this size, torch's allocator draws on a pool of its own


def driver_fault() -> str | None:
    """Starts CUDA, and says why if that fails. torch counts the GPUs without it, so it also counts unusable ones."""
    try:
        torch.cuda.init()
    except RuntimeError as error:
        too_old = re.search(r"driver on your system is too old \(found version (\d+)\)", str(error))
        if not too_old:
            return f"CUDA cannot start: {first_line(error).rstrip('.')}. Check the driver with nvidia-smi."
        major, minor = divmod(int(too_old[1]) // 10, 100)
        return (
            f"The NVIDIA driver is too old: it supports CUDA {major}.{minor}, and torch {torch.__version__} is built "
            f"for CUDA {torch.version.cuda}. Update the driver, or install a torch that is built for CUDA {major}."
        )
    return None


def has_unified_memory(device: torch.device) -> bool:
    """Whether this is a GPU with no memory of its own, which takes the host's, as in a DGX Spark or a Jetson."""
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


def use_in_this_thread(device: torch.device) -> None:
    """Makes `device` this thread's current one. A new thread has GPU 0, where even a wait would open a context."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def generator(device: torch.device) -> torch.Generator:
    """Returns the random generator that dropout and initialisers draw from on this device."""
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[device.index]


def seed_all(device: torch.device, seed: int) -> None:
    """Seeds the device's generator, and those of torch, NumPy and Python on the host, since a model may use any."""
    for source in {generator(device), torch.default_generator}:
        source.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextlib.contextmanager
def own_random_state(device: torch.device) -> Iterator[None]:
    """Restores, on leaving, the state of every generator that `seed_all` seeds."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng([device.index] if device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Makes fp32 matmuls and cuDNN kernels run at full precision inside the block."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as stack:

        def switch(owner: Any, name: str, value: object) -> None:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        # torch refuses to read its older switches once the newer ones say otherwise, and then those are used.
        try:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        except RuntimeError:
            switch(backends.cuda.matmul, "fp32_precision", "ieee")
        try:
            switch(backends.cudnn, "allow_tf32", False)
        except RuntimeError:
            for owner in (backends.cudnn.conv, backends.cudnn.rnn):
                switch(owner, "fp32_precision", "ieee")
        yield


def free_memory(device: torch.device) -> int | None:
    """Returns the most device memory that torch could hold now, with what it has already. None on the CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def total_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1]


def limit_memory(device: torch.device, size: int | None) -> None:
    """Makes torch's allocator fail rather than hold more than `size`. None lifts the limit."""
    if device.type == "cuda":
        total = total_memory(device)
        torch.cuda.set_per_process_memory_fraction(1.0 if size is None else min(size / total, 1.0), device)


@contextlib.contextmanager
def own_memory_limit(device: torch.device) -> Iterator[None]:
    """Restores the allocator's limit on leaving, whatever `limit_memory` has set meanwhile."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            fraction = torch.cuda.get_per_process_memory_fraction(device)
            stack.callback(torch.cuda.set_per_process_memory_fraction, fraction, device)
        yield


def reserved_memory(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


def held_memory(device: torch.device) -> int:
    """Empties the allocator's cache, and returns the bytes that stay reserved."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return reserved_memory(device)


@contextlib.contextmanager
def _freeing_nothing_older(device: torch.device) -> Iterator[None]:
    """Keeps earlier tensors from being freed during a measurement, where each would hide as many new bytes.

    Autograd's thread for a GPU holds a pass's gradients until it next gets a core, so an empty pass waits for that.
    """
    nothing = torch.empty(0, device=device, requires_grad=True)
    with torch.enable_grad():
        nothing.neg().backward(nothing.detach())
    with collector_paused():
        yield


def peak_of(work: Callable[[], object], device: torch.device) -> tuple[int, int]:
    """Runs `work`, and returns the most CUDA memory that it adds at any moment, in large blocks and in small ones."""
    pools = ("allocated_bytes.large_pool", "allocated_bytes.small_pool")
    with _freeing_nothing_older(device):
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)
        work()
        after = torch.cuda.memory_stats(device)
    large, small = (after[f"{pool}.peak"] - before[f"{pool}.current"] for pool in pools)
    return large, small


def retained_by(work: Callable[[], object], device: torch.device, weights: Iterable[torch.Tensor]) -> int:
    """Runs `work`, and returns the bytes of the autograd graph that it leaves behind, without the `weights`."""
    if device.type == "cuda":
        with _freeing_nothing_older(device):
            before = torch.cuda.memory_allocated(device)
            work()
            return torch.cuda.memory_allocated(device) - before
    sizes: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        work()
    weight_addresses = {weight.untyped_storage().data_ptr() for weight in weights}
    return sum(size for address, size in sizes.items() if address not in weight_addresses)


def set_aside(device: torch.device, large: int, small: int) -> None:
    """Leaves memory in the allocator's cache for temporaries.

    The large part is one segment. Blocks cut from it merge again when freed, so varying shapes do not make it grow.
    """
    if device.type == "cuda":
        torch.cuda.empty_cache()
        sizes = [large] + [_SMALL_BLOCK] * (small // _SMALL_BLOCK)
        blocks = [torch.empty(size, dtype=torch.uint8, device=device) for size in sizes]
        blocks.clear()


def has_bf16_kernels(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether this is bf16 on a GPU whose tensor cores take it, which flash attention and its like need."""
    return device.type == "cuda" and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] >= 8
