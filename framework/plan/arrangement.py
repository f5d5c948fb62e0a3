"""The choices of a plan that rounding depends on, in a form that outlasts the process."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from framework.plan.placement import Placement


@dataclass(frozen=True)
class Arrangement:
    positions: tuple[tuple[int, ...], ...]  # of each layer
    placements: tuple[Placement, ...]  # of each position
    round_size: int | None = None  # each replica's micro-batches in a round, if a step has several

    def as_json(self) -> dict[str, Any]:
        placements = [
            {key: sorted(value) if isinstance(value, frozenset) else value for key, value in vars(placement).items()}
            for placement in self.placements
        ]
        return {"positions": self.positions, "placements": placements, "round_size": self.round_size}

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> "Arrangement":
        known = {field.name for field in fields(Placement)}
        placements = []
        for own in values["placements"]:
            choices: Any = {
                key: frozenset(at) if isinstance(at, list) else at for key, at in own.items() if key in known
            }
            placements.append(Placement(**choices))
        return Arrangement(tuple(map(tuple, values["positions"])), tuple(placements), values.get("round_size"))
