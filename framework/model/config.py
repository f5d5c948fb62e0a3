"""Which model to train."""

from dataclasses import dataclass, field
from typing import Any

from framework.errors import require, require_choice

BYTES = "bytes"


@dataclass(frozen=True)
class ModelConfig:
    path: str | None = None
    init: str | None = None
    tokenizer: str | None = None
    shape: dict[str, Any] = field(default_factory=dict)
    shape_of: str | None = None  # the one path that `shape` describes

    def __post_init__(self) -> None:
        if self.init is not None:
            require_choice("model.init", self.init, ("pretrained", "random"))
        require(self.path != "", "model.path is empty")
        require(self.path or self.init != "pretrained", "model.init=pretrained needs a model.path")
        require(self.path or self.uses_shape, "Give a model.path, or a preset such as model=tiny")

    @property
    def pretrained(self) -> bool:
        return self.path is not None and self.init != "random"

    @property
    def uses_shape(self) -> bool:
        return bool(self.shape) and not self.pretrained and self.path == self.shape_of
