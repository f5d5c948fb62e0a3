"""Checks that a machine has what NCCL needs, and tells the user what to try when a link fails."""

import contextlib
import itertools
import os
import socket
from collections.abc import Collection, Iterator

import torch
import torch.distributed as dist

from framework.distributed import machine
from framework.distributed.causes import listed
from framework.distributed.world import World
from framework.errors import HeadraceError, warn_once
from framework.plan.program import Channel
from framework.sizes import format_size

# An estimate for each rank of a communicator: buffers of about 10 MB, for two NCCL channels in two directions.
SHARED_MEMORY_A_RANK = 40_000_000
SHARED_MEMORY_REMEDY = "Enlarge /dev/shm, as with `docker run --shm-size=1g`, or set the slower NCCL_SHM_DISABLE=1."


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
        cause = text[-300:]  # NCCL gives its own last error at the end
        raise HeadraceError(f"NCCL cannot connect {listed(channel.ranks)}: {cause} {remedy}") from error
