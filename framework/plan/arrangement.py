"""The part of a plan that a checkpoint saves, so that a resumed job rounds its sums in the same way."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from framework.plan.placement import Placement


@dataclass(frozen=True)
class Arrangement:
    """The choices of a plan that affect rounding: who runs each layer, the placements, and the round size."""

    positions: tuple[tuple[int, ...], ...]  # of each layer
    placements: tuple[Placement, ...]  # of each position
    round_size: int | None = None  # each replica's micro-batches in a round, if a step has several

    def as_json(self) -> dict[str, Any]:
        """Returns the arrangement as plain data, with sets as sorted lists."""
        placements = [
            {key: sorted(value) if isinstance(value, frozenset) else value for key, value in vars(placement).items()}
            for placement in self.placements
        ]
        for placement in placements:
            del placement["on_disk"]  # which changes no result, and follows the memory that each launch finds
        return {"positions": self.positions, "placements": placements, "round_size": self.round_size}

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> "Arrangement":
        """Reads what `as_json` wrote. Fields that `Placement` does not have are ignored."""
        known = {field.name for field in fields(Placement)}
        placements = []
        for saved in values["placements"]:
            choices: dict[str, Any] = {}
            for key, value in saved.items():
                if key in known:
                    choices[key] = frozenset(value) if isinstance(value, list) else value
            placements.append(Placement(**choices))
        positions = tuple(map(tuple, values["positions"]))
        return Arrangement(positions, tuple(placements), values.get("round_size"))
