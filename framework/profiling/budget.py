"""Works out the memory budgets of the device and the host, and refuses a job that exceeds them."""

import contextlib
import itertools
import socket
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from framework.distributed import machine
from framework.distributed.world import World
from framework.errors import HeadraceError, require, warn_once
from framework.ops.device import free_memory, has_unified_memory, held_memory, total_memory
from framework.plan.passes.spilling import bytes_spared, spillable
from framework.plan.profile import Profile
from framework.profiling.settings import Settings
from framework.sizes import format_size
from framework.store.state import Form

_DTYPES = {2: torch.bfloat16, 4: torch.float32}
_HEADROOM = 1 << 30  # for kernels that load later and the like, which torch's allocator does not see
_SLACK = 256 << 20  # by which a process may grow while it searches for a placement
_RESERVE = 0.1  # of the free host memory, which is left to the system when the disk can take the rest


def device_budget(world: World, asked: int | None) -> int | None:
    """Returns the device memory that this rank may use: what was asked for, up to its share of what is free."""
    if has_unified_memory(world.device):
        return _unified_budget(world, asked)
    free = free_memory(world.device)
    if free is None:
        return asked
    share = max(free // world.gpu_sharers - _HEADROOM, 0)
    if asked is not None and asked <= share:
        return asked
    if asked is not None:
        _warn_of_less(asked, share)
    if free < total_memory(world.device) // 2:
        warn_once("Other processes hold most of the GPU's memory, which lowers the budget. nvidia-smi lists them.")
    return share


def _unified_budget(world: World, asked: int | None) -> int:
    """Returns the budget of a GPU that takes the host's memory. By default that is half, and the store gets the rest.

    CUDA's own figure is of no use there, since it counts the file cache as taken.
    """
    held = held_memory(world.device)
    spare = max(machine.free_host_memory() // world.gpu_sharers - _HEADROOM, 0)
    if asked is None:
        warn_once("The GPU shares the host's memory, so its budget is half of what is free. swap.gpu_memory sets it.")
        return held + spare // 2
    if asked > held + spare:
        _warn_of_less(asked, held + spare)
    return min(asked, held + spare)


def _warn_of_less(asked: int, share: int) -> None:
    warn_once(f"swap.gpu_memory is {format_size(asked)}, but only {format_size(share)} is free; using that.")


def host_share(world: World, asked: int | None) -> int:
    """Returns this rank's even share of the host memory that its machine can still give."""
    needs, held, supply = _machines(world, 0, asked)[socket.gethostname()]
    return max(supply - held, 0) // len(needs)


def spill_threshold(world: World, asked: int | None, profile: Profile) -> int:
    """Returns the host memory past which this rank's frozen weights go to the disk. Every rank calls this.

    The rest is filled to the brim, so room must be left for a layer to pass through as it loads or is exported.
    """
    free = host_share(world, None)
    largest = max(max(bundle.weight_bytes, bundle.decoded_bytes) for bundle in profile.bundles)
    return min(host_share(world, asked) - _SLACK, free - max(int(_RESERVE * free), 3 * largest))


def check_host_budget(
    world: World, need: int, asked: int | None, spared: Mapping[str, float] | None = None, reserved: int = 0
) -> None:
    """Refuses the job if any machine lacks the host memory that its ranks `need`. Every rank calls this.

    The budget is per machine, and covers what the ranks' processes hold already. `spared` comes from `savings`.
    `reserved` is the part of a single rank's store that it holds already, and that is not in `need`.
    """
    for host, (needs, held, supply) in _machines(world, need, asked).items():
        spared_here = {option: size * len(needs) / world.size for option, size in (spared or {}).items()}
        require_host_memory(sum(needs) + reserved, held - reserved, supply, host, supply == asked, spared_here)


def fits_host_budget(world: World, need: int, asked: int | None) -> bool:
    """Whether `check_host_budget` would pass."""
    return all(sum(needs) + held <= supply for needs, held, supply in _machines(world, need, asked).values())


def savings(profile: Profile, settings: Settings) -> dict[str, float]:
    """Returns the bytes that each memory-saving option would spare, over all ranks.

    Those that keep the precision come first.
    """
    # The options for trained state are AdamW's alone.
    trained = [bundle for bundle in profile.bundles if bundle.trainable and not settings.optimizer.is_muon]
    form = settings.optimizer.form

    def size(form: Form, gradient: bool) -> int:
        return sum(form.bytes_of(bundle.count, _DTYPES[bundle.itemsize], gradient=gradient) for bundle in trained)

    now = size(form, not settings.early)
    frozen = spillable(profile, range(profile.head))
    whole = replace(profile, bundles=tuple(replace(bundle, shards=1) for bundle in profile.bundles))
    sizes = {
        "swap.disk=FOLDER": 0 if settings.swap.disk else bytes_spared(whole, frozen),
        "train.update=early train.clip_norm=null": now - size(form, False),
        "optimizer.moments=8bit": now - size(replace(form, eight_bit=True), not settings.early),
        "optimizer.weights=stochastic": now - size(replace(form, stochastic=True), not settings.early),
    }
    if any(bundle.fp16 for bundle in profile.bundles):  # which works with neither
        del sizes["train.update=early train.clip_norm=null"], sizes["optimizer.weights=stochastic"]
    return {option: spared for option, spared in sizes.items() if spared}


def require_host_memory(
    store: int, held: int, supply: int, host: str, by_config: bool, spared: Mapping[str, float]
) -> None:
    """Raises if the store and the processes exceed the supply, and names the fewest options that would help."""
    processes = f" and {format_size(held)} for the processes" if held else ""
    enough = _fewest_options(store + held, supply, spared)
    option = f" It should fit with {' '.join(enough)}." if enough else ""
    require(
        store + held <= supply,
        f"The job needs at least {format_size(store + held)} of host memory on {host} "
        f"({format_size(store)} for the store{processes}), but has {format_size(supply)}. "
        f"{'Raise swap.host_memory' if by_config else 'Free some memory, add machines'}, give swap=auto more GPU "
        f"memory, or train a smaller model or batch, or LoRA.{option}",
    )


def _fewest_options(need: int, supply: int, spared: Mapping[str, float]) -> tuple[str, ...]:
    """Returns the smallest set of options that brings the need within the supply, or none if no set does."""
    for count in range(1, len(spared) + 1):
        for options in itertools.combinations(spared, count):
            if need - sum(spared[option] for option in options) <= supply:
                return options
    return ()


def _machines(world: World, need: int, asked: int | None) -> dict[str, tuple[tuple[int, ...], int, int]]:
    """Returns, for each machine, its ranks' needs, the memory that they hold already, and its supply."""
    reports = world.gather((socket.gethostname(), need, machine.used_host_memory(), machine.free_host_memory()))
    machines = {}
    for host in dict.fromkeys(report[0] for report in reports):
        local_reports = [report for report in reports if report[0] == host]
        _, needs, held, free = zip(*local_reports, strict=True)
        possible = min(free) + sum(held)
        supply = possible if asked is None else min(asked, possible)
        machines[host] = needs, sum(held), supply
    return machines


@contextlib.contextmanager
def explaining_out_of_memory(budget: int | None) -> Iterator[None]:
    """Turns torch's out-of-memory error into one that names the budget and the remedies."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise HeadraceError(
            f"The GPU ran out of memory within its budget of {format_size(budget or 0)}. "
            "Lower train.micro_batch_size or data.seq_len, or raise swap.gpu_memory."
        ) from error
