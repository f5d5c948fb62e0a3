"""What the planner knows of a model."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class BundleProfile:
    """A bundle is the parameters that share a flat buffer: those of the same layers, dtype and trainability."""

    layers: tuple[int, ...]  # more than one if the parameters are tied
    count: int
    itemsize: int
    trainable: bool = True

    @property
    def weight_bytes(self) -> int:
        return self.count * self.itemsize

    @property
    def state_bytes(self) -> int:
        """The fp32 master weight, two fp32 moments and the gradient. A frozen bundle has only its weights."""
        return self.count * (12 + self.itemsize) if self.trainable else self.weight_bytes


@dataclass(frozen=True)
class LayerProfile:
    cost: float  # relative compute time
    input_bytes: int  # the hidden state of the largest micro-batch; 0 for the stem


@dataclass(frozen=True)
class Profile:
    layers: tuple[LayerProfile, ...]
    bundles: tuple[BundleProfile, ...]

    @property
    def head(self) -> int:
        return len(self.layers) - 1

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
