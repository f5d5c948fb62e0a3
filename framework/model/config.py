"""Which model to train, and with what adapters."""

import math
from dataclasses import dataclass, field
from typing import Any

from framework.errors import require, require_choice

BYTES = "bytes"
ALL_LINEAR = "all-linear"  # peft's word for the default `lora.targets`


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
    revision: str | None = None  # of `path` on the hub: a branch, a tag or a commit
    config: dict[str, Any] = field(default_factory=dict)  # values that replace those of the model's config.json
    add_tokens: list[str] = field(default_factory=list)
    train_vision: str | None = None  # which of the parts that read images train in full

    def __post_init__(self) -> None:
        if self.init is not None:
            require_choice("model.init", self.init, ("pretrained", "random"))
        require(
            0 <= (self.router_loss or 0) < math.inf, f"model.router_loss is {self.router_loss}, but must be 0 or more"
        )
        if self.quantize is not None:
            require_choice("model.quantize", self.quantize, ("nf4", "mxfp4", "fp8"))
        if self.train_vision is not None:
            require_choice("model.train_vision", self.train_vision, ("projector", "all"))
        require(self.path != "", "model.path is empty")
        require(self.path or self.init != "pretrained", "model.init=pretrained needs a model.path")
        require(self.path or self.uses_shape, "Give a model.path, or a preset such as model=tiny")
        require(self.revision != "", "model.revision is empty")
        require(self.path or not self.revision, "model.revision needs a model.path on the hub")
        for token in self.add_tokens:
            is_text = isinstance(token, str) and token
            require(is_text, f"model.add_tokens has {token!r}, which is no token. Put each one in quotes.")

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
    """The `lora` section of a job's config. Without a `rank` or an `adapter` there are no adapters."""

    rank: int | None = None
    alpha: float | None = None
    dropout: float = 0.0
    targets: list[str] = field(default_factory=list)
    merge: bool = True
    experts: bool = False
    train: list[str] = field(default_factory=list)  # modules that train in full beside the adapters
    adapter: str | None = None  # a peft folder to go on from
    dora: bool = False
    rslora: bool = False
    vision: bool = False  # whether the vision tower and the projector get adapters too

    def __post_init__(self) -> None:
        has_other_keys = self.alpha is not None or self.dropout or self.targets or not self.merge or self.experts
        has_other_keys = has_other_keys or self.vision
        require(self.adapter != "", "lora.adapter is empty")
        require(
            self.rank is not None or self.adapter or not (has_other_keys or self.train or self.dora or self.rslora),
            "The lora keys have no effect without lora.rank. Give one, such as 16.",
        )
        for key, value in (("rank", self.rank), ("alpha", self.alpha)):
            require(value is None or 0 < value < math.inf, f"lora.{key} is {value}, but must be above 0")
        require(0 <= self.dropout < 1, f"lora.dropout is {self.dropout}, but must be from 0 to below 1")
        require(
            not (self.experts and self.dropout),
            "lora.experts needs lora.dropout=0, since peft could not load the adapter otherwise",
        )
        require(
            not (self.experts and self.dora), "peft has no DoRA for fused experts. Leave out lora.dora or lora.experts."
        )
        require(
            ALL_LINEAR not in self.targets or len(self.targets) == 1,
            f"lora.targets has {ALL_LINEAR}, which means every linear layer of the blocks, so give it alone",
        )

    @property
    def enabled(self) -> bool:
        """Whether the model gets adapters."""
        return bool(self.rank or self.adapter)

    @property
    def patterns(self) -> list[str]:
        """Those of `targets`. There are none if every linear layer is meant."""
        return [] if self.targets == [ALL_LINEAR] else self.targets

    @property
    def scaled_alpha(self) -> float:
        """LoRA's alpha, by default twice the rank. It is an int where it can be, as peft declares it."""
        alpha = self.alpha or 2 * (self.rank or 0)
        return int(alpha) if alpha == int(alpha) else alpha
