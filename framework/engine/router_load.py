"""Sums the experts' load over all ranks, between the blocks' forward passes and their backward passes.

Without `1f1b` and waves, every block's forward pass comes before any block's backward pass anyway. So a rank that adds
its part right after its last forward pass, and goes on, holds nobody up, and its wait for the sum cannot deadlock.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from framework.distributed.world import World
from framework.model.batch import Feed
from framework.model.router import Router
from framework.plan.program import Kind, Program


class RouterLoad:
    """One step's load on the experts. The sum over ranks starts after this rank's last forward pass."""

    def __init__(
        self, world: World, router: Router, program: Program, feeds: Sequence[Feed], loss_scale: float = 1.0
    ) -> None:
        self._world, self._router, self._loss_scale = world, router, loss_scale
        self._loads = [feed.loads for feed in feeds]
        passes = (action for action in program.actions if action.kind is Kind.FORWARD)
        self._passes_left = sum((action.micro_batch or 0) < len(feeds) for action in passes)
        self._sum: Callable[[], Tensor] | None = None
        self._gradient: Tensor | None = None
        self._start_if_complete()

    def count_forward_pass(self) -> None:
        """Notes that a forward pass is done, and starts the sum if it was the last."""
        self._passes_left -= 1
        self._start_if_complete()

    def gradient(self) -> Tensor:
        """Returns the router loss's gradient with respect to a block's load. The first call waits for the sum."""
        if self._gradient is None:
            self._gradient = (self._router.gradient(self._load()) * self._loss_scale).to(self._world.device)
        return self._gradient

    def loss(self) -> float:
        """Returns the step's router loss, without its coefficient."""
        return self._router.loss(self._load()).item()

    def _load(self) -> Tensor:
        assert self._sum is not None, "a backward pass came before the last forward pass"
        return self._sum()

    def _start_if_complete(self) -> None:
        if self._passes_left == 0:
            loads = [load for feed_loads in self._loads for load in feed_loads]
            local = torch.stack(loads).double().sum(0) if loads else torch.zeros(2, self._router.experts).double()
            self._sum = self._world.start_sum(local.cpu())
