"""Sets a model against the memory that there is, before any weights load."""

import contextlib
import socket
from collections.abc import Iterator

import torch

from framework.errors import HeadraceError, require, warn_once
from framework.ops.device import free_memory
from framework.runtime import machine
from framework.runtime.world import World
from framework.sizes import format_size

_HEADROOM = 1 << 30  # for kernels that load later and the like, which torch's allocator does not see


def device_budget(world: World, asked: int | None) -> int | None:
    free = free_memory(world.device)
    if free is None:
        return asked
    share = max(free // world.gpu_sharers - _HEADROOM, 0)
    if asked is not None and asked > share:
        warn_once(f"swap.gpu_memory is {format_size(asked)}, but only {format_size(share)} is free; using that.")
    return share if asked is None else min(asked, share)


def host_share(world: World, asked: int | None) -> int:
    """This rank's even share of what its machine can still give."""
    needs, held, supply = _machines(world, 0, asked)[socket.gethostname()]
    return max(supply - held, 0) // len(needs)


def check_host_budget(world: World, need: int, asked: int | None) -> None:
    """The budget is per machine, and covers what the ranks' processes hold already."""
    for host, (needs, held, supply) in _machines(world, need, asked).items():
        require_host_memory(sum(needs), held, supply, host, by_config=supply == asked)


def require_host_memory(store: int, held: int, supply: int, host: str, by_config: bool) -> None:
    processes = f" and {format_size(held)} for the processes" if held else ""
    require(
        store + held <= supply,
        f"The job needs at least {format_size(store + held)} of host memory on {host} "
        f"({format_size(store)} for the store{processes}), but has {format_size(supply)}. "
        f"{'Raise swap.host_memory' if by_config else 'Free some memory, add machines'}, give swap=auto more GPU "
        "memory, or train a smaller model or batch.",
    )


def _machines(world: World, need: int, asked: int | None) -> dict[str, tuple[tuple[int, ...], int, int]]:
    """For each machine: its ranks' needs, what they hold, and its supply."""
    reports = world.gather((socket.gethostname(), need, machine.used_host_memory(), machine.free_host_memory()))
    machines = {}
    for host in dict.fromkeys(report[0] for report in reports):
        _, needs, held, free = zip(*(report for report in reports if report[0] == host), strict=True)
        possible = min(free) + sum(held)
        machines[host] = needs, sum(held), possible if asked is None else min(asked, possible)
    return machines


@contextlib.contextmanager
def explaining_out_of_memory(budget: int | None) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise HeadraceError(
            f"The GPU ran out of memory within its budget of {format_size(budget or 0)}. "
            "Lower train.micro_batch_size or data.seq_len, or raise swap.gpu_memory."
        ) from error
