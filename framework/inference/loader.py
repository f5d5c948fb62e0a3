"""Carries out a `LoadPlan`: copies chunks of weights to the device ahead of their use, and waits for late ones.

A chunk is in one of three states:

        upload_               first use: sync_device_
away ----------> queued ------------------------------> arrived
  ^                  |                                     |
  +------------------+------ clear_, after writing back ---+

Those ops act on a chunk's handle. Repointing every weight would take a tenth of a small model's call, so the weights of
a chunk that has a place of its own keep pointing there, behind their guards, while that place has no memory.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from framework import ops
from framework.errors import HeadraceError, warn_once
from framework.inference.guards import Guard, data_of, tensors_in, unguarded
from framework.inference.plan import Chunk, LoadPlan
from framework.inference.slots import CopyLane, Slot
from framework.inference.weights import Arena, Weight
from framework.ops.torch_private import version_of

# How far the queue runs ahead of the layer in use. More delays the first kernel, and any upload of the module's own.
AHEAD = 96 << 20


@dataclass(eq=False)
class Load:
    """One chunk of the plan, and where its weights are now."""

    order: int
    handle: Tensor  # all its bytes, wherever they are
    size: int
    offsets: dict[Weight, int]
    expected: bool
    passing: bool
    guard: Guard
    slot: Slot | None = None
    start: int = 0
    bound: bool = False  # whether its weights point into the slot
    queued: bool = False
    arrived: bool = False
    exposed: bool = False  # through `.data`
    versions: list[int] = field(default_factory=list)

    @property
    def first(self) -> Weight:
        return next(iter(self.offsets))


class Loader:
    """Moves a module's weights between the host and the device, following one plan.

    A chunk either stays on the device until `clear`, or passes through a ring of slots in every call.
    """

    def __init__(self, plan: LoadPlan, arena: Arena, lane: CopyLane) -> None:
        self.plan, self._arena, self._lane = plan, arena, lane
        self.loads = [self._load(order, chunk) for order, chunk in enumerate(plan.chunks)]
        self._load_of = {id(weight.tensor): load for load in self.loads for weight in load.offsets}
        self._staying = [load for load in self.loads if load.expected and not load.passing]
        self._passing = [load for load in self.loads if load.expected and load.passing]
        self._ring: dict[Slot, Load | None] = {Slot(plan.slot_size, lane): None for _ in range(plan.slots)}
        shared = Slot(0, lane)  # one allocation for all that a call is expected to keep
        for load in self._staying:
            load.slot, load.start = shared, shared.size
            shared.size += load.size
        self._slots = {shared, *self._ring, *(load.slot for load in self.loads if load.slot)}

    def _load(self, order: int, chunk: Chunk) -> Load:
        arena, size, expected = self._arena, self.plan.size(chunk), self.plan.expects(chunk)
        first = arena.offsets[arena.layers[chunk.layers.start][0]]
        weights = [weight for at in chunk.layers if at not in self.plan.in_place for weight in arena.layers[at]]
        offsets = {weight: arena.offsets[weight] - first for weight in weights}
        guard = Guard((weight.kind for weight in weights), self._lane.device, self._use)
        slot = None if expected or chunk.passing else Slot(size, self._lane)
        handle = arena.memory[first : first + size].detach()
        return Load(order, handle, size, offsets, expected, chunk.passing, guard, slot)

    def attach(self) -> None:
        """Takes the weights over and guards them. They must be ordinary tensors over their host copies."""
        for index in self.plan.in_place:
            for weight in self._arena.layers[index]:
                weight.point_at(self._arena.in_place(weight))
        for load in self.loads:
            for weight in load.offsets:
                weight.tensor.__class__ = load.guard.classes[weight.kind]
            self._drop(load)

    def detach(self) -> None:
        """Undoes `attach`: frees the device, and leaves ordinary tensors over the host copies."""
        self.clear()
        for load in self.loads:
            self._unbind(load)
        for weight, home in self._arena.homes.items():
            weight.point_at(home)

    def close(self) -> None:
        self.detach()
        for load in self.loads:
            load.guard.retire()

    def clear(self) -> None:
        """Waits for the device, copies changed weights back to the host, and frees the slots."""
        self._lane.drain()
        for load in self.loads:
            if load.queued:
                self._drop(load)
        for slot in self._slots:
            bound = [load for load in self.loads if load.slot is slot and load.bound]
            if borrowed := slot.borrowed(sum(len(load.offsets) for load in bound)):
                for load in bound:
                    self._unbind(load)
            slot.free(borrowed)

    def warm_up(self) -> None:
        """Binds the weights that stay by loading them once, so that the first call is as quick as later ones."""
        self.acquire(load.first.tensor for load in self._staying)
        self.clear()

    def begin(self) -> None:
        """Starts a call's first copies, before any weight is asked for."""
        self._lane.follow()
        self._queue([], 0)

    def acquire(self, tensors: Iterable[Tensor]) -> bool:
        """Makes these weights all usable at once on the current stream. Returns False if they were already."""
        loads = list(dict.fromkeys(load for tensor in tensors if (load := self._load_of.get(id(tensor)))))
        absent = [load for load in loads if not load.arrived]
        if absent:
            self._queue(loads, max(load.order for load in absent) + 1)
        for load in absent:
            self._wait(load)
        return bool(absent)

    def _wait(self, load: Load) -> None:
        try:
            ops.sync_device_(load.handle, self._lane.device, name=load.first.name)
        except RuntimeError:
            self.clear()  # so that the next call tries again
            raise
        load.arrived = True
        load.guard.disarm()

    def _use(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs an op that a guard has caught, once its weights have arrived."""
        fetched = self.acquire(tensors_in((*args, *kwargs.values())))
        if function is data_of and (load := self._load_of.get(id(args[0]))):
            load.exposed = True
        if fetched:
            return function(*args, **kwargs)  # another module's guards get their turn
        with unguarded():
            return function(*args, **kwargs)

    def _queue(self, needed: list[Load], order: int) -> None:
        """Sends what is needed now, and then what is expected from `order` on."""
        loads = [load for load in needed if not load.queued and not load.passing]
        ahead = 0
        for load in self._staying:
            if load.order >= order and (self.plan.at_once or ahead < AHEAD):
                ahead += load.size
                if not load.queued:
                    loads.append(load)
        if self._ring:
            loads += self._turn_ring([load for load in needed if load.passing], order)
            loads.sort(key=lambda load: (load not in needed, (load.order - order) % len(self.loads)))
        if loads:
            self._send(loads)

    def _send(self, loads: Sequence[Load]) -> None:
        fence = False
        targets = []
        try:
            for load in loads:
                assert load.slot is not None
                fence |= load.passing or not load.slot.allocated
                load.queued = True
                place = load.slot.place(load.handle, load.offsets, load.start)
                targets.append(place.whole)
                if not load.bound:
                    with unguarded():
                        ops.record_tensors([weight.tensor for weight in load.offsets], place.views, self._lane.device)
                    load.bound = True
            self._lane.send([load.handle for load in loads], targets, fence)
        except BaseException:
            self._lane.drain()
            for load in loads:
                self._drop(load)
            raise

    def _turn_ring(self, needed: list[Load], order: int) -> list[Load]:
        """Gives slots to the needed chunks, and the others to those that come next, in this call or the one after."""
        borrowed = [
            load for slot, load in self._ring.items() if load and load.arrived and slot.borrowed(1 + len(load.offsets))
        ]
        wanted = dict.fromkeys([*needed, *borrowed])
        if len(wanted) > len(self._ring):
            names = ", ".join(load.first.name for load in wanted)
            raise HeadraceError(
                f"The module uses, or keeps views of, more layers at once than the ring's {len(self._ring)} slots "
                f"hold: {names}. Raise gpu_memory. If one op uses them all, an example makes them one layer"
            )
        for load in sorted(self._passing, key=lambda load: load.order < order):
            if len(wanted) < len(self._ring):
                wanted[load] = None
        missing = [load for load in wanted if not load.queued]
        reusable = [slot for slot, old in self._ring.items() if old not in wanted]
        for load, slot in zip(missing, reusable, strict=False):
            if old := self._ring[slot]:
                self._drop(old)
            self._ring[slot], load.slot = load, slot
        return missing

    def _drop(self, load: Load) -> None:
        """Marks a chunk as away, after writing back any changes, and gives up its slot in the ring."""
        if load.queued and not load.arrived:
            self._lane.settle()
        if load.arrived:
            self._write_back(load)
        load.guard.arm()
        ops.clear_(load.handle)
        if load.passing or not load.bound:
            self._unbind(load)
        with unguarded():
            load.versions = [version_of(weight.tensor) for weight in load.offsets]
        if load.passing and load.slot:
            self._ring[load.slot], load.slot = None, None
        load.queued = load.arrived = load.exposed = False

    def _unbind(self, load: Load) -> None:
        load.bound = False
        with unguarded():
            for weight in load.offsets:
                ops.clear_(weight.tensor)

    def _write_back(self, load: Load) -> None:
        for weight, version in zip(load.offsets, load.versions, strict=True):
            if load.exposed or version_of(weight.tensor) != version:
                if load.passing:
                    warn_once(
                        "A weight that passes through the ring was changed, or reached through .data. "
                        "It is copied back to the host each time, which stalls the ring."
                    )
                with torch.no_grad():
                    self._arena.homes[weight].copy_(weight.tensor)
