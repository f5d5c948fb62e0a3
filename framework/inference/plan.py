"""Describes how a streamed module is loaded: which weights go in which copy, and which are read in place.

The two plans that need no timings are made here. `planner.py` makes those that do.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from framework.errors import HeadraceError
from framework.sizes import format_size

SMALL = 64 << 10  # copying this much costs less than queueing another copy
CHUNK = 16 << 20  # with no timings: enough to hide the cost of queueing it
SLOTS = 3  # one in use, one arriving, and one that keeps the link busy between them


@dataclass(frozen=True)
class Layer:
    """Tensors that are used together. Layers lie in host memory in the order of their first use."""

    names: tuple[str, ...]
    size: int
    expected: bool = True  # otherwise the example did not use it, and it loads on demand
    table: bool = False  # it is only gathered from
    vectors: bool = False  # it is small and has no matrix, like a norm


@dataclass(frozen=True)
class Chunk:
    """Neighbouring layers that arrive in one copy. Small ones among them may be read in place all the same."""

    layers: range
    passing: bool = False  # through the ring


@dataclass(frozen=True)
class LoadPlan:
    """The copies that bring a module's layers to the device, and the layers that kernels read from the host instead.

    `slots` is the size of the *ring*: the device buffers that take turns to hold the chunks that cannot stay.
    """

    layers: tuple[Layer, ...]
    chunks: tuple[Chunk, ...]
    in_place: frozenset[int] = frozenset()
    slots: int = 0
    at_once: bool = False  # whether a call begins by queueing every copy, which costs the CPU least

    def size(self, chunk: Chunk) -> int:
        return sum(self.layers[index].size for index in chunk.layers)

    def expects(self, chunk: Chunk) -> bool:
        """Whether a call is expected to use this chunk. If not, it loads on demand."""
        return self.layers[chunk.layers[0]].expected

    @property
    def slot_size(self) -> int:
        return max((self.size(chunk) for chunk in self.chunks if chunk.passing), default=0)

    @property
    def loaded_bytes(self) -> int:
        """The bytes that a cold call copies."""
        return sum(self.size(chunk) for chunk in self.chunks if self.expects(chunk))

    def __str__(self) -> str:
        ring = f", with a ring of {self.slots} x {format_size(self.slot_size)}" if self.slots else ""
        lines = [f"A cold call loads {format_size(self.loaded_bytes)}{ring}"]
        tables = [index for index in sorted(self.in_place) if self.layers[index].table]
        rows = [("in place", [index]) for index in tables] + [("in place", sorted(self.in_place - set(tables)))]
        for chunk in self.chunks:
            verb = "on demand" if not self.expects(chunk) else "passes" if chunk.passing else "loads"
            rows.append((verb, list(chunk.layers)))
        return "\n".join(lines + [self._row(verb, indices) for verb, indices in rows if indices])

    def _row(self, verb: str, indices: list[int]) -> str:
        names = [name for index in indices for name in self.layers[index].names]
        span = names[0] if len(names) == 1 else f"{names[0]} ... {names[-1]} ({len(names)} tensors)"
        return f"  {verb:<9} {format_size(sum(self.layers[index].size for index in indices)):>10}  {span}"


def packed(layers: Sequence[Layer], indices: Sequence[int], limit: int) -> Iterator[range]:
    """Groups these layers into runs of neighbours. A run has at most `limit` bytes, or is a single layer."""
    run, size = range(0), 0
    for index in indices:
        layer = layers[index]
        continues_run = bool(run) and index == run.stop and layer.expected == layers[run[0]].expected
        if continues_run and size + layer.size <= limit:
            run, size = range(run.start, index + 1), size + layer.size
        else:
            yield from [run] if run else []
            run, size = range(index, index + 1), layer.size
    yield from [run] if run else []


def load_everything(layers: Sequence[Layer]) -> LoadPlan:
    """Plans to copy all layers in order, in a few large chunks."""
    limit = max(CHUNK, sum(layer.size for layer in layers) // 8)
    # Nothing overlaps the first copy, so it is short.
    first = list(itertools.islice(packed(layers, range(len(layers)), CHUNK // 8), 1))
    rest = packed(layers, range(sum(map(len, first)), len(layers)), limit)
    return LoadPlan(tuple(layers), tuple(Chunk(run) for run in (*first, *rest)))


def within(layers: Sequence[Layer], budget: int, in_place: frozenset[int] = frozenset()) -> LoadPlan:
    """Plans for `budget` bytes on the device. What fits stays, and the rest passes through a ring in every call."""
    sizes = {index: layer.size for index, layer in enumerate(layers) if index not in in_place}
    slots, slot_size = (0, 0) if sum(sizes.values()) <= budget else _ring(layers, sizes, budget)
    room, staying = budget - slots * slot_size, set()
    # Small layers gain the most by staying, since each would cost a copy of its own.
    for index in sorted(sizes, key=lambda index: (sizes[index] <= slot_size, not layers[index].expected, sizes[index])):
        if sizes[index] <= room:
            staying.add(index)
            room -= sizes[index]
    chunks = [Chunk(run) for run in packed(layers, sorted(staying), CHUNK)]
    chunks += [Chunk(run, passing=True) for run in packed(layers, sorted(sizes.keys() - staying), slot_size)]
    return LoadPlan(tuple(layers), tuple(sorted(chunks, key=lambda chunk: chunk.layers.start)), in_place, slots)


def _ring(layers: Sequence[Layer], sizes: dict[int, int], budget: int) -> tuple[int, int]:
    """Returns the most slots, and their least size, that fit beside the layers that are too large for them."""

    def need(slots: int, slot_size: int) -> int:
        return slots * slot_size + sum(size for size in sizes.values() if size > slot_size)

    for slots in range(SLOTS, 0, -1):
        for slot_size in sorted(set(sizes.values())):
            if need(slots, slot_size) <= budget:
                return slots, slot_size
    largest = max(sizes, key=sizes.__getitem__)
    raise too_small(budget, layers[largest].names, sizes[largest])


def too_small(budget: int, names: Sequence[str], size: int) -> HeadraceError:
    """Makes the error for a layer that exceeds the budget by itself."""
    return HeadraceError(
        f"gpu_memory is {format_size(budget)}, but the layer of {names[0]} needs {format_size(size)} by itself"
    )
