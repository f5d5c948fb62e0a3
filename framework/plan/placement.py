"""Where a rank's weights, optimizer state and activations live."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from framework.plan.profile import Profile
from framework.plan.saving import Saving

MOST_PARTS = 4  # the most micro-batches' gradients that the summing kernel takes at once


@dataclass(frozen=True)
class Placement:
    """Says where one rank keeps each bundle and each block's activations, and when they move.

    By default a bundle streams and is updated by the CPU, and a layer keeps its input and recomputes.
    """

    resident: frozenset[int] = frozenset()  # bundles whose state stays on the device
    direct: frozenset[int] = frozenset()  # bundles that kernels read in place from the store
    held: frozenset[int] = frozenset()  # bundles whose weights stay in their slot from first use to last
    relayed: frozenset[int] = frozenset()  # bundles whose state passes through the device to be updated
    early: frozenset[int] = frozenset()  # bundles that the CPU updates under the backward pass
    kept: frozenset[int] = frozenset()  # blocks that keep their activations. Their weights must not move meanwhile
    offloaded: frozenset[int] = frozenset()  # blocks whose saved inputs wait on the host
    lookahead: int = 0  # how many turns early an upload is queued; with 0, the compute stream does it
    parts: int = 1  # how many micro-batches' gradients a block sums in one pass
    wave: int | None = None  # how many micro-batches go forward and back before the next start; by default, all
    wave_start: int = 0  # the first layer that runs in waves
    on_disk: frozenset[int] = frozenset()  # frozen bundles that stream from the disk. The planner chooses them
    kept_matmuls: frozenset[int] = frozenset()  # kept blocks that save only `Saving.MATMULS`
    kept_narrow: frozenset[int] = frozenset()  # or only `Saving.NARROW`
    previewed: frozenset[int] = frozenset()  # bundles whose uploaded copy is updated first, and whose state only later
    deferred: frozenset[int] = frozenset()  # bundles whose weights the CPU updates first, and whose moments only later

    def saving(self, layer: int) -> Saving:
        """Returns what the layer saves for its backward pass."""
        if layer not in self.kept:
            return Saving.NOTHING
        if layer in self.kept_narrow:
            return Saving.NARROW
        return Saving.MATMULS if layer in self.kept_matmuls else Saving.ALL


@dataclass(frozen=True)
class Request:
    """What a policy is given: one rank's layers, and functions that price a placement for it."""

    profile: Profile
    layers: list[int]
    allows_waves: bool
    micro_batches: int
    early: bool  # whether updates run under the backward pass
    spare: Callable[[Placement], float]  # the bytes of the device's budget that are left, or missing if negative
    host_excess: Callable[[Placement], int]  # the bytes beyond the host's budget
    seconds: Callable[[Placement], float]  # a step's simulated time, if other ranks were never late
    may_spill: bool = False  # whether frozen weights go to the disk where host memory is short, which takes time
    room: float = math.inf  # the bytes of the device's budget that a placement may take

    def fits(self, placement: Placement) -> bool:
        """Whether the placement is within the device's budget."""
        return self.spare(placement) >= 0

    @property
    def blocks(self) -> list[int]:
        """The rank's layers, without the stem and the head."""
        return self.profile.blocks_of(self.layers)

    @property
    def bundles(self) -> list[int]:
        """The rank's bundles, in the order of first use."""
        return self.profile.bundles_of(self.layers)


# A policy offers placements, fastest first. The planner takes the first that fits.
Policy = Callable[[Request], Iterator[Placement]]
