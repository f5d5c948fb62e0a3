"""What the planner knows of a model and a machine: sizes, times and transfer rates."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

from framework.plan.ownership import Owners
from framework.plan.passes.matrices import Shape, deal, newton_schulz_flops, scratch_bytes
from framework.plan.saving import PARTIAL, Saving
from framework.sizes import round_up

ALIGNMENT = 64  # of parameters and shards, in elements. Compiled kernels and tensor cores want aligned addresses


def shard_length(count: int, shards: int) -> int:
    """Returns the aligned number of elements in each shard when `count` elements are cut into `shards`."""
    return round_up(-(-count // shards), ALIGNMENT)


@dataclass(frozen=True)
class BundleProfile:
    """The sizes of one bundle.

    A bundle is the parameters that share a flat buffer: those of the same layers, dtype and trainability.
    """

    layers: tuple[int, ...]  # more than one if the parameters are tied
    count: int  # of elements
    itemsize: int
    trainable: bool = True
    gathered: bool = False  # whether its layers only look rows up in it
    shards: int = 1  # each rank that runs it stores one
    spared: float = 0.0  # the bytes for each parameter that a smaller form of state saves
    decoded_bytes: int = 0  # the size of its values, if it is packed. Its elements are then bytes
    matrices: tuple[Shape, ...] = ()  # those of its parameters, if Muon updates them
    ns_steps: int = 0  # Muon's Newton-Schulz steps
    fp16: bool = False  # whether its weights are fp16, and so a copy of their master weights and no part of them

    @property
    def readable_in_place(self) -> bool:
        """Whether kernels can read it straight from host memory, as they can a whole embedding table."""
        return self.gathered and self.shards == 1

    @property
    def has_full_moments(self) -> bool:
        """Whether AdamW updates it, in the usual form of state. The CPU can then write the moments apart."""
        return self.trainable and not (self.spared or self.matrices or self.fp16)

    @cached_property
    def shard(self) -> int:
        """The number of elements in one shard. With whole matrices, the fullest shard sets it."""
        if not self.matrices:
            return shard_length(self.count, self.shards)
        sizes = [round_up(math.prod(shape), ALIGNMENT) for shape in self.matrices]
        return max(sum(sizes[index] for index in hand) for hand in deal(sizes, self.shards))

    @cached_property
    def scratch_bytes(self) -> int:
        """The device memory that Muon needs, to update any one of its matrices."""
        return max(map(scratch_bytes, self.matrices), default=0)

    @cached_property
    def update_flops(self) -> float:
        """The arithmetic of Muon's matmuls for one shard."""
        whole = sum(newton_schulz_flops(shape, self.ns_steps) for shape in self.matrices)
        return whole * self.shard / self.count

    @property
    def shard_bytes(self) -> int:
        """The size of one shard's weights, and of its gradient."""
        return self.shard * self.itemsize

    @property
    def weight_bytes(self) -> int:
        """The size of all shards' weights."""
        return self.shard_bytes * self.shards

    @property
    def state_bytes(self) -> int:
        """The size of one shard's weights, optimizer state and gradient."""
        return self.state_bytes_of(self.shard)

    def state_bytes_of(self, count: int) -> int:
        """Returns the size of the state of `count` parameters.

        That is fp32 master weights, two fp32 moments and the gradient, less what is spared. fp16 weights come on
        top. A frozen bundle has only weights.
        """
        return int(count * (self.itemsize + (12 + 2 * self.fp16 - self.spared) * self.trainable))


class Passes(NamedTuple):
    """The seconds of a layer's two passes over the largest micro-batch. The head does all its work in `backward`."""

    forward: float = 0.0
    backward: float = 0.0


class Cost(NamedTuple):
    """What a layer takes for the largest micro-batch, at one level of saving."""

    passes: Passes
    kept_bytes: int = 0


