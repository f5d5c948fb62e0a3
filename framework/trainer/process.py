"""Joins the other ranks from a script or a notebook, and leaves the process as it was found."""

import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from framework.distributed import membership
from framework.distributed.causes import Refusal
from framework.distributed.world import ParallelConfig, World, join, settled
from framework.errors import require
from framework.ops.device import own_memory_limit


@contextlib.contextmanager
def entered(device: str, config: ParallelConfig) -> Iterator[World]:
    """Joins the ranks and yields the `World`. Afterwards it restores the process's cores and threads.

    With several ranks, a watch ends the job if one fails. A single rank has none, since it could only end the user's
    process.
    """
    size = int(os.environ.get("WORLD_SIZE", 1))
    connected = dist.is_initialized()
    watched = membership.is_member()
    if connected:
        require(dist.get_world_size() == size, "Start several ranks with torchrun, which sets RANK and WORLD_SIZE")
        require(
            size == 1 or "gloo" in dist.get_backend_config(),
            "The default process group has no gloo. Leave it to the Trainer, or use the backend 'cpu:gloo,cuda:nccl'.",
        )
    cores, threads = os.sched_getaffinity(0), torch.get_num_threads()
    refusal = None
    try:
        world = join(device, config) if size > 1 else settled(device, config, 0, 1)
        try:
            with own_memory_limit(world.device):
                yield world
        except Refusal as error:  # which all ranks raise together
            refusal = error
        # Any other error skips this. The other ranks may then be anywhere, so the watch stays, and ends the job when
        # this process ends.
        _leave(world, watched, connected)
    finally:
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(threads)
    if refusal:
        raise refusal


def _leave(world: World, watched: bool, connected: bool) -> None:
    """Ends the process groups and the watch that joining has started. What was there before stays."""
    for group in world.mesh.get_all_groups() if world.mesh else ():
        dist.destroy_process_group(group)
    if world.size > 1 and not watched:
        membership.end()
        if not connected:
            dist.destroy_process_group()
