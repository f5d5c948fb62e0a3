"""Which ranks run each layer, and so which hold a shard of each bundle."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Owners:
    """Says which ranks run each layer.

    Ranks form a grid, with `replicas` neighbours at each position of the pipeline. So rank r is at position
    `r // replicas`.
    """

    positions: tuple[tuple[int, ...], ...]  # of each layer. Where there are several, they take turns by micro-batch
    replicas: int = 1

    @staticmethod
    def of(positions: Sequence[int], head: Sequence[int] = (), replicas: int = 1) -> "Owners":
        """Builds owners from one position for each layer, and further positions that share the head."""
        *others, last = positions
        head_positions = tuple(dict.fromkeys((last, *head)))
        other_positions = [(position,) for position in others]
        return Owners((*other_positions, head_positions), replicas)

    @property
    def head(self) -> int:
        """The index of the last layer."""
        return len(self.positions) - 1

    @property
    def depth(self) -> int:
        """The number of positions in the pipeline."""
        return max(map(max, self.positions)) + 1

    @property
    def ranks(self) -> range:
        return range(self.depth * self.replicas)

    @property
    def first_replica(self) -> range:
        """One rank for each position."""
        return self.ranks[:: self.replicas]

    def layers_of(self, rank: int) -> list[int]:
        """Returns the layers that the rank runs, in order."""
        return [layer for layer, positions in enumerate(self.positions) if rank // self.replicas in positions]

    def micro_batches_of(self, rank: int, layer: int, count: int) -> range:
        """Returns those of `count` micro-batches that the rank takes across the layer."""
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
        """Whether more than one position runs these layers."""
        return len(self.holders(layers)) > self.replicas
