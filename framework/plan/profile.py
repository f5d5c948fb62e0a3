"""What the planner knows of a model."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple


@dataclass(frozen=True)
class BundleProfile:
    """A bundle is the parameters that share a flat buffer: those of the same layers, dtype and trainability."""

    layers: tuple[int, ...]  # more than one if the parameters are tied
    count: int
    itemsize: int
    trainable: bool = True
    gathered: bool = False  # whether its layers only look rows up in it

    @property
    def weight_bytes(self) -> int:
        return self.count * self.itemsize

    @property
    def state_bytes(self) -> int:
        """The fp32 master weight, two fp32 moments and the gradient. A frozen bundle has only its weights."""
        return self.count * (12 + self.itemsize) if self.trainable else self.weight_bytes


class Passes(NamedTuple):
    """Seconds for the largest micro-batch. The head does all its work in `backward`."""

    forward: float = 0.0
    backward: float = 0.0


@dataclass(frozen=True)
class LayerProfile:
    cost: float  # relative compute time, known before anything is measured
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
    host_update: float
    device_update: float
    busy_link: float = 1.0  # the share of its rate that is left while both directions and the CPU's update run
    busy_update: float = 1.0


@dataclass(frozen=True)
class Profile:
    layers: tuple[LayerProfile, ...]
    bundles: tuple[BundleProfile, ...]

    @property
    def head(self) -> int:
        return len(self.layers) - 1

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
