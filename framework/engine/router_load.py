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
    def __init__(self, world: World, router: Router, program: Program, feeds: Sequence[Feed]) -> None:
        self._world, self._router = world, router
        self._loads = [feed.loads for feed in feeds]
        passes = (action for action in program.actions if action.kind is Kind.FORWARD)
        self._passes_left = sum((action.micro_batch or 0) < len(feeds) for action in passes)
        self._sum: Callable[[], Tensor] | None = None
        self._gradient: Tensor | None = None
        self._start_if_complete()

    def count_forward_pass(self) -> None:
        self._passes_left -= 1
        self._start_if_complete()

    def gradient(self) -> Tensor:
        if self._gradient is None:
            self._gradient = self._router.gradient(self._load()).to(self._world.device)
        return self._gradient

    def loss(self) -> float:
        return self._router.loss(self._load()).item()

    def _load(self) -> Tensor:
        assert self._sum is not None, "a backward pass came before the last forward pass"
        return self._sum()

    def _start_if_complete(self) -> None:
        if self._passes_left == 0:
            loads = [load for own in self._loads for load in own]
            own = torch.stack(loads).double().sum(0) if loads else torch.zeros(2, self._router.experts).double()
            self._sum = self._world.start_sum(own.cpu())
