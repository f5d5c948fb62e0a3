"""Headrace trains models that do not fit in GPU memory, by streaming their layers from host memory.

Start at `Trainer` to train in your own loop, or at `stream` for inference. `__all__` is the public API, which
docs/api.md describes. Everything else in the package may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from framework import ops
    from framework.engine.engine import StepResult
    from framework.errors import HeadraceError
    from framework.inference import Streamed, stream
    from framework.objectives.distillation import Distill
    from framework.objectives.preferences import DPO, KTO, ORPO, SimPO
    from framework.objectives.scoring import Classify, Reward
    from framework.objectives.sequences import Scored, SequenceObjective
    from framework.plan.ownership import Owners
    from framework.plan.placement import Placement, Request
    from framework.plan.schedules import Schedule, Turn
    from framework.trainer import Trainer

__all__ = [
    "DPO",
    "KTO",
    "ORPO",
    "Classify",
    "Distill",
    "HeadraceError",
    "Owners",
    "Placement",
    "Request",
    "Reward",
    "Schedule",
    "Scored",
    "SequenceObjective",
    "SimPO",
    "StepResult",
    "Streamed",
    "Trainer",
    "Turn",
    "ops",
    "stream",
]

# Imported on first use, so that `headrace --help` does not wait for torch.
_HOMES = {
    "DPO": "objectives.preferences",
    "KTO": "objectives.preferences",
    "ORPO": "objectives.preferences",
    "SimPO": "objectives.preferences",
    "Distill": "objectives.distillation",
    "Classify": "objectives.scoring",
    "Reward": "objectives.scoring",
    "Scored": "objectives.sequences",
    "SequenceObjective": "objectives.sequences",
    "HeadraceError": "errors",
    "Owners": "plan.ownership",
    "Placement": "plan.placement",
    "Request": "plan.placement",
    "Schedule": "plan.schedules",
    "StepResult": "engine.engine",
    "Streamed": "inference",
    "Trainer": "trainer",
    "Turn": "plan.schedules",
    "stream": "inference",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "ops":
        return importlib.import_module(f"{__name__}.ops")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
