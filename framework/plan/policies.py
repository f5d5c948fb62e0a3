"""Swap policies. Each offers placements for one rank, fastest first, and the planner takes the first that fits."""

from dataclasses import dataclass

from framework.errors import require_choice
from framework.plan import fixed
from framework.plan.auto import auto
from framework.plan.placement import Policy
from framework.sizes import parse_size

POLICIES: dict[str, Policy] = {
    "auto": auto,
    "prefetch": fixed.prefetch,
    "direct": fixed.direct,
    "on_demand": fixed.on_demand,
    "resident": fixed.resident,
}


@dataclass(frozen=True)
class SwapConfig:
    name: str = "auto"
    gpu_memory: str | None = None
    host_memory: str | None = None

    def __post_init__(self) -> None:
        require_choice("swap", self.name, tuple(POLICIES))
        _ = self.gpu_bytes, self.host_bytes

    @property
    def policy(self) -> Policy:
        return POLICIES[self.name]

    @property
    def searches(self) -> bool:
        """Whether the policy may ask for a step's seconds, and keep any share of the state on the device."""
        return self.name == "auto"

    @property
    def gpu_bytes(self) -> int | None:
        return None if self.gpu_memory is None else parse_size("swap.gpu_memory", self.gpu_memory)

    @property
    def host_bytes(self) -> int | None:
        return None if self.host_memory is None else parse_size("swap.host_memory", self.host_memory)
