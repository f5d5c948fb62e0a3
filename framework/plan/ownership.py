"""Which ranks run each layer, and so which hold a shard of each bundle."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Owners:
    """Ranks form a grid: `replicas` neighbours at each position of the pipeline."""

    positions: tuple[tuple[int, ...], ...]  # of each layer. Where there are several, they take turns by micro-batch
    replicas: int = 1

    @staticmethod
    def of(positions: Sequence[int], head: Sequence[int] = (), replicas: int = 1) -> "Owners":
        """One position for each layer, and more for the head."""
        *others, last = positions
        return Owners((*((position,) for position in others), tuple(dict.fromkeys((last, *head)))), replicas)

    @property
    def head(self) -> int:
        return len(self.positions) - 1

    @property
    def depth(self) -> int:
        return max(map(max, self.positions)) + 1

    @property
    def ranks(self) -> range:
        return range(self.depth * self.replicas)

    @property
    def first_replica(self) -> range:
        return self.ranks[:: self.replicas]

    def layers_of(self, rank: int) -> list[int]:
        return [layer for layer, positions in enumerate(self.positions) if rank // self.replicas in positions]

    def micro_batches_of(self, rank: int, layer: int, count: int) -> range:
        positions = self.positions[layer]
        return range(positions.index(rank // self.replicas), count, len(positions))

    def peer(self, rank: int, layer: int, micro_batch: int) -> int:
        """The rank of the same replica that takes the micro-batch across the layer."""
        positions = self.positions[layer]
        return positions[micro_batch % len(positions)] * self.replicas + rank % self.replicas

    def holders(self, layers: Iterable[int]) -> tuple[int, ...]:
        """The ranks that run any of the layers, in the order of their shards."""
        positions = sorted({position for layer in layers for position in self.positions[layer]})
        return tuple(position * self.replicas + replica for position in positions for replica in range(self.replicas))

    def spans_positions(self, layers: Iterable[int]) -> bool:
        return len(self.holders(layers)) > self.replicas
