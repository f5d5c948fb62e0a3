"""The `swap` config group, and the built-in policies by name.

A policy offers placements for one rank, fastest first, and the planner takes the first that fits.
"""

from dataclasses import InitVar, dataclass

from framework.errors import require, require_choice
from framework.plan import fixed
from framework.plan.auto import auto
from framework.plan.placement import Policy
from framework.plan.plugins.own_policy import checked_policy
from framework.plan.plugins.plugin import Plugin, name_of, plugin_of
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
    """Names the swap policy, and the memory budgets that it must keep to."""

    name: str = "auto"
    gpu_memory: str | None = None
    host_memory: str | None = None
    plugin: InitVar[Plugin | None] = None
    disk: str | None = None  # a folder for the frozen weights that host memory has no room for

    @staticmethod
    def of(name_or_policy: str | Policy, gpu_memory: str | None = None, host_memory: str | None = None) -> "SwapConfig":
        """Makes the config from a built-in policy's name, or from a user's own policy."""
        if isinstance(name_or_policy, str):
            return SwapConfig(name_or_policy, gpu_memory, host_memory)
        name = name_of(name_or_policy)
        return SwapConfig(name, gpu_memory, host_memory, Plugin(checked_policy(name, name_or_policy)))

    def __post_init__(self, plugin: Plugin | None) -> None:
        object.__setattr__(self, "plugin", plugin)
        if plugin is None:
            require_choice("swap", self.name, tuple(POLICIES))
        is_folder = self.disk is None or self.disk.lower() not in ("", "true", "false")
        require(is_folder, f"swap.disk is {self.disk!r}, but must name a folder, or be null")
        _ = self.gpu_bytes, self.host_bytes  # refuses a malformed size now

    @property
    def policy(self) -> Policy:
        plugin = plugin_of(self)
        return plugin.value if plugin else POLICIES[self.name]

    @property
    def searches(self) -> bool:
        """Whether the policy may ask for a step's seconds, and keep any share of the state on the device."""
        return self.name == "auto" or plugin_of(self) is not None

    @property
    def gpu_bytes(self) -> int | None:
        return None if self.gpu_memory is None else parse_size("swap.gpu_memory", self.gpu_memory)

    @property
    def host_bytes(self) -> int | None:
        return None if self.host_memory is None else parse_size("swap.host_memory", self.host_memory)