@dataclass(frozen=True)
class LayerProfile:
    """The sizes and times of one layer, when it recomputes its activations, keeps them, or keeps a part."""

    input_bytes: int  # the hidden state of the largest micro-batch; 0 for the stem
    recomputing: Passes = field(default_factory=Passes)
    keeping: Passes = field(default_factory=Passes)
    kept_bytes: int = 0  # the activations of that micro-batch
    decoding: float = 0.0  # the seconds that its packed weights take to decode
    partial: tuple[tuple[Saving, Cost], ...] = ()  # the levels between the ends that are on offer

    @cached_property
    def costs(self) -> dict[Saving, Cost]:
        """The cost of each level that is on offer."""
        ends = {Saving.NOTHING: Cost(self.recomputing), Saving.ALL: Cost(self.keeping, self.kept_bytes)}
        return ends | dict(self.partial)

    def cost(self, saving: Saving) -> Cost:
        """Returns the cost of a level. One that is not on offer is taken to cost what saving all does."""
        return self.costs.get(saving) or self.costs[Saving.ALL]

    def scaled(self, slower: float, larger: float = 1) -> "LayerProfile":
        """Returns the profile with every level's times and activations multiplied by these factors."""
        return self.with_costs(
            {
                level: Cost(Passes(slower * passes.forward, slower * passes.backward), int(larger * kept_bytes))
                for level, (passes, kept_bytes) in self.costs.items()
            }
        )

    def with_costs(self, costs: Mapping[Saving, Cost]) -> "LayerProfile":
        """Returns the profile with these levels on offer, which must include both ends."""
        partial = tuple((level, costs[level]) for level in PARTIAL if level in costs)
        keeping, kept_bytes = costs[Saving.ALL]
        recomputing = costs[Saving.NOTHING].passes
        return replace(self, recomputing=recomputing, keeping=keeping, kept_bytes=kept_bytes, partial=partial)


class Route(StrEnum):
    """The way that messages take between ranks, which decides what they compete with."""

    APART = auto()  # a connection of their own, such as NVLink
    LINKS = auto()  # peer to peer over PCIe, so across the links that carry both GPUs' weights
    HOST = auto()  # across those links, and through the host's memory between them


UPDATE_TRAFFIC = 2  # the bytes that cross the host's memory for each byte of state, which is read and written


@dataclass(frozen=True)
class Rates:
    """A rank's speeds in bytes a second, of weights or of optimizer state, each with nothing else running."""

    upload: float
    download: float
    host_update: float  # in the job's form of state, but counting the bytes of the full form
    device_update: float
    busy_link: float = 1.0  # the share of its rate that is left while both directions and the CPU's update run
    busy_update: float = 1.0
    peer: float = math.inf  # from one rank to another
    latency: float = 0.0  # the seconds that two ranks take to agree on a message
    disk: float = math.inf  # from `swap.disk` to host memory, while all ranks read
    newton_schulz: float = math.inf  # in FLOPs a second, on the device
    route: Route = Route.APART
    host_bandwidth: float = math.inf  # its share of the memory's. What it leaves goes to the machine's other ranks
    machine: int = 0  # ranks with the same number share a host
    half_update: float = 1.0  # the share of the CPU's time that is left if it writes only the weights, or the moments

    @staticmethod
    def slowest(ranks: Sequence["Rates"]) -> "Rates":
        """Returns the rates of ranks that wait for each other at every layer, as replicas do."""
        speeds = "upload", "download", "host_update", "device_update", "peer", "disk", "newton_schulz", "host_bandwidth"
        least = {name: min(getattr(rates, name) for rates in ranks) for name in speeds}
        return replace(min(ranks, key=lambda rates: rates.upload), **least)


@dataclass(frozen=True)
class Profile:
    """A model as the planner sees it: its layers in order, and its bundles."""

    layers: tuple[LayerProfile, ...]
    bundles: tuple[BundleProfile, ...]
    pooled: bool = False  # whether a block's backward pass needs all forward passes of the step, for a router loss
    head_has_state: bool = False  # such as running statistics, for which it must see every micro-batch

    @property
    def head(self) -> int:
        """The index of the last layer."""
        return len(self.layers) - 1

    def sharded(self, owners: Owners) -> "Profile":
        """Returns the profile with each bundle cut into a shard for every rank that runs it."""
        bundles = (replace(bundle, shards=len(owners.holders(bundle.layers))) for bundle in self.bundles)
        return replace(self, bundles=tuple(bundles))

    def blocks_of(self, layers: Iterable[int]) -> list[int]:
        """Returns the layers without the stem and the head."""
        return [layer for layer in layers if 0 < layer < self.head]

    def bundles_of(self, layers: Iterable[int]) -> list[int]:
        """Returns the bundles that the layers use, in the order of first use."""
        return list(dict.fromkeys(bundle for layer in layers for bundle in self._bundles_by_layer[layer]))

    @cached_property
    def _bundles_by_layer(self) -> list[list[int]]:
        table: list[list[int]] = [[] for _ in self.layers]
        for index, bundle in enumerate(self.bundles):
            for layer in bundle.layers:
                table[layer].append(index)
        return table
