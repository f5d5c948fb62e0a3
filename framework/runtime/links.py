"""Messages and reductions between ranks, with a process group for each channel.

An NCCL kernel spins on the GPU until its peer's has started, and CUDA does not promise that anything else makes
progress meanwhile: loading a kernel or freeing memory waits for the GPU to drain, and blocks other threads' launches.
So the ranks first agree on the host, and each has at most one NCCL kernel in flight:

    1. each waits until its buffer is ready, then meets the others
    2. each takes its rank's lock, lowest rank first, so that no cycle of waits can form
    3. all launch, wait for the end, and unlock
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from framework.ops.streams import Stream
from framework.plan.program import Channel
from framework.runtime.world import World


class Links:
    def __init__(self, world: World, channels: Iterable[Channel]) -> None:
        """Every rank passes the channels of all ranks."""
        self._world = world
        self._in_flight = threading.Lock()
        self._groups: dict[Channel, dist.ProcessGroup] = {}
        backend = "cpu:gloo,cuda:nccl" if world.device.type == "cuda" else "gloo"
        # Connecting blocks until the peers connect too, so all ranks do it in one order.
        for channel in sorted(set(channels)):
            group = dist.new_group(sorted(channel.ranks), timedelta(seconds=world.timeout), backend)
            if world.rank in channel.ranks:
                self._groups[channel] = group
                exchange = self.reduce if channel.purpose == "reduce" else self.carry
                exchange(channel, torch.zeros(1, device=world.device))

    def carry(self, channel: Channel, tensor: Tensor) -> None:
        """Sends `tensor` or receives into it, according to which end of the channel this rank is."""
        source, target = channel.ranks
        with self._agreed(channel) as group:
            if self._world.rank == source:
                dist.send(tensor, target, group)
            else:
                dist.recv(tensor, source, group)

    def reduce(self, channel: Channel, tensor: Tensor) -> None:
        with self._agreed(channel) as group:
            dist.all_reduce(tensor, group=group)

    def close(self) -> None:
        while self._groups:
            dist.destroy_process_group(self._groups.pop(min(self._groups)))

    @contextlib.contextmanager
    def _agreed(self, channel: Channel) -> Iterator[dist.ProcessGroup]:
        group, stream = self._groups[channel], Stream.in_use(self._world.device)
        token = torch.zeros(1)
        stream.drain()
        dist.all_reduce(token, group=group)
        with contextlib.ExitStack() as held:
            for rank in sorted(channel.ranks):
                if rank == self._world.rank:
                    held.enter_context(self._in_flight)
                dist.all_reduce(token, group=group)
            yield group
            stream.drain()
