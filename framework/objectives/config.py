"""The `objective` config group: what a job minimises, and so which kind of rows it reads."""

import math
from dataclasses import InitVar, dataclass, fields
from typing import Any

from framework.errors import require, require_choice
from framework.plan.plugins.plugin import Plugin, plugin_of

# The kinds of rows.
TEXT = "text"  # text or chats, with targets
PAIRS = "pairs"  # a chosen and a rejected reply to one prompt
VERDICTS = "verdicts"  # a reply that is labelled as desirable or not
CLASSES = "classes"  # a text and its class

# Each built-in objective's rows, and the keys that it reads.
OBJECTIVES = {
    "sft": (TEXT, ()),
    "dpo": (PAIRS, ("beta", "loss", "label_smoothing", "sft_weight", "reference")),
    "orpo": (PAIRS, ("beta",)),
    "simpo": (PAIRS, ("beta", "gamma", "label_smoothing", "sft_weight")),
    "kto": (VERDICTS, ("beta", "desirable_weight", "undesirable_weight", "reference")),
    "reward": (PAIRS, ("center",)),
    "classify": (CLASSES, ()),
    "distill": (TEXT, ("teacher", "teacher_quantize", "temperature", "sft_weight")),
}


@dataclass(frozen=True)
class ObjectiveConfig:
    """docs/objectives.md describes each key. One that is None takes the objective's own default."""

    name: str = "sft"
    beta: float | None = None
    gamma: float | None = None
    loss: str | None = None
    label_smoothing: float | None = None
    sft_weight: float | None = None
    desirable_weight: float | None = None
    undesirable_weight: float | None = None
    center: float | None = None
    temperature: float | None = None
    reference: str | None = None
    teacher: str | None = None
    teacher_quantize: str | None = None
    plugin: InitVar[Plugin | None] = None

    @property
    def rows(self) -> str:
        """The kind of rows that the objective reads."""
        plugin = plugin_of(self)
        return plugin.value.rows if plugin else OBJECTIVES[self.name][0]

    @property
    def has_score_head(self) -> bool:
        """Whether the model gives scores for a whole sequence, and no next tokens."""
        return self.name in ("reward", "classify")

    @property
    def given(self) -> dict[str, float | str]:
        """The keys that are set, besides the name."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "name"}
        return {key: value for key, value in values.items() if value is not None}

    def __post_init__(self, plugin: Plugin | None) -> None:
        object.__setattr__(self, "plugin", plugin)
        if plugin is None:
            require_choice("objective", self.name, tuple(OBJECTIVES))
        used = ("reference",) if plugin else OBJECTIVES[self.name][1]
        for key in self.given:
            require(key in used, f"objective.{key} has no effect with objective={self.name}")
        require(
            self.name != "distill" or self.teacher, "objective=distill needs objective.teacher, a folder or hub name"
        )
        check_ranges(**self.given)
        if self.teacher_quantize is not None:
            require_choice("objective.teacher_quantize", self.teacher_quantize, ("nf4", "mxfp4", "fp8"))


def check_ranges(**keys: Any) -> None:
    """Refuses values that no objective takes. The objectives call it too, since the `Trainer` has no config."""
    for key, value in keys.items():
        if isinstance(value, str):
            require(value, f"objective.{key} is empty")
        elif key in ("beta", "temperature"):
            require(0 < value < math.inf, f"objective.{key} is {value}, but must be above 0")
        else:
            require(0 <= value < math.inf, f"objective.{key} is {value}, but must be 0 or more")
    smoothing, loss = keys.get("label_smoothing", 0), keys.get("loss", "sigmoid")
    require(smoothing < 0.5, f"objective.label_smoothing is {smoothing}, but must be below 0.5")
    require_choice("objective.loss", loss, ("sigmoid", "ipo", "hinge"))
    require(loss == "sigmoid" or not smoothing, "objective.label_smoothing needs the sigmoid loss")
