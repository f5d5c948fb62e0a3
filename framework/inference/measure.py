"""Finds the fastest plan by measuring: first the layers and the link, then the plans that those timings suggest."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from framework.inference import planner
from framework.inference.guards import Guard, tensors_in
from framework.inference.loader import Loader
from framework.inference.plan import Chunk, Layer, LoadPlan
from framework.inference.slots import CopyLane
from framework.inference.weights import Arena
from framework.ops.streams import Stream
from framework.ops.torch_private import sleep_on_gpu

SECONDS = 2.5  # after which the candidates get no further round
ROUNDS = 12
REPEATS = 3
_BEATEN = 1.1  # a plan that was this much slower in every round leaves the race
_PAUSE = 600_000  # GPU cycles, in which the CPU launches a layer
_LINK_SAMPLE = 256 << 20


@dataclass(frozen=True)
class Bench:
    """Times a module's example call under different plans."""

    layers: tuple[Layer, ...]
    arena: Arena
    lane: CopyLane
    run: Callable[[Loader], object]  # the example

    def fastest(self) -> LoadPlan:
        """Returns the plan whose cold call, with no weight on the device yet, takes the least time."""
        used = [(index, layer) for index, layer in enumerate(self.layers) if layer.expected and self.arena.readable]
        readable = frozenset(index for index, layer in used if layer.table or layer.vectors)
        timings = self.timings(readable)
        best = self.race(planner.candidates(self.layers, timings, readable))
        # An upload of the module's own would wait for every copy that is queued before it.
        best = self.race([best, replace(best, at_once=False)])
        # What a chunk costs the CPU is the least sure of the timings, so every way to cut the winner is tried.
        cuts = planner.cuts(self.layers, timings, best.in_place)
        return self.race([replace(cut, at_once=best.at_once) for cut in cuts])

    def race(self, plans: Sequence[LoadPlan]) -> LoadPlan:
        """Times a cold call under each plan, over several rounds, and returns the fastest plan.

        A whole call shows what no layer's own time does, such as reads that queue behind a copy.
        """
        # A shared CPU's speed moves within a second, so times count only against those of the same round.
        ratios: dict[LoadPlan, list[float]] = {plan: [] for plan in plans}
        deadline = time.perf_counter() + SECONDS
        for past in range(ROUNDS):
            times = {plan: self._cold(plan) for plan in ratios}
            for plan, seconds in times.items():
                ratios[plan].append(seconds / min(times.values()))
            ratios = {plan: own for plan, own in ratios.items() if not past or min(own) < _BEATEN}
            if len(ratios) == 1 or time.perf_counter() > deadline:
                break
        return min(ratios, key=lambda plan: statistics.median(ratios[plan]))

    def timings(self, readable: frozenset[int]) -> planner.Timings:
        """Measures the link and each expected layer. The `readable` layers are also timed in place in host memory."""
        count = sum(layer.expected for layer in self.layers)
        with self._following(self._layer_by_layer()) as loader:
            per_chunk = self._hand_off(loader) / count
            launch, loaded = self._per_layer(loader, count)
        with self._following(self._layer_by_layer(readable)) as loader:
            in_place = self._per_layer(loader, count)[1] if readable else loaded
        return planner.Timings(launch, loaded, in_place, self._link_rate(), per_chunk)

    def _layer_by_layer(self, in_place: frozenset[int] = frozenset()) -> LoadPlan:
        chunks = (Chunk(range(index, index + 1)) for index in range(len(self.layers)) if index not in in_place)
        return LoadPlan(self.layers, tuple(chunks), in_place, at_once=True)

    @contextlib.contextmanager
    def _following(self, plan: LoadPlan) -> Iterator[Loader]:
        loader = Loader(plan, self.arena, self.lane)
        try:
            loader.attach()
            yield loader
        finally:
            loader.close()

    def _seconds(self, work: Callable[[], object]) -> tuple[float, float]:
        """Runs `work`, and returns the time until the CPU is done with it, and until the device is."""
        self.lane.drain()
        start = time.perf_counter()
        work()
        launched = time.perf_counter()
        self.lane.drain()
        return launched - start, time.perf_counter() - start

    def _cold(self, plan: LoadPlan) -> float:
        samples = []
        with self._following(plan) as loader:
            loader.warm_up()
            for _ in range(REPEATS):
                samples.append(self._seconds(lambda: self.run(loader))[1])
                loader.clear()
        return min(samples)

    def _hand_off(self, loader: Loader) -> float:
        """The CPU's time to bring every chunk in, through its guard."""
        firsts = [load.first.tensor for load in loader.loads if load.expected]
        samples = []
        for _ in range(REPEATS):
            loader.clear()
            samples.append(self._seconds(lambda: [tensor.data_ptr() for tensor in firsts])[0])
        return min(samples)

    def _link_rate(self) -> float:
        source = self.arena.memory[:_LINK_SAMPLE]
        target = torch.empty_like(source, device=self.lane.device)
        best = min(self._seconds(lambda: target.copy_(source, non_blocking=True))[1] for _ in range(REPEATS))
        return source.numel() / best

    def _per_layer(self, loader: Loader, count: int) -> tuple[list[float], list[float]]:
        """Returns each layer's time on the CPU and on the device, with all weights there."""
        loader.acquire(weight.tensor for layer in self.arena.layers[:count] for weight in layer)
        launch, whole = min(self._seconds(lambda: self.run(loader)) for _ in range(REPEATS))
        runs = [_Stopwatch(self, count).laps(loader) for _ in range(REPEATS)]
        cpu_runs, gpu_runs = zip(*runs, strict=True)
        cpu = [min(laps) for laps in zip(*cpu_runs, strict=True)]
        gpu = [min(laps) for laps in zip(*gpu_runs, strict=True)]
        # The stopwatch's own cost is spread over the layers, so it can be scaled away.
        return [lap * launch / sum(cpu) for lap in cpu], [lap * min(whole / sum(gpu), 1.0) for lap in gpu]


