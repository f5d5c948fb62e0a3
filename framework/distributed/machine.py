"""Finds the cores and host memory that this process may use, and shares the cores among a machine's ranks."""

import contextlib
import math
import os
import shutil
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

ROOT = Path("/")
_ENOUGH_THREADS = 16  # with so many, the update waits for memory and no longer for cores


class Cores(NamedTuple):
    """The cores that a rank could run on."""

    host: str
    allowed: frozenset[int]
    near: frozenset[int]  # those of them on its GPU's NUMA node

    @staticmethod
    def of(device: torch.device) -> "Cores":
        return Cores(socket.gethostname(), frozenset(os.sched_getaffinity(0)), cores_near(device))


class Binding(NamedTuple):
    """The cores that a rank runs on, and how many threads it uses."""

    cores: frozenset[int]
    threads: int
    threads_if_unbound: int


def binding_of(ranks: Sequence[Cores], rank: int, quota: float, bind: bool | None = None) -> Binding:
    """Chooses whether a rank runs on its GPU's NUMA node or on all its allowed cores. A machine's ranks choose alike.

    Near memory is faster, but not enough to make up for losing most of the cores. `bind` overrules the choice.
    """
    bound = [(cores.host, cores.near) for cores in ranks]
    unbound = [(cores.host, cores.allowed) for cores in ranks]

    def loses_little(neighbour: int) -> bool:
        left, whole = share_of(bound, neighbour, quota), share_of(unbound, neighbour, quota)
        return left >= whole or left >= max(whole / 2, _ENOUGH_THREADS)

    if bind is None:
        bind = all(loses_little(other) for other, cores in enumerate(ranks) if cores.host == ranks[rank].host)
    claims = bound if bind else unbound
    return Binding(claims[rank][1], share_of(claims, rank, quota), share_of(unbound, rank, quota))


def cores_near(device: torch.device) -> frozenset[int]:
    """Returns the allowed cores, narrowed to the GPU's NUMA node where that is known."""
    allowed = frozenset(os.sched_getaffinity(0))
    if device.type != "cuda":
        return allowed
    return (allowed & cores_of_node(pci_address(device))) or allowed


def pci_address(device: torch.device) -> str:
    """Returns a GPU's address as Linux writes it."""
    gpu: Any = torch.cuda.get_device_properties(device)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def cores_of_node(pci_address: str, root: Path = ROOT) -> frozenset[int]:
    """Returns the cores on a PCI device's NUMA node, or none if Linux does not say which node that is."""
    node = read(root / "sys/bus/pci/devices" / pci_address / "numa_node")
    spans = [span.split("-") for span in read(root / f"sys/devices/system/node/node{node}/cpulist").split(",") if span]
    return frozenset(core for span in spans for core in range(int(span[0]), int(span[-1]) + 1))


def share_of(claims: Sequence[tuple[str, frozenset[int]]], rank: int, quota: float = math.inf) -> int:
    """Returns a rank's thread count, from each rank's machine and cores. A core is split among all who may use it."""
    host, cores = claims[rank]
    neighbours = [theirs for name, theirs in claims if name == host]
    share = math.fsum(1 / sum(core in theirs for theirs in neighbours) for core in cores)
    return max(1, int(min(share, quota / len(neighbours)) + 1e-9))


def run_on(cores: frozenset[int], threads: int) -> None:
    """Confines the calling thread to `cores`, and sets torch's thread count.

    Threads started from here on inherit the cores, and the memory that they touch first lands on that NUMA node.
    """
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(threads)  # torchrun sets OMP_NUM_THREADS=1


def cpu_quota(root: Path = ROOT) -> float:
    """Returns how many cores' worth of time the control groups allow, as in a container with a CPU limit."""
    quota = math.inf
    for group in _control_groups("cpu", root):
        version_1 = [read(group / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
        limit = read(group / "cpu.max").split() or version_1
        if limit[0].isdigit():
            quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


def free_host_memory(root: Path = ROOT) -> int:
    """Returns the bytes that can still be allocated, within the control groups' limits. File cache counts as free."""
    free = psutil.virtual_memory().available
    for group in _control_groups("memory", root):
        limit = read(group / "memory.max") or read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            used = int(read(group / "memory.current") or read(group / "memory.usage_in_bytes") or 0)
            stats = dict(line.split() for line in read(group / "memory.stat").splitlines())
            cache = sum(int(stats.get(f"total_{key}", stats.get(key, 0))) for key in ("inactive_file", "active_file"))
            free = min(free, int(limit) - used + cache)
    return free


def free_shared_memory() -> int:
    """Returns the bytes that /dev/shm can still take."""
    return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 0


def used_host_memory() -> int:
    """Returns this process's resident bytes."""
    return psutil.Process().memory_info().rss


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and its ancestors, in version 1 or 2."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def read(path: Path) -> str:
    """Returns the text of one of the kernel's files, or none if it is missing."""
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
