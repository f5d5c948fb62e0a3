"""A rank's part of the store. Each bundle is cut into one shard for each rank that runs it, so none is held twice."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from framework import ops
from framework.console import waiting_for
from framework.distributed.world import World
from framework.engine.spilled import Spilled
from framework.errors import require, warn_once
from framework.model.chain import Chain
from framework.model.hf.origin import Weights
from framework.ops.streams import Stream
from framework.plan.ownership import Owners
from framework.plan.placement import Placement
from framework.store.layout import Entry, Layout
from framework.store.reserve import PINNING_THREADS, Reserve
from framework.store.state import Form, State, host_buffer


class Cut(NamedTuple):
    """A rank's part of a parameter."""

    rank: int
    entry: Entry


class Shards:
    """Loads and holds this rank's shards, and puts whole tensors together from those of all ranks."""

    def __init__(self, chain: Chain, world: World, owners: Owners) -> None:
        self.states: dict[int, State] = {}  # those in memory
        self.spilled = Spilled(None, {}, world.timeout)
        self._chain = chain
        self._world = world
        self._owners = owners
        self._watched = False
        self._holders = [owners.holders(bundle.layers) for bundle in chain.bundles]

    def part(self, bundle: int, whole: Tensor) -> Tensor:
        """Returns this rank's shard of a flat buffer that has room for all the bundle's shards."""
        return self._world.shard_of(whole, self._holders[bundle])

    def cuts(self, bundle: int) -> dict[str, list[Cut]]:
        """Returns, for each parameter of the bundle, the ranks that hold a part of it, and where."""
        layout, holders = self._chain.bundles[bundle].stored, self._holders[bundle]
        cuts: dict[str, list[Cut]] = {name: [] for name in layout.names}
        for index, rank in enumerate(holders):
            for entry in layout.shard(index, len(holders)).entries:
                cuts[entry.name].append(Cut(rank, entry))
        return cuts

    def is_finite(self, bundle: int, whole: Tensor) -> bool:
        """Whether this rank's shard of a flat buffer is finite, apart from the padding at its end."""
        used = max((entry.stop for entry in self.states[bundle].layout.entries), default=0)
        return bool(self.part(bundle, whole)[:used].sum().isfinite())

    @contextlib.contextmanager
    def watching_buffers(self) -> Iterator[None]:
        """Warns if the first step changes a buffer of which each replica has its own copy."""
        watching = self._world.replicas > 1 and not self._watched
        layers = self._owners.layers_of(self._world.rank) if watching else []
        before = {name: kept.clone() for layer in layers for name, kept in self._chain.stored_buffers(layer).items()}
        yield
        self._watched = True
        changed = [name for name, value in before.items() if not torch.equal(value, self._chain.model.get_buffer(name))]
        if changed and self._world.replica == 0:
            warn_once(
                f"Training changes buffers such as {changed[0]}. With parallel.data each replica's follow only its own "
                "rows, and the first's are exported, so they differ from those of a run with no replicas."
            )

    def load(
        self,
        weights: Weights,
        placement: Placement,
        form: Form,
        disk: str | None = None,
        reserve: Reserve | None = None,
    ) -> None:
        """Allocates this rank's shards where the placement says, fills them, and binds the parameters to them.

        `weights` gives the bytes of those that are packed. `disk` is the folder for those that stay on disk.
        `reserve` has memory for some of those on the host.
        """
        chain, device, rank = self._chain, self._world.device, self._world.rank
        bundles = [bundle for bundle, holders in enumerate(self._holders) if rank in holders]
        in_memory = [bundle for bundle in bundles if bundle not in placement.on_disk]
        on_disk = {bundle: self._own_layout(bundle) for bundle in sorted(placement.on_disk)}
        self.spilled = Spilled(disk, on_disk, self._world.timeout)
        stream = Stream.in_use(device)
        sizes = {
            bundle: chain.bundles[bundle].form(form).size_of(self._own_layout(bundle), bundle not in placement.early)
            for bundle in in_memory
            if bundle not in placement.resident
        }
        ready = reserve.hand_out(sizes) if reserve else {}

        def fill(bundle: int, state: State) -> None:
            # All names, and not only the shard's, since random weights are seeded by the bundle.
            for name, value in weights(chain.bundles[bundle].layout.names):
                state.write(name, value)
                del value  # before the next one is read

        def allocate(bundle: int) -> State:
            layout = self._own_layout(bundle)
            bundle_form = chain.bundles[bundle].form(form)
            with stream.current():
                if bundle in placement.resident:
                    return State.on_device(layout, device, bundle_form)
                memory = ready.pop(bundle) if bundle in ready else host_buffer(sizes[bundle], device.type == "cuda")
                return State.within(memory, layout, bundle_form, bundle not in placement.early)

        # These come before any weights are read. Cut from a block that those had left, one would pin all of it.
        resident = {bundle: allocate(bundle) for bundle in bundles if bundle in placement.resident}
        with waiting_for("Writing layers to swap.disk", len(on_disk)) as work:
            for bundle in work.counting(on_disk):  # while host memory still has room for one to pass through
                self.spilled.write(bundle, functools.partial(fill, bundle))
        # While one bundle is filled, the next is pinned, and the one after has its pages faulted in.
        with (
            ThreadPoolExecutor(PINNING_THREADS) as pool,
            waiting_for("Loading the weights, in parts", len(in_memory)) as work,
        ):
            states = pool.map(lambda bundle: resident.pop(bundle, None) or allocate(bundle), in_memory)
            for bundle, state in zip(work.counting(in_memory), states, strict=True):
                self.states[bundle] = state
                fill(bundle, state)
        # Only now, since initialisers count on the other parameters being on the meta device.
        self.bind(placement)
        for layer in {0, *self._owners.layers_of(rank)}:
            if buffers := chain.stored_buffers(layer):
                for name, value in weights(list(buffers)):
                    buffers[name].copy_(value)

    def bind(self, placement: Placement) -> None:
        """Binds the parameters of all this rank's bundles to their shards."""
        for bundle in sorted({*self.states, *self.spilled.layouts}):
            self._bind(bundle, placement)

    def close(self) -> None:
        """Frees the shards, in memory and on disk."""
        self.states.clear()
        self.spilled.close()

    def layer_on_first_rank(self, layer: int) -> dict[str, Tensor]:
        """Collects on rank 0 the weights that the layer is first to use, and its buffers.

        Every rank calls this, and the others get nothing.
        """
        chain, tensors = self._chain, dict[str, Tensor]()
        for index, bundle in enumerate(chain.bundles):
            if bundle.layers[0] == layer and (whole := self._collect(index)) is not None:
                tensors |= {name: bundle.value_of(name, part) for name, part in bundle.stored.views(whole).items()}
        owner = self._owners.holders([layer])[0]
        for name, buffer in chain.stored_buffers(layer).items():
            tensors[name] = buffer.to("cpu", memory_format=torch.contiguous_format, copy=True)
            if owner != 0 and self._world.rank in (0, owner):
                self._world.carry(tensors[name], owner, 0)
        return tensors if self._world.rank == 0 else {}

    def trained_on_first_rank(self) -> dict[str, Tensor]:
        """Collects on rank 0 all weights that are not frozen. Every rank calls this."""
        tensors: dict[str, Tensor] = {}
        for index, bundle in enumerate(self._chain.bundles):
            if bundle.layout.trainable and (whole := self._collect(index)) is not None:
                tensors |= bundle.layout.views(whole)
        return tensors

    def whole_tensors(self, emptying: bool) -> Iterator[tuple[str, Tensor]]:
        """Yields every weight and stored buffer, with trained weights in fp32. Every rank calls this.

        With `emptying`, each bundle's state is freed once it has been read.
        """
        for index, bundle in enumerate(self._chain.bundles):
            for name in bundle.layout.names:
                yield name, self.whole_weight(name)
            if emptying:
                self._chain.unbind(bundle.layout.names)
                self.states.pop(index, None)
        yield from self.whole_buffers()

    def whole_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the buffers that belong in a checkpoint, from the ranks that run their layers.

        Every rank calls this.
        """
        for layer in range(self._chain.head + 1):
            for name, buffer in self._chain.stored_buffers(layer).items():
                whole = buffer.to("cpu", memory_format=torch.contiguous_format, copy=True)
                self._world.broadcast(whole, self._owners.holders([layer])[0])
                yield name, whole

    def whole_weight(self, name: str) -> Tensor:
        """Returns a copy of a weight, in fp32 if it is trained. Every rank calls this."""
        bundle = self._chain.bundles[self._places[name][0]]
        if bundle.layout.trainable:
            return self._whole(name, torch.float32, State.masters)
        return bundle.value_of(name, self._whole(name, bundle.stored.dtype, lambda state, span: state.weights[span]))

    def whole_gradient(self, name: str) -> Tensor:
        """Returns an fp32 copy of a gradient from the last step, before clipping. Every rank calls this."""
        return self._whole(name, torch.float32, State.gradient_of)

    def own_part(self, name: str, whole: Tensor) -> Iterator[tuple[State, slice, Tensor]]:
        """Yields where this rank keeps a part of a parameter, if it does, and that part of `whole`."""
        bundle, cuts = self._places[name]
        for rank, entry in cuts:
            if rank == self._world.rank:
                yield self.states[bundle], entry.span, whole.detach().reshape(-1)[entry.in_whole]

    @functools.cached_property
    def _places(self) -> dict[str, tuple[int, list[Cut]]]:
        """Each parameter's bundle and cuts."""
        bundles = range(len(self._chain.bundles))
        return {name: (bundle, cuts) for bundle in bundles for name, cuts in self.cuts(bundle).items()}

    def _whole(self, name: str, dtype: torch.dtype, read: Callable[[State, slice], Tensor]) -> Tensor:
        """Puts a parameter's tensor together on every rank, from the part that `read` gives on each holder."""
        bundle, cuts = self._places[name]
        encoding = self._chain.bundles[bundle].encodings.get(name)
        whole = torch.empty((encoding.nbytes,) if encoding else self._chain.parameters[name].shape, dtype=dtype)
        for rank, entry in cuts:
            part = whole.view(-1)[entry.in_whole]
            if rank == self._world.rank:
                part.copy_(read(self._state(bundle), entry.span))
            self._world.broadcast(part, rank)
        return whole

    def _collect(self, bundle: int) -> Tensor | None:
        """Returns the bundle's flat weights on rank 0, and None on the others, which send their shards there."""
        holders, world = self._holders[bundle], self._world
        with world.together():  # a disk may fail
            own = self._state(bundle).weights if world.rank in holders else torch.empty(0)
        if world.rank != 0:
            if world.rank in holders:
                world.carry(own.cpu(), world.rank, 0)
            return None
        if holders == (0,):
            return own.cpu()
        shard = self._chain.bundles[bundle].stored.shard(0, len(holders))
        whole = ops.pinned_empty((len(holders), shard.count), shard.dtype, pin=False)
        for holder, part in zip(holders, whole, strict=True):
            if holder == 0:
                part.copy_(own)
            else:
                world.carry(part, holder, 0)
        return whole.view(-1)

    def _own_layout(self, bundle: int) -> Layout:
        holders = self._holders[bundle]
        return self._chain.bundles[bundle].stored.shard(holders.index(self._world.rank), len(holders))

    def _state(self, bundle: int) -> State:
        """Returns a shard to read from. For one on disk, that is a copy."""
        return self.spilled.read(bundle) if bundle in self.spilled.layouts else self.states[bundle]

    def _bind(self, bundle: int, placement: Placement) -> None:
        """Points the parameters at where they are between uses."""
        chain, layout = self._chain, self._chain.bundles[bundle].layout
        # Whether this rank's memory has all their values.
        whole = len(self._holders[bundle]) == 1 and bundle in self.states and not chain.bundles[bundle].encodings
        flat = self.states[bundle].weights if whole else torch.zeros((), dtype=layout.dtype).expand(layout.count)
        if whole and bundle in placement.direct and chain.device.type == "cuda":
            require(flat.is_pinned(), "An embedding could not be pinned, to be read in place. Use swap=prefetch.")
            flat = ops.cuda_host(flat)
        chain.bind(layout.views(flat))
        used_in_place = whole and bundle in placement.resident | placement.direct
        if not used_in_place:  # they count as absent until a fetch records them
            for name in layout.names:
                ops.clear_(chain.parameters[name])
