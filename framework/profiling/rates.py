"""Measures the link and the optimizer, with all ranks loading the machine at once, and messages between ranks."""

import contextlib
import functools
import os
import socket
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from framework import ops
from framework.distributed import machine, transport
from framework.distributed.links import Links
from framework.distributed.world import World
from framework.ops.arithmetic import Coefficients
from framework.ops.device import use_in_this_thread
from framework.ops.newton_schulz import Products, orthogonalize_
from framework.ops.streams import Stream
from framework.plan.passes.matrices import newton_schulz_flops
from framework.plan.profile import UPDATE_TRAFFIC, Rates, Route
from framework.plan.program import Channel
from framework.profiling.stopwatch import TimingCache, seconds_of
from framework.store.disk import measure_read_rate
from framework.store.layout import Entry, Layout
from framework.store.state import FULL, Form, State

_SECONDS = 0.12  # of each measurement
_MESSAGES = 7  # of each size, of which the median counts
_LARGE_HOST = 12 << 30  # of free memory for each rank
_NO_PEER = 1e12  # any rate will do
_IN_MATMULS = 0.85  # the share of a block's time that goes to its arithmetic
_ALIKE = 1.5  # links differ by a factor of two or more, so rates within this one are taken for the same
_NVLINK = 2  # messages that are this many times as fast as uploads cannot have crossed the same link
_CACHED = (
    *("upload", "download", "host_update", "device_update"),
    *("busy_link", "busy_update", "peer", "latency", "half_update"),
)
# An update that does all its work and leaves the weights as they are.
_NO_CHANGE = Coefficients(clip=1, beta1=0.9, rest1=0.1, beta2=0.9, rest2=0.1, keep=1, step=0, unbias=1, eps=1)


def measure_rates(world: World, dtype: torch.dtype, form: Form) -> Rates:
    """Returns this rank's rates. Every rank calls this."""
    machines = world.gather(socket.gethostname())
    facts = dtype, form, machines, world.rank, world.threads, ops.instruction_sets()[0]
    # Like cards may sit in unlike slots, and these variables choose the way that messages take.
    ways = [os.environ.get(name) for name in ("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE")]
    cache = TimingCache(world.device, len(_CACHED), "rates", *facts, world.gather(slot_of(world.device)), ways)

    def measure() -> list[float]:
        own = _measure(world, dtype, form)
        peer, latency = _between_ranks(world, machines, own.upload)
        measured = replace(own, peer=peer, latency=latency)
        return [getattr(measured, name) for name in _CACHED]

    fields: dict[str, Any] = dict(zip(_CACHED, _cached_on_all_ranks(world, cache, measure), strict=True))
    rates = Rates(**fields)
    return _beside_others(world, machines, rates) if world.size > 1 and world.device.type == "cuda" else rates


def slot_of(device: torch.device) -> str:
    """Returns a GPU's PCI address, which tells the slot that it sits in. The CPU has none."""
    if device.type != "cuda":
        return ""
    gpu: Any = torch.cuda.get_device_properties(device)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"


def _beside_others(world: World, machines: list[str], rates: Rates) -> Rates:
    """Adds the route of messages, and the rank's share of its host's memory. Every rank calls this."""
    gpus, uploads = zip(*world.gather((world.device.index, rates.upload)), strict=True)
    if len(set(machines)) > 1 or transport.uses_shared_memory(gpus):
        route = Route.HOST
    else:
        route = Route.APART if rates.peer > _NVLINK * max(uploads) else Route.LINKS
    # The most that the memory was seen to give this rank, while all the others loaded it too.
    update = UPDATE_TRAFFIC * rates.host_update
    together = rates.busy_link * (rates.upload + rates.download) + rates.busy_update * update
    share = max(rates.upload, rates.download, update, together)
    return replace(rates, route=route, host_bandwidth=share, machine=machines.index(machines[world.rank]))


def measure_disk(world: World, folder: Path) -> float:
    """Returns the rate at which this rank reads from the folder while all others do. Every rank calls this."""

    def measure() -> list[float]:
        with world.together():
            return [measure_read_rate(folder)]

    machines = world.gather(socket.gethostname())
    cache = TimingCache(world.device, 1, "disk", str(folder.resolve()), machines, world.rank)
    return _cached_on_all_ranks(world, cache, measure)[0]


def measure_newton_schulz(world: World) -> float:
    """Returns the FLOPs a second of Muon's matmuls on this rank's device. Every rank calls this."""
    device, steps = world.device, 5
    shape = (2048, 4096) if device.type == "cuda" else (64, 128)

    def measure() -> list[float]:
        random = torch.Generator(device).manual_seed(0)
        matrix = torch.randn(shape, generator=random, dtype=torch.bfloat16, device=device)
        work = functools.partial(orthogonalize_, matrix, Products.like(matrix), steps)
        work()
        return [newton_schulz_flops(shape, steps) / seconds_of(work, device, _SECONDS)]

    cache = TimingCache(device, 1, "newton-schulz", world.rank)
    return _cached_on_all_ranks(world, cache, measure)[0]


def measure_tflops(world: World, dtype: torch.dtype) -> float:
    """Returns the TFLOP/s that the slowest rank's device should sustain on a block. Every rank calls this."""
    device = world.device
    size = 4096 if device.type == "cuda" else 256

    def measure() -> list[float]:
        matrix = torch.randn(size, size, generator=torch.Generator(device).manual_seed(0), dtype=dtype, device=device)
        work = functools.partial(torch.mm, matrix, matrix.T)
        work()
        return [_IN_MATMULS * 2 * size**3 / seconds_of(work, device, _SECONDS) / 1e12]

    cache = TimingCache(device, 1, "matmul", dtype, world.rank)
    return min(world.gather(_cached_on_all_ranks(world, cache, measure)[0]))


