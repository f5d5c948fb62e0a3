"""The step hooks of the user's optimizers, and the global ones.

The fused update never calls `step`, and any other calls it once for each parameter. So the Trainer runs the hooks.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from framework.errors import require


class StepHooks:
    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers

    @property
    def any_before(self) -> bool:
        return bool(_global_optimizer_pre_hooks) or any(each._optimizer_step_pre_hooks for each in self._optimizers)

    @property
    def any_after(self) -> bool:
        return bool(_global_optimizer_post_hooks) or any(each._optimizer_step_post_hooks for each in self._optimizers)

    def run_before(self) -> None:
        for optimizer in self._optimizers:
            for hook in [*_global_optimizer_pre_hooks.values(), *optimizer._optimizer_step_pre_hooks.values()]:
                arguments = hook(optimizer, (optimizer,), {})
                require(
                    arguments in (None, ((optimizer,), {})),
                    "An optimizer's pre-hook changes the arguments of `step`, but the Trainer passes it none.",
                )

    def run_after(self) -> None:
        for optimizer in self._optimizers:
            for hook in [*optimizer._optimizer_step_post_hooks.values(), *_global_optimizer_post_hooks.values()]:
                hook(optimizer, (optimizer,), {})

    @contextlib.contextmanager
    def silenced(self) -> Iterator[None]:
        tables: list[Any] = [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]
        for optimizer in self._optimizers:
            tables += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
        saved = [dict(table) for table in tables]
        for table in tables:
            table.clear()
        try:
            yield
        finally:
            for table, hooks in zip(tables, saved, strict=True):
                table.update(hooks)
