"""Runs the step hooks of the user's optimizers, and torch's global ones, once for each step.

The fused update never calls `step`, and any other calls it once for each parameter. So the Trainer runs the hooks.
"""

import contextlib
from collections.abc import Iterator, Sequence

from torch.optim import Optimizer

from framework.errors import require
from framework.ops.torch_private import hooks_after_step, hooks_before_step


class StepHooks:
    """The hooks that torch would run before and after these optimizers' `step`."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    @property
    def any_before(self) -> bool:
        return any(table for optimizer in self._optimizers for table in hooks_before_step(optimizer))

    @property
    def any_after(self) -> bool:
        return any(table for optimizer in self._optimizers for table in hooks_after_step(optimizer))

    def run_before(self) -> None:
        """Runs the pre-hooks, and refuses one that changes the arguments of `step`."""
        for optimizer in self._optimizers:
            for hook in [hook for table in hooks_before_step(optimizer) for hook in table.values()]:
                arguments = hook(optimizer, (optimizer,), {})
                require(
                    arguments in (None, ((optimizer,), {})),
                    "An optimizer's pre-hook changes the arguments of `step`, but the Trainer passes it none.",
                )

    def run_after(self) -> None:
        """Runs the post-hooks."""
        for optimizer in self._optimizers:
            for hook in [hook for table in hooks_after_step(optimizer) for hook in table.values()]:
                hook(optimizer, (optimizer,), {})

    @contextlib.contextmanager
    def silenced(self) -> Iterator[None]:
        """Removes all hooks for the duration, so that a call of `step` runs none."""
        tables = []
        for optimizer in self._optimizers:
            tables += hooks_before_step(optimizer) + hooks_after_step(optimizer)
        saved = [dict(table) for table in tables]
        for table in tables:
            table.clear()
        try:
            yield
        finally:
            for table, hooks in zip(tables, saved, strict=True):
                table.update(hooks)
