"""AdamW over the store. A step only queues its update, which the next program applies bundle by bundle."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from framework import ops
from framework.errors import require, require_choice
from framework.ops.arithmetic import Coefficients
from framework.store.state import State


@dataclass(frozen=True)
class AdamWConfig:
    name: str = "adamw"
    lr: float = 2e-5
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        require_choice("optimizer", self.name, ("adamw",))
        require(0 <= self.lr < math.inf, f"optimizer.lr is {self.lr}, but must be 0 or more")
        betas_ok = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        require(betas_ok, f"optimizer.betas is {self.betas}, but must be two numbers from 0 to below 1")
        require(1e-30 <= self.eps < math.inf, f"optimizer.eps is {self.eps}, but must be at least 1e-30")
        decay_ok = 0 <= self.weight_decay < math.inf
        require(decay_ok, f"optimizer.weight_decay is {self.weight_decay}, but must be 0 or more")


@dataclass(frozen=True)
class Update:
    lr: float
    clip: float
    counts: Mapping[str, int]  # the Adam count of each parameter that has a gradient


class AdamW:
    def __init__(self, config: AdamWConfig, states: Mapping[int, State], threads: int = 1) -> None:
        self._config = config
        self._states = states
        self._threads = threads
        self._counts: Counter[str] = Counter()
        self._pending: dict[int, Update] = {}

    def queue(self, lr: float, clip: float, with_gradient: Collection[str]) -> None:
        """As in torch, a parameter with no gradient is left alone, and its count does not advance."""
        assert not self._pending, "the last update's gradients have been overwritten"
        self._counts.update(set(with_gradient))
        update = Update(lr, clip, {name: self._counts[name] for name in with_gradient})
        self._pending = {bundle: update for bundle, state in self._states.items() if state.layout.trainable}

    def apply(self, bundle: int) -> None:
        """Applies the bundle's pending update, if it has one."""
        if (update := self._pending.pop(bundle, None)) is None:
            return
        state = self._states[bundle]
        assert state.mean is not None and state.square is not None and state.gradient is not None
        runs = itertools.groupby(state.layout.entries, lambda entry: (update.counts.get(entry.name), entry.decays))
        for (count, decays), run in runs:
            if count is None:
                continue
            entries = list(run)
            span = slice(entries[0].start, entries[-1].stop)
            ops.adamw_(
                state.weights[span],
                None if state.remainder is None else state.remainder[span],
                state.mean[span],
                state.square[span],
                state.gradient[span],
                self._coefficients(update, count, decays),
                self._threads,
            )

    def flush(self) -> None:
        for bundle in list(self._pending):
            self.apply(bundle)

    def _coefficients(self, update: Update, count: int, decays: bool) -> Coefficients:
        beta1, beta2 = self._config.betas
        return Coefficients(
            clip=update.clip,
            beta1=beta1,
            rest1=1 - beta1,
            beta2=beta2,
            rest2=1 - beta2,
            keep=1 - update.lr * self._config.weight_decay if decays else 1.0,
            step=update.lr / (1 - beta1**count),
            unbias=(1 - beta2**count) ** -0.5,
            eps=self._config.eps,
        )


def clip_factor(norm: float, limit: float | None) -> float:
    """The factor of `torch.nn.utils.clip_grad_norm_`."""
    return 1.0 if limit is None else min(1.0, limit / (norm + 1e-6))
