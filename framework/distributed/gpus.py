"""Gives each rank its GPU, and sets CUDA and NCCL up for the way that the ranks have theirs."""

import os
import warnings
from collections.abc import Sequence

import torch

from framework.distributed.causes import Refusal, listed
from framework.errors import require, warn_once
from framework.ops.device import driver_fault
from framework.sizes import count_of

WORK_QUEUES = "CUDA_DEVICE_MAX_CONNECTIONS"
_MOST_WORK_QUEUES = 32  # CUDA allows no more, and has 8 by default


def widen_work_queues(ranks: int, share_gpu: bool) -> None:
    """Asks CUDA for a work queue for each stream, unless the user has chosen a number. Call it before CUDA starts.

    Streams that share a queue wait for each other. A single rank has up to 7, so the default serves it. Several ranks
    each add one for their messages, and torch and NCCL add their own for each communicator.

    Ranks that may share a GPU keep the default. A GPU has only so many queues for all its processes, and past them
    CUDA fails to start with "out of memory".
    """
    if ranks == 1 or share_gpu or WORK_QUEUES in os.environ:
        return
    if torch.cuda.is_initialized():
        warn_once(
            "CUDA has started already, so its streams share 8 work queues and may wait for each other. "
            f"Start the script with {WORK_QUEUES}={_MOST_WORK_QUEUES}."
        )
    else:
        os.environ[WORK_QUEUES] = str(_MOST_WORK_QUEUES)


def choose_device(name: str, local_rank: int) -> torch.device:
    """Returns a rank's device for the setting `name`, which is auto, cuda or cpu. Local ranks take the GPUs in turn.

    A launcher may show each rank only its own GPU, so only `count_sharers` can tell whether there are too few.
    """
    gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if gpus == 0:
        require(name != "cuda", f"device=cuda, but torch {torch.__version__} finds no GPU")
        if name == "auto" and local_rank == 0:
            warn_once("torch finds no GPU, so the model runs on the CPU, which is slow for all but small models.")
        return torch.device("cpu")
    fault = driver_fault()
    require(not fault, f"{fault} To do without the GPU, set device=cpu.")
    # torch says this if autograd's thread begins with a matmul, and then sets the context itself.
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA context")
    return torch.device("cuda", local_rank % gpus)


def count_sharers(uuids: Sequence[str], rank: int, may_share: bool) -> int:
    """Returns how many ranks have this one's GPU, given each rank's. If any share one, NCCL is made to accept that."""
    crowded = next((uuid for uuid in uuids if uuids.count(uuid) > 1), None)
    if crowded is None:
        return 1
    if not may_share:
        sharers = [other for other, uuid in enumerate(uuids) if uuid == crowded]
        raise Refusal(
            f"The same GPU was given to {listed(sharers)}: there are {len(uuids)} ranks but only "
            f"{count_of(len(set(uuids)), 'GPU', 'GPUs')}. Start fewer ranks, check CUDA_VISIBLE_DEVICES, "
            "or for a test set parallel.share_gpu=true.",
            sharers[0],
        )
    # NCCL refuses two ranks on one GPU, unless it takes them to be on different machines, and so joins them by sockets.
    # From 2.30 it has a switch for this, which leaves it its other transports.
    if os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
        os.environ["NCCL_HOSTID"] = f"headrace-{rank}"
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_IB_DISABLE", "1")
    return uuids.count(uuids[rank])
