"""Moves tensors between ranks during a step: sends, all-gathers and reduce-scatters.

A *channel* is some ranks and a purpose, such as the hidden states that go from rank 0 to rank 1. Each has a gloo group
of its own. On GPUs its ranks only meet there, and NCCL carries the data.

An NCCL kernel spins on the GPU until its peer's has started, and CUDA does not promise that anything else makes
progress meanwhile: loading a kernel or freeing memory waits for the GPU to drain, and blocks other threads' launches.
So the ranks first agree on the host, and each has at most one NCCL kernel in flight:

    1. each waits until its buffer is ready, and tells the lowest rank
    2. a token goes up the ranks, and each takes its lock before passing it on, so that no cycle of waits can form
    3. the highest tells the others
    4. all launch, wait for the end, and unlock

So transfers never overlap on a rank, and any two ranks see theirs in one order. Channels can therefore share an NCCL
communicator, each of which takes up to half a gigabyte of the GPU, and a stream. Sharing adds no wait: a transfer
reaches them only once nothing can hold it up, which is the rendezvous that the checker assumes.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from framework.distributed import activity, patterns, transport
from framework.distributed.activity import For
from framework.distributed.causes import Refusal, listed
from framework.distributed.membership import NEVER
from framework.distributed.world import World
from framework.ops.streams import Stream
from framework.plan.program import Channel

# torch 2.13 renames these two, and warns of the old names.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
_TOKEN_TAG = 1


class _Words(NamedTuple):
    """How a report of a stall describes a channel's waits. The texts are made once, since every message needs them."""

    peers: list[int]
    meeting: str
    transfer: str

    @staticmethod
    def of(channel: Channel, world: World) -> "_Words":
        peers = [rank for rank in channel.ranks if rank != world.rank]
        transfer = f"data between {listed(channel.ranks)} ({channel.purpose}), which hangs."
        meeting = f"{listed(peers)} to come to the {channel.purpose} channel"
        return _Words(peers, meeting, f"{transfer} {transport.advice(world.device)}")


class Links:
    """This rank's connections, with a process group for each channel that it is on.

    One thread at a time may use a channel, and its ranks must make the same calls on it in the same order.
    """

    def __init__(self, world: World, channels: Iterable[Channel]) -> None:
        """Connects the channels, and tries each with known values. Every rank passes the channels of all ranks."""
        self._world = world
        self._in_flight = threading.Lock()
        self._groups: dict[Channel, dist.ProcessGroup] = {}
        self._words = {channel: _Words.of(channel, world) for channel in set(channels)}
        self._communicators = transport.communicators(self._words)
        self._nccl: dict[tuple[int, ...], dist.ProcessGroup] = {}
        if world.device.type == "cuda" and self._words:
            transport.prepare_nccl(world, set(self._communicators.values()))
        made: set[tuple[int, ...]] = set()
        faults = []
        # Connecting blocks until the peers connect too, so all ranks do it in one order.
        for channel in sorted(self._words):
            with activity.doing("the start-up check of the links"), transport.explaining_failure(channel, world.device):
                with self._meeting(channel):
                    group = dist.new_group(sorted(channel.ranks), NEVER, "gloo")
                    if (members := self._communicators[channel]) not in made:
                        made.add(members)
                        nccl = transport.connect(members, world.device)
                        if nccl is not None and world.rank in members:
                            self._nccl[members] = nccl
                if world.rank in channel.ranks:
                    self._groups[channel] = group
                    faults.append(self._try(channel))
        faults_by_rank = world.gather([fault for fault in faults if fault])
        for rank, theirs in enumerate(faults_by_rank):
            if theirs:
                self.close()
                raise Refusal(theirs[0], rank)

    def carry(self, channel: Channel, tensor: Tensor) -> None:
        """Sends `tensor` or receives into it, according to which end of the channel this rank is."""
        source, target = channel.ranks
        with self._agreed(channel) as group:
            if self._world.rank == source:
                dist.send(tensor, target, group)
            else:
                dist.recv(tensor, source, group)

    def gather(self, channel: Channel, whole: Tensor) -> None:
        """All-gathers in place: fills in the other ranks' shards of a flat tensor."""
        data = whole.view(torch.uint8)
        with self._agreed(channel) as group:
            getattr(dist, _ALL_GATHER)(data, self._world.shard_of(data, channel.ranks), group=group)

    def scatter(self, channel: Channel, whole: Tensor) -> None:
        """Reduce-scatters in place: leaves the ranks' sum in this rank's shard. The other shards are then undefined."""
        with self._agreed(channel) as group:
            getattr(dist, _REDUCE_SCATTER)(self._world.shard_of(whole, channel.ranks), whole, group=group)

    def tally(self, channel: Channel, values: list[float]) -> list[float]:
        """Sums a few numbers over the channel's ranks, which all get the same bits. It uses gloo, so needs no lock."""
        tensor = torch.tensor(values, dtype=torch.float64)
        with self._meeting(channel):
            dist.all_reduce(tensor, group=self._groups[channel])
        return tensor.tolist()

    def close(self) -> None:
        while self._nccl:
            dist.destroy_process_group(self._nccl.pop(min(self._nccl)))
        while self._groups:
            dist.destroy_process_group(self._groups.pop(min(self._groups)))

    def _try(self, channel: Channel) -> str | None:
        """Sends known values, and says what is wrong if they do not arrive intact. The watchdog finds a hang."""
        world = self._world
        given, part, expected = patterns.trial(channel, world.rank)
        tensor = given.to(world.device)
        collectives = {"gather": self.gather, "scatter": self.scatter}
        collectives.get(channel.purpose, self.carry)(channel, tensor)
        if wrong := int((tensor.cpu()[part] != expected).sum()):
            return (
                f"The link between {listed(channel.ranks)} ({channel.purpose}) corrupts data: {wrong} of "
                f"{len(expected)} known values reached rank {world.rank} changed. {transport.advice(world.device)}"
            )
        return None

    def _meeting(self, channel: Channel) -> contextlib.AbstractContextManager[None]:
        return activity.waiting(For.PEERS, self._words[channel].meeting, self._words[channel].peers)

    @contextlib.contextmanager
    def _agreed(self, channel: Channel) -> Iterator[dist.ProcessGroup]:
        """Meets the channel's other ranks by the module's four steps, and yields the group for one transfer."""
        group, stream = self._groups[channel], Stream.in_use(self._world.device)
        ranks, token = sorted(channel.ranks), torch.zeros(1)
        place = ranks.index(self._world.rank)
        activity.drain(stream)
        with contextlib.ExitStack() as held:
            with self._meeting(channel):
                dist.gather(token, None if place else list(torch.empty(len(ranks), 1)), ranks[0], group)
                if place:
                    group.recv([token], place - 1, _TOKEN_TAG).wait()
                held.enter_context(self._in_flight)
                if place + 1 < len(ranks):
                    group.send([token], place + 1, _TOKEN_TAG).wait()
                dist.broadcast(token, ranks[-1], group)
            with activity.waiting(For.TRANSFER, self._words[channel].transfer):
                yield self._nccl.get(self._communicators[channel], group)
                stream.drain()
