"""Reads the versions and the topology that a bug report needs. None of them names a user or a host."""

import os
import platform
import re
import socket
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from framework.cli.selftest.findings import Rank
from framework.distributed import machine
from framework.distributed.gpus import WORK_QUEUES
from framework.distributed.world import World
from framework.ops.device import has_unified_memory
from framework.sizes import format_size
from framework.version import VERSION

# Only these are shown, since others may hold addresses, names or secrets.
_VARIABLES = (
    WORK_QUEUES,
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_SHM_DISABLE",
    "NCCL_IB_DISABLE",
    "NCCL_CUMEM_ENABLE",
    "NCCL_CUMEM_HOST_ENABLE",
    "NCCL_MULTI_RANK_GPU_ENABLE",
)


def software() -> str:
    """Lists the versions of all that a job runs on. It does not start CUDA."""
    versions = {"headrace": VERSION, "Python": platform.python_version(), "torch": torch.__version__}
    versions["transformers"] = version("transformers")
    if torch.version.cuda:
        versions["CUDA"] = torch.version.cuda
        versions["driver"] = _found(r"\s(\d+\.\d+[\d.]*)", machine.read(Path("/proc/driver/nvidia/version")))
    if torch.distributed.is_nccl_available():
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    versions["Linux"] = _found(r"([\d.]+)", platform.release())  # a custom build's suffix may name its builder
    return ", ".join(f"{name} {number}" for name, number in versions.items())


def hardware() -> str:
    """Describes this machine's CPU and memory."""
    processor = _found(r"model name\s*: (.*)", machine.read(Path("/proc/cpuinfo")), platform.machine())
    cores = min(len(os.sched_getaffinity(0)), machine.cpu_quota())
    free, total, shared = machine.free_host_memory(), psutil.virtual_memory().total, machine.free_shared_memory()
    memory = f"{format_size(free)} of {format_size(total)} free, /dev/shm {format_size(shared)} free"
    return f"{processor}, {cores:g} of {os.cpu_count()} cores, {memory}"


def rank(world: World) -> Rank:
    """Describes this rank's device. Every rank calls this."""
    given = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    variables = {name: value if re.fullmatch(r"\d{1,3}|[A-Z]{3}", value) else "?" for name, value in given.items()}
    if world.device.type != "cuda":
        return Rank("CPU", world.threads, None, variables)
    gpu: Any = torch.cuda.get_device_properties(world.device)
    address = machine.pci_address(world.device)
    speed, width, widest, node = (
        _found(r"^([\d.]+)", machine.read(Path("/sys/bus/pci/devices", address, name)))
        for name in ("max_link_speed", "current_link_width", "max_link_width", "numa_node")
    )
    memory = f"{format_size(gpu.total_memory)}{' unified' if has_unified_memory(world.device) else ''}"
    slot = f"PCI {address} x{width} of x{widest} at up to {speed} GT/s, NUMA node {node}"
    return Rank(f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}, {slot}", world.threads, _peers(world), variables)


def _peers(world: World) -> list[int] | None:
    """Returns the other ranks to whose GPUs this one has peer-to-peer access, or None if it does not see them all."""
    visible = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    own, host = visible[world.device.index], socket.gethostname()
    places = enumerate(world.gather((host, own)))
    others = {other: uuid for other, (theirs, uuid) in places if theirs == host and uuid != own}
    if not set(others.values()).issubset(visible):
        return None
    index = world.device.index
    return [other for other, uuid in others.items() if torch.cuda.can_device_access_peer(index, visible.index(uuid))]


def _found(pattern: str, text: str, otherwise: str = "?") -> str:
    match = re.search(pattern, text)
    return match[1] if match else otherwise
