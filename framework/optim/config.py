"""The `optimizer` config group."""

import math
from dataclasses import dataclass, field

from framework.errors import require, require_choice
from framework.store.state import Form

_MUON_KEYS = ("muon_lr", "momentum", "nesterov", "ns_steps", "adjust_lr_fn")


@dataclass(frozen=True)
class OptimizerConfig:
    """Names the optimizer, and holds its settings. `moments` and `weights` choose smaller forms of AdamW's state."""

    name: str = "adamw"
    lr: float = 2e-5
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    weight_decay: float = 0.01
    moments: str = "fp32"
    weights: str = "exact"
    # These are Muon's. It leaves all but the blocks' matrices to AdamW, with the settings above.
    muon_lr: float | None = None  # by default, `lr`
    momentum: float = 0.95
    nesterov: bool = True
    ns_steps: int = 5
    adjust_lr_fn: str = "match_rms_adamw"

    @property
    def is_muon(self) -> bool:
        return self.name == "muon"

    @property
    def form(self) -> Form:
        """The form of AdamW's state."""
        return Form(eight_bit=self.moments == "8bit", stochastic=self.weights == "stochastic")

    def __post_init__(self) -> None:
        require_choice("optimizer", self.name, ("adamw", "muon"))
        require_choice("optimizer.moments", self.moments, ("fp32", "8bit"))
        require_choice("optimizer.weights", self.weights, ("exact", "stochastic"))
        require(0 <= self.lr < math.inf, f"optimizer.lr is {self.lr}, but must be 0 or more")
        betas_ok = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        require(betas_ok, f"optimizer.betas is {self.betas}, but must be two numbers from 0 to below 1")
        require(1e-30 <= self.eps < math.inf, f"optimizer.eps is {self.eps}, but must be at least 1e-30")
        decay_ok = 0 <= self.weight_decay < math.inf
        require(decay_ok, f"optimizer.weight_decay is {self.weight_decay}, but must be 0 or more")
        if self.is_muon:
            self._check_muon()
            return
        for key in _MUON_KEYS:
            is_default = getattr(self, key) == getattr(OptimizerConfig, key)
            require(is_default, f"optimizer.{key} has no effect without optimizer=muon")

    def _check_muon(self) -> None:
        for key, usual in (("moments", "fp32"), ("weights", "exact")):
            value = getattr(self, key)
            require(value == usual, f"optimizer.{key}={value} works only with optimizer=adamw. Leave one of them out.")
        require_choice("optimizer.adjust_lr_fn", self.adjust_lr_fn, ("match_rms_adamw", "original"))
        require(0 <= self.momentum < 1, f"optimizer.momentum is {self.momentum}, but must be from 0 to below 1")
        require(1 <= self.ns_steps < 100, f"optimizer.ns_steps is {self.ns_steps}, but must be from 1 to 99")
        if self.muon_lr is not None:
            require(0 <= self.muon_lr < math.inf, f"optimizer.muon_lr is {self.muon_lr}, but must be 0 or more")
            require(self.lr > 0, "optimizer.muon_lr follows the schedule of optimizer.lr, which must then be above 0")
