"""Messages and collectives between ranks, with a process group for each channel.

An NCCL kernel spins on the GPU until its peer's has started, and CUDA does not promise that anything else makes
progress meanwhile: loading a kernel or freeing memory waits for the GPU to drain, and blocks other threads' launches.
So the ranks first agree on the host, and each has at most one NCCL kernel in flight:

    1. each waits until its buffer is ready, and tells the lowest rank
    2. a token goes up the ranks, and each takes its lock before passing it on, so that no cycle of waits can form
    3. the highest tells the others
    4. all launch, wait for the end, and unlock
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

# torch 2.13 renames these two, and warns of the old names.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
_TOKEN_TAG = 1


class Links:
    """One thread at a time uses a channel, and its ranks make the same calls on it in the same order."""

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
                collectives = {"reduce": self.reduce, "gather": self.gather, "scatter": self.scatter}
                exchange = collectives.get(channel.purpose, self.carry)
                exchange(channel, torch.zeros(len(channel.ranks), device=world.device))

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

    def gather(self, channel: Channel, whole: Tensor) -> None:
        """Fills in the other ranks' shards of a flat tensor."""
        data = whole.view(torch.uint8)
        with self._agreed(channel) as group:
            getattr(dist, _ALL_GATHER)(data, self._shard(channel, data), group=group)

    def scatter(self, channel: Channel, whole: Tensor) -> None:
        """Leaves the sum over the ranks in this rank's shard of a flat tensor. The other shards are then undefined."""
        with self._agreed(channel) as group:
            getattr(dist, _REDUCE_SCATTER)(self._shard(channel, whole), whole, group=group)

    def tally(self, channel: Channel, values: list[float]) -> list[float]:
        """Sums on the host, and so needs no lock. All ranks get the same bits."""
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, group=self._groups[channel])
        return tensor.tolist()

    def close(self) -> None:
        while self._groups:
            dist.destroy_process_group(self._groups.pop(min(self._groups)))

    def _shard(self, channel: Channel, whole: Tensor) -> Tensor:
        """NCCL works in place when the shard lies at its rank's offset in the whole."""
        return whole.view(len(channel.ranks), -1)[channel.ranks.index(self._world.rank)]

    @contextlib.contextmanager
    def _agreed(self, channel: Channel) -> Iterator[dist.ProcessGroup]:
        group, stream = self._groups[channel], Stream.in_use(self._world.device)
        ranks, token = sorted(channel.ranks), torch.zeros(1)
        place = ranks.index(self._world.rank)
        stream.drain()
        dist.gather(token, None if place else list(torch.empty(len(ranks), 1)), ranks[0], group)
        if place:
            group.recv([token], place - 1, _TOKEN_TAG).wait()
        with self._in_flight:
            if place + 1 < len(ranks):
                group.send([token], place + 1, _TOKEN_TAG).wait()
            dist.broadcast(token, ranks[-1], group)
            yield group
            stream.drain()
