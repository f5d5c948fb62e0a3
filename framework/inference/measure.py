"""Times the layers and the link, and then the plans that those timings suggest."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from framework.inference import planner
from framework.inference.guards import Guards, tensors_in
from framework.inference.loader import Loader
from framework.inference.plan import Chunk, Layer, Plan
from framework.inference.slots import Lane
from framework.inference.weights import Arena
from framework.ops.streams import Stream

SECONDS = 2.5  # after which the candidates get no further round
ROUNDS = 8
REPEATS = 3
_PAUSE = 600_000  # GPU cycles, in which the CPU launches a layer
_LINK_SAMPLE = 256 << 20


@dataclass(frozen=True)
class Bench:
    layers: tuple[Layer, ...]
    arena: Arena
    lane: Lane
    run: Callable[[Loader], object]  # the example

    def fastest(self) -> Plan:
        used = [(index, layer) for index, layer in enumerate(self.layers) if layer.expected and self.arena.readable]
        readable = frozenset(index for index, layer in used if layer.table or layer.vectors)
        timings = self.timings(readable)
        times = self.race(planner.candidates(self.layers, timings, readable))
        best = min(times, key=times.__getitem__)
        # What a chunk costs the CPU is the least sure of the timings, so every way to cut the winner is tried.
        cuts = planner.cuts(self.layers, timings, best.in_place)
        if best.loaded_bytes / timings.rate > sum(timings.work(best.in_place)):  # the first kernel is then in no hurry
            cuts = [best, *(replace(cut, at_once=True) for cut in cuts)]
        times = self.race(cuts)
        return min(times, key=times.__getitem__)

    def race(self, plans: Sequence[Plan]) -> dict[Plan, float]:
        """Cold latencies. They show what no layer's own time does, such as reads that queue behind a copy."""
        times: dict[Plan, list[float]] = {plan: [] for plan in plans}
        deadline = time.perf_counter() + SECONDS
        for _ in range(ROUNDS):
            for plan in plans:
                with self._following(plan) as loader:
                    # The first call makes the views.
                    times[plan] += [self._cold(loader) for _ in range(1 + REPEATS)][1:]
            if time.perf_counter() > deadline:
                break
        # Whatever else the machine does only adds time.
        return {plan: min(samples) for plan, samples in times.items()}

    def timings(self, readable: frozenset[int]) -> planner.Timings:
        count = sum(layer.expected for layer in self.layers)
        with self._following(self._layer_by_layer()) as loader:
            apart = self._hand_off(loader)
            launch, loaded = self._per_layer(loader, count)
        with self._following(self._layer_by_layer(readable)) as loader:
            in_place = self._per_layer(loader, count)[1] if readable else loaded
        rest = tuple(chunk for chunk in self._layer_by_layer().chunks if chunk.layers.start >= count)
        with self._following(Plan(self.layers, (Chunk(range(count)), *rest))) as loader:
            together = self._hand_off(loader)
        per_chunk = max(apart - together, 0.0) / max(count - 1, 1)
        per_tensor = max(together - per_chunk, 0.0) / sum(len(layer.names) for layer in self.layers[:count])
        return planner.Timings(launch, loaded, in_place, self._link_rate(), per_chunk, per_tensor)

    def _layer_by_layer(self, in_place: frozenset[int] = frozenset()) -> Plan:
        chunks = (Chunk(range(index, index + 1)) for index in range(len(self.layers)) if index not in in_place)
        return Plan(self.layers, tuple(chunks), in_place)

    @contextlib.contextmanager
    def _following(self, plan: Plan) -> Iterator[Loader]:
        loader = Loader(plan, self.arena, self.lane)
        try:
            loader.attach()
            yield loader
        finally:
            loader.close()

    def _seconds(self, work: Callable[[], object]) -> tuple[float, float]:
        """Until the CPU is done with it, and until the device is."""
        self.lane.drain()
        start = time.perf_counter()
        work()
        launched = time.perf_counter()
        self.lane.drain()
        return launched - start, time.perf_counter() - start

    def _cold(self, loader: Loader) -> float:
        loader.clear()
        return self._seconds(lambda: self.run(loader))[1]

    def _hand_off(self, loader: Loader) -> float:
        """The CPU's time to bring every chunk in."""
        firsts = [load.classes[0][0] for load in loader.loads if load.expected]
        samples = []
        for _ in range(REPEATS):
            loader.clear()
            samples.append(self._seconds(lambda: [loader.acquire([tensor]) for tensor in firsts])[0])
        return min(samples)

    def _link_rate(self) -> float:
        source = self.arena.memory[:_LINK_SAMPLE]
        target = torch.empty_like(source, device=self.lane.device)
        best = min(self._seconds(lambda: target.copy_(source, non_blocking=True))[1] for _ in range(REPEATS))
        return source.numel() / best

    def _per_layer(self, loader: Loader, count: int) -> tuple[list[float], list[float]]:
        """On the CPU and on the device, with everything there."""
        loader.acquire(weight.tensor for layer in self.arena.layers[:count] for weight in layer)
        launch, whole = min(self._seconds(lambda: self.run(loader)) for _ in range(REPEATS))
        runs = [_Stopwatch(self, count).laps(loader) for _ in range(REPEATS)]
        cpu, gpu = ([min(laps) for laps in zip(*side, strict=True)] for side in zip(*runs, strict=True))
        # The stopwatch's own cost is spread over the layers, so it can be scaled away.
        return [lap * launch / sum(cpu) for lap in cpu], [lap * min(whole / sum(gpu), 1.0) for lap in gpu]


class _Stopwatch:
    """Starts a lap at the first use of each layer."""

    def __init__(self, bench: Bench, count: int) -> None:
        self._bench, self._layers, self._stream = bench, bench.arena.layers[:count], Stream.in_use(bench.lane.device)
        self._waiting = {id(weight.tensor): index for index, layer in enumerate(self._layers) for weight in layer}
        self._classes = {weight: type(weight.tensor) for layer in self._layers for weight in layer}
        self._starts: list[tuple[int, float, Any]] = []
        self._ends: list[tuple[float, Any]] = []

    def laps(self, loader: Loader) -> tuple[list[float], list[float]]:
        guards = Guards((weight.kind for weight in self._classes), self._bench.lane.device, self._use)
        try:
            for weight in self._classes:
                weight.tensor.__class__ = guards.absent[weight.kind]
            self._start(0)
            self._bench.run(loader)
            self._ends.append((time.perf_counter(), self._stream.moment()))
        finally:
            for weight, kind in self._classes.items():
                weight.tensor.__class__ = kind
            guards.retire()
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
                torch.cuda._sleep(_PAUSE)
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
