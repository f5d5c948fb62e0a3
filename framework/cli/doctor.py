"""`headrace doctor`: checks this machine, and names what would slow a job down."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from framework import ops
from framework.distributed import machine, transport
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.ops.builder import BuildError, build, cache_folder
from framework.ops.device import driver_fault, has_unified_memory
from framework.profiling.rates import measure_alone
from framework.profiling.stopwatch import seconds_of
from framework.sizes import format_size
from framework.store.disk import SpillFile, free_space, measure_read_rate
from framework.store.folders import nearest_existing

_BYTES_A_PARAMETER = 14  # of host memory, for full training in bf16
_SLOW_LINK = 8e9  # bytes a second. Any PCIe 3 x16 slot gives more
_SLOW_DISK = 1e9  # bytes a second. A SATA drive gives less, and any NVMe drive more


def examine(swap_disk: Path | None = None) -> Iterator[str]:
    """Yields a line for each check. It starts with "ok", or with "!!" and then ends with the problem and its remedy.

    `swap_disk` is a folder to try out as `swap.disk`.
    """
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    yield _line("software", f"Python {sys.version.split()[0]}, {versions}")
    yield _compiler()
    allowed, quota = len(os.sched_getaffinity(0)), machine.cpu_quota()
    limited = f", but its control group allows {quota:g}" if quota < allowed else ""
    yield _line("cores", f"{allowed} of {os.cpu_count()} are open to this process{limited}")
    free, memory = machine.free_host_memory(), psutil.virtual_memory()
    capped = " under its control group's limit" if free < 0.98 * memory.available else ""
    fits = f"enough to train {free / _BYTES_A_PARAMETER / 1e9:.1f} billion parameters in full"
    yield _line("memory", f"{format_size(free)} of {format_size(memory.total)} is free{capped}, {fits}")
    disk = format_size(shutil.disk_usage(".").free)
    yield _line("disk", f"{disk} is free here. A checkpoint takes 12 bytes a parameter")
    yield _swap_disk(swap_disk)
    if not torch.cuda.device_count():
        cause = "finds none" if torch.version.cuda else "is built without CUDA"
        yield _line("GPUs", f"torch {torch.__version__} {cause}", "Training runs on the CPU, which is slow.")
        yield _line("pinning", "not needed without a GPU")
        yield _line("link", "none to measure")
        return
    if fault := driver_fault():
        yield _line("GPUs", f"torch finds {torch.cuda.device_count()}, but can use none", fault)
        return
    yield _pinning()
    if torch.cuda.device_count() > 1:
        yield _shared_memory(range(torch.cuda.device_count()))
    for index in range(torch.cuda.device_count()):
        yield from _gpu(torch.device("cuda", index))


def _compiler() -> str:
    try:
        build()
    except BuildError as error:
        return _line("compiler", str(error), "Updates run in Python, several times slower. Install g++, or set CXX.")
    return _line("compiler", f"the ops are built in {cache_folder()}, and AdamW uses {ops.instruction_sets()[0]}")


def _swap_disk(folder: Path | None) -> str:
    if folder is None:
        return _line("swap.disk", "not measured. To try a disk for it, run `headrace doctor --disk FOLDER`")
    try:
        with contextlib.closing(SpillFile(folder, {}, make_folder=False)) as file:
            direct = file.direct
        free, rate = free_space(folder), measure_read_rate(folder)
    except HeadraceError as error:
        return _line("swap.disk", "cannot be used", str(error))
    # A misspelt mount point would otherwise pass for the disk that was meant.
    where = f"{folder}" if folder.exists() else f"{folder} does not exist yet. {nearest_existing(folder)}"
    speed = f"reads {rate / 1e9:.2f} GB/s {'with' if direct else 'without'} direct I/O"
    problem = ""
    if not direct:
        problem = "Every byte is copied once more. Choose a folder on ext4 or XFS."
    elif rate < _SLOW_DISK:
        problem = "That is slow, so steps may wait for it. Choose a folder on a local NVMe drive."
    return _line("swap.disk", f"{where} has {format_size(free)} free, and {speed}", problem)


def _pinning() -> str:
    if ops.can_pin():
        return _line("pinning", "works")
    return _line("pinning", "is refused", "Transfers are several times slower. Free some memory, or leave WSL.")


def _shared_memory(gpus: range) -> str:
    free = machine.free_shared_memory()
    if not transport.uses_shared_memory(gpus):
        return _line("/dev/shm", f"{format_size(free)} is free, and the GPUs do not need it")
    need = 2 * len(gpus) * transport.SHARED_MEMORY_A_RANK  # in a loop, each rank has two neighbours
    finding = f"{format_size(free)} is free. With no peer-to-peer access, the GPUs need about {format_size(need)}"
    return _line("/dev/shm", finding, transport.SHARED_MEMORY_REMEDY if free < need else "")


def _gpu(device: torch.device) -> Iterator[str]:
    torch.cuda.set_device(device)
    binding = machine.binding_of([machine.Cores.of(device)], 0, machine.cpu_quota())
    free, total = torch.cuda.mem_get_info(device)
    old = "It has no fast bf16." if torch.cuda.get_device_capability(device)[0] < 8 else ""
    topic, name = f"GPU {device.index}", torch.cuda.get_device_name(device)
    try:
        rates = measure_alone(World(device, threads=binding.threads), torch.bfloat16)
        speed = f"{_tflops(device):.0f} TFLOP/s in bf16"
    except torch.OutOfMemoryError:
        yield _line(topic, f"{name}, {format_size(free)} free", "It is too full to measure.")
        return
    memory = f"{format_size(free)} of {format_size(total)} free"
    yield _line(topic, f"{name}, {'in the memory above' if has_unified_memory(device) else memory}, {speed}", old)
    slow = "That is slow. Look for a narrow slot or a riser." if min(rates.upload, rates.download) < _SLOW_LINK else ""
    yield _line("  link", f"{rates.upload / 1e9:.0f} GB/s to it, {rates.download / 1e9:.0f} GB/s back", slow)
    bound = ", those of its NUMA node" if binding.threads < binding.threads_if_unbound else ""
    yield _line("  cores", f"a single rank on it uses {binding.threads}{bound}")


def _tflops(device: torch.device) -> float:
    matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device=device)
    matrix @ matrix  # the first call loads the kernel
    seconds = seconds_of(lambda: matrix @ matrix, device, 0.2)
    return 2 * len(matrix) ** 3 / seconds / 1e12


def _line(topic: str, finding: str, problem: str = "") -> str:
    if problem:
        return f"!!  {topic:9} {finding}. {problem}"
    return f"ok  {topic:9} {finding}"
