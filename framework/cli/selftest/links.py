"""Times the links from the host to each device and between ranks, alone and all at once, and checks what arrives."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from framework import ops
from framework.cli.selftest.findings import HostLink, PeerLink
from framework.distributed.links import Links
from framework.distributed.world import World
from framework.ops.streams import Stream
from framework.plan.program import Channel

_MOST_FOR_ALL_PAIRS = 8  # with more ranks, only neighbours are timed
_BYTES = {"cuda": 32 << 20, "cpu": 2 << 20}  # of a copy or a message
_SECONDS = 0.15  # of each measurement of a host's link
_MESSAGES = 9  # of each size, of which the median counts


def host_link(world: World) -> HostLink:
    """Times this rank's copies while the other ranks wait, and then while they copy too. Every rank calls this."""
    values = _known_values(world.device, world.rank)
    sent, returned = ops.pinned_empty((2, len(values)), values.dtype, pin=world.device.type == "cuda")
    sent.copy_(values)
    on_device = torch.zeros_like(values, device=world.device)
    copies = [
        functools.partial(target.copy_, source, non_blocking=True)
        for source, target in ((sent, on_device), (on_device, returned))
    ]
    alone, crowded = [], []
    for copy in copies:
        copy()
        for rank in range(world.size):
            world.gather(None)
            if rank == world.rank:
                alone.append(sent.nbytes * _runs_a_second(copy, world.device))
        world.gather(None)
        crowded.append(sent.nbytes * _runs_a_second(copy, world.device))
    return HostLink(alone[0], alone[1], crowded[0], crowded[1], torch.equal(sent, returned))


def peer_links(world: World) -> list[PeerLink]:
    """Times messages as a step sends them, and returns the links into this rank. Every rank calls this."""
    ranks = range(world.size)
    ring = [(rank, (rank + 1) % world.size) for rank in ranks]
    pairs = itertools.permutations(ranks, 2) if world.size <= _MOST_FOR_ALL_PAIRS else ring + [p[::-1] for p in ring]
    channels = {pair: Channel("forward", pair) for pair in pairs}
    found = {}
    with contextlib.closing(Links(world, channels.values())) as links:
        for (source, target), channel in channels.items():
            message = _message(world, channel)
            world.gather(None)
            if message is not None:
                latency, seconds = _seconds(links, channel, message[:1]), _seconds(links, channel, message)
                if world.rank == target:
                    intact = torch.equal(message.cpu(), _known_values(world.device, source))
                    found[source] = PeerLink(source, target, message.nbytes / seconds, latency, None, intact)
        for wave in _waves(ring):
            own = next((channels[pair] for pair in wave if world.rank in pair), None)
            message = _message(world, own) if own else None
            world.gather(None)
            if own and message is not None:
                seconds, source = _seconds(links, own, message), own.ranks[0]
                if world.rank != source:
                    intact = found[source].intact and torch.equal(message.cpu(), _known_values(world.device, source))
                    found[source] = found[source]._replace(crowded_rate=message.nbytes / seconds, intact=intact)
    return list(found.values())


def _waves(ring: list[tuple[int, int]]) -> list[list[tuple[int, int]]]:
    """Splits a ring into pairs that can all talk at once, since a rank takes part in one message at a time."""
    even = len(ring) // 2 * 2
    return [ring[0:even:2], ring[1:even:2], ring[even:]]


def _message(world: World, channel: Channel) -> Tensor | None:
    """Returns what this rank sends on the channel, or its empty buffer, or None if it is not on the channel."""
    if world.rank not in channel.ranks:
        return None
    values = _known_values(world.device, channel.ranks[0]).to(world.device)
    return values if world.rank == channel.ranks[0] else torch.zeros_like(values)


def _known_values(device: torch.device, rank: int) -> Tensor:
    """Returns numbers on the host that differ by place and by rank."""
    return torch.arange(_BYTES[device.type] // 4, dtype=torch.int32).mul_(251).add_(rank + 1)


def _seconds(links: Links, channel: Channel, message: Tensor) -> float:
    times = []
    for _ in range(_MESSAGES):
        start = time.perf_counter()
        links.carry(channel, message)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _runs_a_second(copy: Callable[[], object], device: torch.device) -> float:
    """Repeats a copy for a fixed time, so that ranks which start together load the machine throughout."""
    stream = Stream.in_use(device)
    stream.drain()
    start, runs, previous = time.perf_counter(), 0, stream.record()
    while not runs or time.perf_counter() - start < _SECONDS:
        copy()
        # One copy stays queued behind the one that is awaited, so the link never rests.
        awaited, previous = previous, stream.record()
        Stream().wait(awaited)
        runs += 1
    stream.drain()
    return runs / (time.perf_counter() - start)
