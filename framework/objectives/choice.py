"""Makes the objective that a config names."""

from typing import Any

from framework.errors import require
from framework.objectives.config import ObjectiveConfig
from framework.objectives.distillation import Distillation, Teacher
from framework.objectives.objective import Objective
from framework.objectives.preferences import DPO, KTO, ORPO, SimPO
from framework.objectives.scoring import Classify, Reward
from framework.objectives.supervised import Supervised
from framework.plan.plugins.plugin import plugin_of

_BY_NAME: dict[str, Any] = {
    "dpo": DPO,
    "orpo": ORPO,
    "simpo": SimPO,
    "kto": KTO,
    "reward": Reward,
    "classify": Classify,
}
_OF_MODELS = ("reference", "teacher", "teacher_quantize")  # keys that are for the job, and not for the objective


def objective_of(config: ObjectiveConfig, compiled: bool, teacher: Teacher | None = None) -> Objective:
    """Returns the built-in objective with the keys that are set, or the user's own."""
    arguments: dict[str, Any] = {key: value for key, value in config.given.items() if key not in _OF_MODELS}
    if plugin := plugin_of(config):
        require(plugin.value.needs_reference or not config.reference, f"objective={config.name} needs no reference")
        return plugin.value
    if teacher is not None:
        return Distillation(teacher, compiled, **arguments)
    return Supervised(compiled) if config.name == "sft" else _BY_NAME[config.name](**arguments)
