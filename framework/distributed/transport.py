"""Chooses NCCL's communicators, checks that a machine has what they need, and says what to try when a link fails."""

import contextlib
import itertools
import os
import socket
from collections.abc import Collection, Iterable, Iterator

import torch
import torch.distributed as dist

from framework.distributed import machine
from framework.distributed.causes import listed
from framework.distributed.membership import NEVER
from framework.distributed.world import World
from framework.errors import HeadraceError, warn_once
from framework.plan.program import Channel, Kind
from framework.sizes import format_size

# An estimate for each rank of a communicator: buffers of about 10 MB, for two NCCL channels in two directions.
SHARED_MEMORY_A_RANK = 40_000_000
SHARED_MEMORY_REMEDY = "Enlarge /dev/shm, as with `docker run --shm-size=1g`, or set the slower NCCL_SHM_DISABLE=1."
_HIDDEN_GPUS_REMEDY = (
    "If each rank sees only its own GPU, NCCL may fail to reach the others'. Show all GPUs to all ranks, as with "
    "`srun --gpu-bind=none`, or try the slower NCCL_P2P_DISABLE=1."
)


def communicators(channels: Iterable[Channel]) -> dict[Channel, tuple[int, ...]]:
    """Returns, for each channel, the ranks of the NCCL communicator that carries its data.

    A collective involves all of its communicator's ranks, so it needs one of just its own. A message involves only its
    two ends, so one communicator serves all the ranks that messages join, which is a pipeline.
    """
    chosen = {channel: tuple(sorted(channel.ranks)) for channel in channels}
    messages = [channel for channel in chosen if channel.purpose not in (Kind.GATHER, Kind.SCATTER)]
    pipelines: dict[int, set[int]] = {}
    for channel in messages:
        joined = {member for rank in channel.ranks for member in pipelines.get(rank, [rank])}
        pipelines |= dict.fromkeys(joined, joined)
    return chosen | {channel: tuple(sorted(pipelines[channel.ranks[0]])) for channel in messages}


def connect(ranks: tuple[int, ...], device: torch.device) -> dist.ProcessGroup | None:
    """Makes a communicator, or none on the CPU, where gloo carries the data too. Every rank calls this."""
    if device.type != "cuda":
        return None
    # With no device, torch would make a communicator for each pair, and from 2.15 guess the GPU from LOCAL_RANK.
    return dist.new_group(list(ranks), NEVER, "nccl", device_id=device)


def prepare_nccl(world: World, communicators: Collection[tuple[int, ...]]) -> None:
    """Sets NCCL up for these groups of ranks, and warns if /dev/shm seems too small. Every rank calls this."""
    # torch would warn that messages on one communicator take turns, which the links arrange themselves.
    os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "0")
    places = world.gather((os.environ.get("NCCL_HOSTID", socket.gethostname()), world.device.index))
    own_host = places[world.rank][0]
    gpus = {rank: gpu for rank, (host, gpu) in enumerate(places) if host == own_host}
    groups = ([gpus[rank] for rank in ranks if rank in gpus] for ranks in communicators)
    need = sum(SHARED_MEMORY_A_RANK * len(group) for group in groups if uses_shared_memory(group))
    if world.rank == min(gpus) and need > (free := machine.free_shared_memory()):
        warn_once(
            f"These GPUs have no peer-to-peer access, so NCCL may need about {format_size(need)} of /dev/shm, which "
            f"has {format_size(free)} free. {SHARED_MEMORY_REMEDY}"
        )


def uses_shared_memory(gpus: Collection[int]) -> bool:
    """Whether NCCL joins these GPUs of one machine through host memory."""
    if len(gpus) < 2 or os.environ.get("NCCL_SHM_DISABLE") == "1":
        return False
    if os.environ.get("NCCL_P2P_DISABLE") == "1":
        return True
    pairs = itertools.combinations(gpus, 2)
    # Ranks that each see one GPU all call it 0, and cannot ask about the others.
    return not all(one != other and torch.cuda.can_device_access_peer(one, other) for one, other in pairs)


def advice(device: torch.device) -> str:
    """Returns what the user can try when a link hangs or corrupts data."""
    if device.type != "cuda":
        return "Check the network between them."
    return (
        "Within a machine, try NCCL_P2P_DISABLE=1, which sends through /dev/shm "
        f"({format_size(machine.free_shared_memory())} free). "
        "Between machines, set NCCL_SOCKET_IFNAME or NCCL_IB_DISABLE=1."
    )


@contextlib.contextmanager
def explaining_failure(channel: Channel, device: torch.device) -> Iterator[None]:
    """Turns NCCL's refusal to connect into an error with a remedy."""
    try:
        yield
    except RuntimeError as error:
        text = " ".join(str(error).split())
        if not isinstance(error, dist.DistBackendError) and "NCCL" not in text:
            raise
        short_of_room = "/dev/shm" in text or "shared memory" in text
        remedy = SHARED_MEMORY_REMEDY if short_of_room else f"{advice(device)} NCCL_DEBUG=WARN shows more."
        if "invalid device ordinal" in text or "nvmlDeviceGetHandleByPciBusId" in text:
            remedy = _HIDDEN_GPUS_REMEDY
        cause = text[-300:]  # NCCL gives its own last error at the end
        raise HeadraceError(f"NCCL cannot connect {listed(channel.ranks)}: {cause} {remedy}") from error
