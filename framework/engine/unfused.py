"""Updates by the user's own optimizer, which run after the step and see whole parameters.

The first rank that holds a part of a parameter updates it. All ranks go in one order, so their messages cannot cross.
"""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from framework.distributed.world import World
from framework.engine.shards import Cut, Shards
from framework.errors import warn_once
from framework.model.chain import Chain
from framework.optim.given import Given

_CPU = torch.device("cpu")
_BYTES_PER_ELEMENT = 32  # the master, the gradient, the state and temporaries


class Unfused:
    """Steps the user's optimizers on the parameters that the fused AdamW does not update."""

    def __init__(self, given: Given, chain: Chain, shards: Shards, world: World, room: int) -> None:
        """`room` is the device memory that is free between steps."""
        self._given, self._shards, self._world, self._room = given, shards, world, room
        self._places: dict[str, tuple[int, list[Cut]]] = {}  # each parameter's bundle and cuts
        for index, bundle in enumerate(chain.bundles):
            if bundle.layout.trainable and not bundle.fused:
                self._places |= {name: (index, cuts) for name, cuts in shards.cuts(index).items()}
        if world.rank == 0:
            for kind in sorted({type(given.unfused[name]).__name__ for name in self._places}):
                warn_once(
                    f"{kind} has no fused form here, as only a new, plain torch.optim.AdamW has. Its updates run "
                    "between steps, with no compute to hide them."
                )

    @property
    def owned(self) -> list[str]:
        """The parameters whose state this rank keeps."""
        return [name for name, (_, cuts) in self._places.items() if cuts[0].rank == self._world.rank]

    def update(self, with_gradient: Collection[str], clip: float) -> None:
        """Updates each parameter that has a gradient, after multiplying that by `clip`. Every rank calls this."""
        for name, (bundle, cuts) in self._places.items():
            local = next((cut for cut in cuts if cut.rank == self._world.rank), None)
            if local is None or name not in with_gradient:
                continue
            if local is cuts[0]:
                self._lead(name, bundle, cuts, clip)
            else:
                master, gradient = self._parts(bundle, local, _CPU)
                for part in (master, gradient):
                    self._world.carry(part, local.rank, cuts[0].rank)
                self._world.carry(master, cuts[0].rank, local.rank)
                self._shards.states[bundle].set_masters(local.entry.span, master)

    def _lead(self, name: str, bundle: int, cuts: list[Cut], clip: float) -> None:
        """Collects a parameter's parts from the other ranks, steps the optimizer, and sends their parts back."""
        (local, *others), world = cuts, self._world
        device = self._device_for(math.prod(local.entry.shape))
        master, gradient = self._parts(bundle, local, device)
        for rank, entry in others:
            theirs = torch.empty(2, entry.stop - entry.start)
            for part in theirs:
                world.carry(part, rank, local.rank)
            master, gradient = torch.cat([master, theirs[0].to(device)]), torch.cat([gradient, theirs[1].to(device)])
        shape = local.entry.shape
        master = self._given.update(name, master.view(shape), gradient.mul_(clip).view(shape)).reshape(-1)
        self._shards.states[bundle].set_masters(local.entry.span, master[local.entry.in_whole])
        for rank, entry in others:
            world.carry(master[entry.in_whole].cpu(), local.rank, rank)

    def _parts(self, bundle: int, cut: Cut, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns fp32 copies of the cut's master weights and gradient."""
        state = self._shards.states[bundle]
        assert state.gradient is not None
        return state.masters(cut.entry.span, device), state.gradient[cut.entry.span].to(device, copy=True).float()

    def _device_for(self, count: int) -> torch.device:
        """Returns the device on which a parameter of `count` elements is updated."""
        if self._world.device.type == "cuda" and count * _BYTES_PER_ELEMENT > self._room:
            warn_once(
                f"Parameters over {self._room // _BYTES_PER_ELEMENT:,} elements do not fit the workspace, "
                "so the CPU updates them."
            )
            return _CPU
        return self._world.device