class _Stopwatch:
    """Times the layers in one run of the example, by starting a lap at the first use of each."""

    def __init__(self, bench: Bench, count: int) -> None:
        self._bench, self._layers, self._stream = bench, bench.arena.layers[:count], Stream.in_use(bench.lane.device)
        self._waiting = {id(weight.tensor): index for index, layer in enumerate(self._layers) for weight in layer}
        self._classes = {weight: type(weight.tensor) for layer in self._layers for weight in layer}
        self._starts: list[tuple[int, float, Any]] = []
        self._ends: list[tuple[float, Any]] = []

    def laps(self, loader: Loader) -> tuple[list[float], list[float]]:
        guard = Guard((weight.kind for weight in self._classes), self._bench.lane.device, self._use)
        try:
            for weight in self._classes:
                weight.tensor.__class__ = guard.classes[weight.kind]
            self._start(0)
            self._bench.run(loader)
            self._ends.append((time.perf_counter(), self._stream.moment()))
        finally:
            for weight, kind in self._classes.items():
                weight.tensor.__class__ = kind
            guard.retire()
        self._bench.lane.drain()
        cpu, gpu = [0.0] * len(self._layers), [0.0] * len(self._layers)
        for (index, began, first), (ended, last) in zip(self._starts, self._ends, strict=True):
            cpu[index] += ended - began
            gpu[index] += last - first if isinstance(first, float) else first.elapsed_time(last) / 1e3
        return cpu, gpu

    def _start(self, index: int) -> None:
        if self._stream.queue is not None:
            # Otherwise the GPU's lap would include its wait for the launches.
            with self._stream.current():
                sleep_on_gpu(_PAUSE)
        moment = self._stream.moment()
        self._starts.append((index, time.perf_counter(), moment))

    def _use(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for tensor in tensors_in((*args, *kwargs.values())):
            if (index := self._waiting.get(id(tensor))) is not None:
                self._ends.append((time.perf_counter(), self._stream.moment()))
                for weight in self._layers[index]:
                    del self._waiting[id(weight.tensor)]
                    weight.tensor.__class__ = self._classes[weight]
                self._start(index)
        return function(*args, **kwargs)
