"""What the planner knows of a model."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from framework.plan.ownership import Owners
from framework.sizes import round_up

ALIGNMENT = 64  # of parameters and shards, in elements. Compiled kernels and tensor cores want aligned addresses


def shard_length(count: int, shards: int) -> int:
    return round_up(-(-count // shards), ALIGNMENT)


@dataclass(frozen=True)
class BundleProfile:
    """A bundle is the parameters that share a flat buffer: those of the same layers, dtype and trainability."""

    layers: tuple[int, ...]  # more than one if the parameters are tied
    count: int
    itemsize: int
    trainable: bool = True
    gathered: bool = False  # whether its layers only look rows up in it
    shards: int = 1  # each rank that runs it stores one
    spared: float = 0.0  # bytes for each parameter, by a smaller form of state

    @property
    def readable_in_place(self) -> bool:
        return self.gathered and self.shards == 1

    @cached_property
    def shard(self) -> int:
        return shard_length(self.count, self.shards)

    @property
    def shard_bytes(self) -> int:
        return self.shard * self.itemsize

    @property
    def weight_bytes(self) -> int:
        return self.shard_bytes * self.shards

    @property
    def state_bytes(self) -> int:
        """Of a shard."""
        return self.state_bytes_of(self.shard)

    def state_bytes_of(self, count: int) -> int:
        """fp32 master weights, two fp32 moments and the gradient, less what is spared. Frozen, only the weights."""
        return int(count * (self.itemsize + (12 - self.spared) * self.trainable))


class Passes(NamedTuple):
    """Seconds for the largest micro-batch. The head does all its work in `backward`."""

    forward: float = 0.0
    backward: float = 0.0


@dataclass(frozen=True)
class LayerProfile:
    input_bytes: int  # the hidden state of the largest micro-batch; 0 for the stem
    recomputing: Passes = field(default_factory=Passes)
    keeping: Passes = field(default_factory=Passes)
    kept_bytes: int = 0  # the activations of that micro-batch

    def measured_as(self, recomputing: Passes) -> "LayerProfile":
        """The estimate for keeping keeps its ratio."""
        scale = sum(recomputing) / (sum(self.recomputing) or 1)
        return replace(self, recomputing=recomputing, keeping=Passes(*(scale * seconds for seconds in self.keeping)))


@dataclass(frozen=True)
class Rates:
    """In bytes a second, of weights or of optimizer state, each with nothing else running."""

    upload: float
    download: float
    host_update: float  # in the job's form of state, but counting the bytes of the full form
    device_update: float
    busy_link: float = 1.0  # the share of its rate that is left while both directions and the CPU's update run
    busy_update: float = 1.0
    peer: float = math.inf  # from one rank to another
    latency: float = 0.0  # the seconds that two ranks take to agree on a message


@dataclass(frozen=True)
class Profile:
    layers: tuple[LayerProfile, ...]
    bundles: tuple[BundleProfile, ...]
    pooled: bool = False  # whether a block's backward pass needs all forward passes of the step, for a router loss
    head_has_state: bool = False  # such as running statistics, for which it must see every micro-batch

    @property
    def head(self) -> int:
        return len(self.layers) - 1

    def sharded(self, owners: Owners) -> "Profile":
        bundles = (replace(bundle, shards=len(owners.holders(bundle.layers))) for bundle in self.bundles)
        return replace(self, bundles=tuple(bundles))

    def blocks_of(self, layers: Iterable[int]) -> list[int]:
        return [layer for layer in layers if 0 < layer < self.head]

    def bundles_of(self, layers: Iterable[int]) -> list[int]:
        """In the order of first use."""
        return list(dict.fromkeys(bundle for layer in layers for bundle in self._bundles_by_layer[layer]))

    @cached_property
    def _bundles_by_layer(self) -> list[list[int]]:
        table: list[list[int]] = [[] for _ in self.layers]
        for index, bundle in enumerate(self.bundles):
            for layer in bundle.layers:
                table[layer].append(index)
        return table
