"""Which model to train, and with what adapters."""

import math
from dataclasses import dataclass, field
from typing import Any

from framework.errors import require, require_choice

BYTES = "bytes"


@dataclass(frozen=True)
class ModelConfig:
    """The `model` section of a job's config: a folder or hub name, or a shape to build with random weights."""

    path: str | None = None
    init: str | None = None
    tokenizer: str | None = None
    shape: dict[str, Any] = field(default_factory=dict)
    shape_of: str | None = None  # the one path that `shape` describes
    trust_remote_code: bool = False
    router_loss: float | None = None
    kernels: bool = True  # whether faster kernels may replace parts of the model's own code
    quantize: str | None = None  # the format that the blocks' frozen matrices are packed in as they load

    def __post_init__(self) -> None:
        if self.init is not None:
            require_choice("model.init", self.init, ("pretrained", "random"))
        require(
            0 <= (self.router_loss or 0) < math.inf, f"model.router_loss is {self.router_loss}, but must be 0 or more"
        )
        if self.quantize is not None:
            require_choice("model.quantize", self.quantize, ("nf4", "mxfp4", "fp8"))
        require(self.path != "", "model.path is empty")
        require(self.path or self.init != "pretrained", "model.init=pretrained needs a model.path")
        require(self.path or self.uses_shape, "Give a model.path, or a preset such as model=tiny")

    @property
    def pretrained(self) -> bool:
        """Whether the weights are read from `path`, and not drawn at random."""
        return self.path is not None and self.init != "random"

    @property
    def uses_shape(self) -> bool:
        """Whether the model is built from `shape`, and not from a config.json."""
        return bool(self.shape) and not self.pretrained and self.path == self.shape_of


@dataclass(frozen=True)
class LoraConfig:
    """The `lora` section of a job's config. Without a `rank` there are no adapters."""

    rank: int | None = None
    alpha: float | None = None
    dropout: float = 0.0
    targets: list[str] = field(default_factory=list)
    merge: bool = True
    experts: bool = False

    def __post_init__(self) -> None:
        has_other_keys = self.alpha is not None or self.dropout or self.targets or not self.merge or self.experts
        require(
            self.rank is not None or not has_other_keys,
            "The lora keys have no effect without lora.rank. Give one, such as 16.",
        )
        for key, value in (("rank", self.rank), ("alpha", self.alpha)):
            require(value is None or 0 < value < math.inf, f"lora.{key} is {value}, but must be above 0")
        require(0 <= self.dropout < 1, f"lora.dropout is {self.dropout}, but must be from 0 to below 1")
        require(
            not (self.experts and self.dropout),
            "lora.experts needs lora.dropout=0, since peft could not load the adapter otherwise",
        )

    @property
    def scaled_alpha(self) -> float:
        """LoRA's alpha, by default twice the rank. It is an int where it can be, as peft declares it."""
        alpha = self.alpha or 2 * (self.rank or 0)
        return int(alpha) if alpha == int(alpha) else alpha