def _cached_on_all_ranks(world: World, cache: TimingCache, measure: Callable[[], list[float]]) -> list[float]:
    """Returns the cached timings if every rank has its own. Otherwise all measure, since they slow each other."""
    values = cache.get()
    if not all(world.gather(values is not None)) or values is None:
        values = cache.put(measure())
    return values


def measure_alone(world: World, dtype: torch.dtype) -> Rates:
    """Measures the rates anew, without the cache and without messages between ranks."""
    return _measure(world, dtype, FULL)


def pair_to_time(machines: list[str], uploads: list[float]) -> tuple[int, int]:
    """Returns two ranks with fast links, on different machines if there are several.

    The simulator holds a message to the slower link of its two ends. So a slow link must not set the rate for all.
    """
    fastest = max(uploads)
    source, *others = sorted(range(len(machines)), key=lambda rank: uploads[rank] < fastest / _ALIKE)
    elsewhere = [rank for rank in others if machines[rank] != machines[source]]
    # Of the ranks as fast as the next, the last is least likely to share a switch or an NVLink with the first.
    candidates = elsewhere or others
    return source, max(rank for rank in candidates if uploads[rank] >= uploads[candidates[0]] / _ALIKE)


def _between_ranks(world: World, machines: list[str], upload: float) -> list[float]:
    """Measures the rate and the latency of messages from one rank to another."""
    if world.size == 1:
        return [_NO_PEER, 0.0]
    channel = Channel("probe", pair_to_time(machines, world.gather(upload)))
    size = 1 << (25 if world.device.type == "cuda" else 22)

    def seconds(count: int) -> float:
        message, times = torch.zeros(count, dtype=torch.uint8, device=world.device), []
        for _ in range(_MESSAGES):
            start = time.perf_counter()
            links.carry(channel, message)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    with contextlib.closing(Links(world, [channel])) as links:
        times = (seconds(1), seconds(size)) if world.rank in channel.ranks else (0.0, 0.0)
        latency, whole = world.gather(times)[channel.ranks[1]]  # as the receiver saw them
    return [size / max(whole - latency, whole / 10), latency]


def _measure(world: World, dtype: torch.dtype, form: Form) -> Rates:
    """Times the upload, the download and the updates, alone and together."""
    device, on_gpu = world.device, world.device.type == "cuda"

    def layout(count: int) -> Layout:
        return Layout(dtype, True, (Entry("probe", (count,), 0, count),), count)

    def size(state: State) -> int:
        return FULL.size_of(state.layout)

    # Large enough to leave the caches, on a machine with a GPU. Those of a large server hold some hundred MiB.
    is_large = machine.free_host_memory() > _LARGE_HOST * world.size
    stored = State.on_host(layout(1 << ((27 if is_large else 26) if on_gpu else 21)), on_gpu, form=form)
    staged = State.on_device(layout(1 << (23 if on_gpu else 20)), device)
    assert staged.mean is not None and staged.square is not None
    host = ops.pinned_empty((2, 8, staged.mean.numel()), torch.float32, pin=on_gpu)
    sources, targets = host
    up, down = staged.mean, staged.square
    # The upload, the download and the CPU's update, each with the bytes that one run handles. A run queues several
    # copies, or the link would rest whenever the update keeps its thread from a core.
    loads: list[tuple[int, Callable[[], object]]] = [
        (sources.nbytes, lambda: [up.copy_(source, non_blocking=True) for source in sources]),
        (targets.nbytes, lambda: [target.copy_(down, non_blocking=True) for target in targets]),
        (
            size(stored),
            lambda: ops.adamw_(*stored.operands(slice(None)), _NO_CHANGE, world.threads, scales=stored.scales),
        ),
    ]

    def rate(load: tuple[int, Callable[[], object]]) -> float:
        stream, start, runs = Stream.on(device), time.perf_counter(), 0
        with stream.current():
            previous = stream.record()
            while time.perf_counter() - start < _SECONDS:
                load[1]()
                # One run stays queued behind the one that is awaited, so the link never rests.
                awaited, previous = previous, stream.record()
                Stream().wait(awaited)
                runs += 1
            stream.drain()
        return load[0] * runs / (time.perf_counter() - start)

    def update_on_device() -> None:
        ops.adamw_(*staged.operands(slice(None)), _NO_CHANGE, world.threads)

    for _, work in [*loads, (0, update_on_device)]:
        work()
    on_device = size(staged) / seconds_of(update_on_device, device, _SECONDS / 4)
    alone = []
    for load in loads:
        world.gather(None)
        alone.append(rate(load))
    world.gather(None)
    half_update = 1.0
    if form == FULL and dtype != torch.float16:
        weights = functools.partial(
            ops.adamw_, *stored.operands(slice(None)), _NO_CHANGE, world.threads, writes="weights"
        )
        half_update = min(alone[2] / rate((size(stored), weights)), 1.0)
    world.gather(None)
    with ThreadPoolExecutor(len(loads), initializer=use_in_this_thread, initargs=(device,)) as pool:
        slowed = [min(busy / quiet, 1.0) for busy, quiet in zip(pool.map(rate, loads), alone, strict=True)]
    busy_link, busy_update = (slowed[0] + slowed[1]) / 2, slowed[2]
    upload, download, on_host = alone
    return Rates(upload, download, on_host, on_device, busy_link, busy_update, half_update=half_update)
