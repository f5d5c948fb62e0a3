"""A job's typed, validated settings. Each component's own part is defined beside it."""

import math
from dataclasses import dataclass, field

from framework.checkpoint.config import CheckpointConfig
from framework.data.config import DataConfig
from framework.distributed.world import ParallelConfig
from framework.errors import require, require_choice
from framework.model.config import LoraConfig, ModelConfig
from framework.objectives.config import ObjectiveConfig
from framework.optim.config import OptimizerConfig
from framework.optim.lr_schedule import LrScheduleConfig
from framework.plan.policies import SwapConfig
from framework.plan.schedules import ScheduleConfig
from framework.report.config import ReportConfig
from framework.sizes import parse_duration, parse_period


@dataclass(frozen=True)
class TrainConfig:
    """The `train` section of a job's config: how long to train, in what batches, and in what precision."""

    steps: int | None = None
    epochs: float | None = None
    batch_size: int = 16
    micro_batch_size: int | None = None
    seed: int = 0
    precision: str | None = None
    clip_norm: float | None = 1.0
    freeze: list[str] = field(default_factory=list)
    update: str = "late"
    compile: bool | None = None
    eval_every: int | float | str | None = None  # steps or epochs
    trace_step: int | None = None
    time_limit: str | None = None
    eval_first: bool = True  # whether to evaluate before step 1
    early_stopping: int | None = None  # how many evaluations in a row may fail to improve on the best

    def __post_init__(self) -> None:
        require(None in (self.steps, self.epochs), "Give train.steps or train.epochs, and set the other to null")
        for key in ("steps", "epochs", "batch_size", "micro_batch_size", "clip_norm", "early_stopping", "trace_step"):
            value = getattr(self, key)
            require(value is None or 0 < value < math.inf, f"train.{key} is {value}, but must be above 0")
        require(self.seed >= 0, f"train.seed is {self.seed}, but must be 0 or more")
        if self.eval_every is not None:
            parse_period("train.eval_every", self.eval_every)
        parse_duration("train.time_limit", self.time_limit)
        require_choice("train.update", self.update, ("late", "early"))
        require(
            self.update == "late" or self.clip_norm is None,
            "train.update=early needs train.clip_norm=null, since it updates weights before the norm is known",
        )
        if self.precision is not None:
            require_choice("train.precision", self.precision, ("bf16", "fp32", "fp8", "fp16"))


@dataclass(frozen=True)
class Config:
    """All of a job's settings, with a field for each section."""

    model: ModelConfig
    lora: LoraConfig
    data: DataConfig
    train: TrainConfig
    optimizer: OptimizerConfig
    lr_schedule: LrScheduleConfig
    swap: SwapConfig
    schedule: ScheduleConfig
    parallel: ParallelConfig
    checkpoint: CheckpointConfig
    device: str = "auto"
    output_dir: str | None = None
    plugin_dir: str | None = None
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    report: ReportConfig = field(default_factory=ReportConfig)

    def __post_init__(self) -> None:
        require_choice("device", self.device, ("auto", "cuda", "cpu"))
        require(self.output_dir != "", "output_dir is empty")
        adapter_alone = self.lora.enabled and not self.lora.merge
        require(
            self.model.pretrained or not adapter_alone,
            "lora.merge=false would lose the random weights under the adapter",
        )
        require(self.model.kernels or not self.lora.experts, "lora.experts needs model.kernels=true")
        require(
            self.train.update == "late" or not self.optimizer.is_muon,
            "train.update=early updates on the CPU, where optimizer=muon would be too slow. Leave one of them out.",
        )
        if self.train.precision == "fp16":
            require(not self.obstacle_to_fp16, f"train.precision=fp16 does not work with {self.obstacle_to_fp16}.")
        self._check_evaluations()

    @property
    def obstacle_to_fp16(self) -> str | None:
        """Names a setting that rules fp16 out, and the reason."""
        if self.train.update == "early":
            return "train.update=early, which could not take back the updates of a step that then overflows"
        if self.optimizer.form.stochastic:
            return "optimizer.weights=stochastic, which keeps only bf16 weights"
        return None

    def _check_evaluations(self) -> None:
        has_loss, periodic = self.data.eval or self.data.eval_fraction, self.train.eval_every is not None
        require(
            has_loss or self.report.prompts or not periodic,
            "train.eval_every needs data.eval or data.eval_fraction, or report.prompts",
        )
        choices = {"checkpoint.best": self.checkpoint.best, "train.early_stopping": self.train.early_stopping}
        for key in (key for key, value in choices.items() if value):
            require(has_loss, f"{key} goes by the evaluation loss, so it needs data.eval or data.eval_fraction")
            require(periodic, f"{key} compares evaluations, so it needs train.eval_every, such as 100 or `epoch`")
