"""Makes the objective that a config names."""

from framework.objectives.config import ObjectiveConfig
from framework.objectives.objective import Objective
from framework.objectives.supervised import Supervised


def objective_of(config: ObjectiveConfig, compiled: bool) -> Objective:
    return Supervised(compiled)
