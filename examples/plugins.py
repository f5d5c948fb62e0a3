"""A swap policy, a schedule and an objective of one's own. docs/policies.md and docs/objectives.md explain them."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from framework import Owners, Placement, Request, Scored, SequenceObjective, Turn


def keep_last(request: Request, blocks: int = 2) -> Iterator[Placement]:
    """Streams everything, but spares a rank's last blocks their recomputation, or as many of them as fit."""
    for count in range(min(blocks, len(request.blocks)), -1, -1):
        kept = request.blocks[len(request.blocks) - count :]
        yield Placement(kept=frozenset(kept), held=frozenset(request.profile.bundles_of(kept)), lookahead=2)


def in_rounds(owners: Owners, rank: int, micro_batches: int, size: int = 4) -> list[Turn]:
    """Takes `size` micro-batches forward and back before the next, and so saves fewer inputs at a time."""
    turns = []
    for start in range(0, micro_batches, size):
        batches = range(start, min(start + size, micro_batches))
        forwards = [Turn(True, (layer,), batches) for layer in owners.layers_of(rank)]
        turns += forwards + [replace(turn, forward=False) for turn in forwards[::-1] if turn.layers != (owners.head,)]
    return turns


class SquaredMargin(SequenceObjective):
    """Wants the chosen reply's log-ratio to the reference to be exactly `target` above the rejected one's."""

    needs_reference = True
    figures = ("margin",)

    def __init__(self, target: float = 2.0) -> None:
        self.target = target

    def losses(self, scored: Scored) -> tuple[Tensor, dict[str, Tensor]]:
        margins = scored.log_ratios[::2] - scored.log_ratios[1::2]
        return (margins - self.target).square(), {"margin": margins}
