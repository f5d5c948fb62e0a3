"""Makes the objective that a config names."""

from framework.objectives.config import ObjectiveConfig
from framework.objectives.objective import Objective
from framework.objectives.scoring import Classify, Reward
from framework.objectives.supervised import Supervised


def objective_of(config: ObjectiveConfig, compiled: bool) -> Objective:
    if config.has_score_head:
        return Reward(config.center or 0.0) if config.name == "reward" else Classify()
    return Supervised(compiled)
