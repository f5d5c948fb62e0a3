"""The `report` section of a job's config."""

from dataclasses import dataclass, field
from typing import Any

from framework.errors import require, require_choice

TRACKERS = ("wandb", "mlflow")
DEFAULT_PROJECT = "headrace"
_MOST_PROMPTS = 64


@dataclass(frozen=True)
class ReportConfig:
    """Where a run's figures go besides its folder, and which prompts show its progress."""

    to: list[str] = field(default_factory=list)
    project: str | None = None  # Weights & Biases' project, and MLflow's experiment
    name: str | None = None  # of the run in a tracker
    prompts: list[str] = field(default_factory=list)
    max_new_tokens: int = 64
    callbacks: list[Any] = field(default_factory=list)  # each a `_target_` with its arguments

    def __post_init__(self) -> None:
        for tracker in self.to:
            require_choice("report.to", tracker, TRACKERS)
        for key in ("project", "name"):
            require(getattr(self, key) != "", f"report.{key} is empty")
        count = len(self.prompts)
        require(count <= _MOST_PROMPTS, f"report.prompts has {count} prompts, but may have at most {_MOST_PROMPTS}")
        require(all(self.prompts), "report.prompts has an empty prompt")
        require(self.max_new_tokens > 0, f"report.max_new_tokens is {self.max_new_tokens}, but must be above 0")
        for callback in self.callbacks:
            is_target = isinstance(callback, dict) and callback.get("_target_")
            require(is_target, f"report.callbacks has {callback!r}, but each must be like {{_target_: module.name}}")
