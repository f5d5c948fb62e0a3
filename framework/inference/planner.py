"""Turns timings into a few plans that are worth trying, with no tensors and no measuring.

Each copy costs the CPU time, but a layer must wait for all of its chunk. So a plan trades copies against stalls:

link   | chunk 0 |  chunk 1  |  chunk 2  |
GPU     (stall)   | 0 | 1 |   | 2 |  3  | | 4 |      a layer starts when the GPU is free, its chunk has
CPU    | queue | 0 | 1 | 2 | 3 | 4 |                 arrived, and the CPU has launched it
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from framework.inference.plan import CHUNK, SMALL, Chunk, Layer, LoadPlan, packed

SLACKS = (0.01, 0.02, 0.035, 0.05, 0.07, 0.1, 0.16, 0.32, 0.64)
CUTS = 2  # tried for each choice of what is read in place


@dataclass(frozen=True)
class Timings:
    """What was measured, in seconds. The lists give each expected layer's time, from its first use to the next's."""

    launch: Sequence[float]  # on the CPU
    loaded: Sequence[float]  # on the GPU
    in_place: Sequence[float]
    rate: float  # of the link, in bytes a second
    per_chunk: float  # on the CPU, to queue a copy and to wait for it

    def work(self, in_place: frozenset[int]) -> list[float]:
        """Returns each layer's time on the GPU, if these layers are read in place."""
        return [self.in_place[index] if index in in_place else time for index, time in enumerate(self.loaded)]


def candidates(layers: Sequence[Layer], timings: Timings, readable: frozenset[int]) -> list[LoadPlan]:
    """Returns the plans to race: the best cuts for a few choices of which `readable` layers to read in place.

    The first choice is to read none in place.
    """
    gaining = frozenset(index for index in readable if _gain(layers[index], index, timings) > 0)
    tables = frozenset(index for index in gaining if layers[index].table)
    # A small layer among the tables would need a copy of its own.
    tables |= {index for index in readable if index < max(tables, default=0) and layers[index].size <= SMALL}
    vectors = frozenset(index for index in readable if layers[index].vectors)
    # Where the GPU waits for the CPU's launches, a slower kernel costs nothing.
    hidden = frozenset(index for index in vectors if timings.in_place[index] < timings.launch[index] / 2)
    plans: list[LoadPlan] = []
    for in_place in dict.fromkeys([frozenset[int](), tables, tables | gaining | hidden, tables | vectors]):
        plans += sorted(cuts(layers, timings, in_place), key=lambda plan: latency(plan, timings))[:CUTS]
    return plans


def cuts(layers: Sequence[Layer], timings: Timings, in_place: frozenset[int]) -> list[LoadPlan]:
    """Returns ways to cut the layers into chunks, from many chunks and short stalls to few and long."""
    return list(dict.fromkeys(_cut(layers, timings, in_place, slack) for slack in SLACKS))


def latency(plan: LoadPlan, timings: Timings) -> float:
    """Predicts the seconds that a cold call takes under this plan."""
    starts = {chunk.layers.start: chunk for chunk in plan.chunks}
    cpu = gpu = 0.0
    link = timings.per_chunk
    for index, work in enumerate(timings.work(plan.in_place)):
        if chunk := starts.get(index):
            cpu += timings.per_chunk
            link += plan.size(chunk) / timings.rate
            gpu = max(gpu, link)
        gpu = max(gpu, cpu) + work
        cpu += timings.launch[index]
    return max(cpu, gpu)


def _gain(layer: Layer, index: int, timings: Timings) -> float:
    """Returns the seconds saved by reading a layer in place: its copy, less what its kernels lose."""
    return layer.size / timings.rate - (timings.in_place[index] - timings.loaded[index])


def _cut(layers: Sequence[Layer], timings: Timings, in_place: frozenset[int], slack: float) -> LoadPlan:
    """Plans the fewest chunks whose stalls add at most `slack` to the latency of loading layer by layer."""
    work = timings.work(in_place)
    copied = [index not in in_place or layers[index].size <= SMALL for index in range(len(work))]
    arrival = list(itertools.accumulate(layers[at].size * copy / timings.rate for at, copy in enumerate(copied)))
    remaining = list(itertools.accumulate(reversed(work)))[::-1]
    layer_by_layer = max(map(sum, zip(arrival, remaining, strict=True)), default=0.0)
    target = (1 + slack) * layer_by_layer
    runs: list[range] = []
    for index in sorted(set(range(len(work))) - in_place):
        if runs and all(copied[runs[-1].stop : index]) and arrival[index] + remaining[runs[-1].start] <= target:
            runs[-1] = range(runs[-1].start, index + 1)
        else:
            runs.append(range(index, index + 1))
    runs += packed(layers, range(len(work), len(layers)), CHUNK)
    return LoadPlan(tuple(layers), tuple(Chunk(run) for run in runs), in_place, at_once=True)
