"""Swap policies. Each offers placements for one rank, fastest first, and the planner takes the first that fits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from framework.errors import require_choice
from framework.plan.profile import Profile
from framework.sizes import parse_size


@dataclass(frozen=True)
class Placement:
    resident: frozenset[int] = frozenset()  # bundles whose weights and state stay on the device
    offloaded: frozenset[int] = frozenset()  # layers whose saved inputs wait on the host
    lookahead: int = 0  # how many turns early an upload is queued; with 0, the compute stream does it


Policy = Callable[[Profile, list[int]], Iterator[Placement]]


def resident(profile: Profile, layers: list[int]) -> Iterator[Placement]:
    yield Placement(resident=frozenset(profile.bundles_of(layers)))


def on_demand(profile: Profile, layers: list[int]) -> Iterator[Placement]:
    return _streamed(profile, layers, lookahead=0)


def prefetch(profile: Profile, layers: list[int]) -> Iterator[Placement]:
    yield from _streamed(profile, layers, lookahead=2)
    yield from _streamed(profile, layers, lookahead=1)


def _streamed(profile: Profile, layers: list[int], lookahead: int) -> Iterator[Placement]:
    """The earliest inputs are offloaded first, since they wait longest."""
    blocks = [layer for layer in layers if 0 < layer < profile.head]
    for count in range(len(blocks) + 1):
        yield Placement(offloaded=frozenset(blocks[:count]), lookahead=lookahead)


POLICIES: dict[str, Policy] = {"prefetch": prefetch, "on_demand": on_demand, "resident": resident}


@dataclass(frozen=True)
class SwapConfig:
    name: str = "prefetch"
    gpu_memory: str | None = None
    host_memory: str | None = None

    def __post_init__(self) -> None:
        require_choice("swap", self.name, tuple(POLICIES))
        _ = self.gpu_bytes, self.host_bytes

    @property
    def gpu_bytes(self) -> int | None:
        return None if self.gpu_memory is None else parse_size("swap.gpu_memory", self.gpu_memory)

    @property
    def host_bytes(self) -> int | None:
        return None if self.host_memory is None else parse_size("swap.host_memory", self.host_memory)
