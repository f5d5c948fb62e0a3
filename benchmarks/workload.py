"""The job that every system is timed on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from launching import PATIENCE

PRESETS = Path(__file__).resolve().parent.parent / "configs" / "model"
LR, CLIP = 1e-5, 1.0
CACHES = ("HEADRACE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


@dataclass(frozen=True)
class Workload:
    """A preset's shape with random weights and tokens, in bf16 over fp32 AdamW state. By default, the reference job."""

    model: str = "qwen3_4b"
    batch: int = 16
    length: int = 2048
    gpu_gib: float | None = 24
    cores: int | None = None
    ranks: int = 1
    overrides: tuple[str, ...] = ()  # for Headrace
    warm_up: int = 2
    timed_steps: int = 4
    lora_rank: int | None = None  # for peers. Headrace gets its own among the overrides
    lora_experts: bool = False
    pairs: bool = False  # whether Headrace takes the rows in twos, with DPO
    patience: float = PATIENCE

    @property
    def steps(self) -> int:
        return self.warm_up + self.timed_steps

    @property
    def shape(self) -> dict[str, Any]:
        return yaml.safe_load((PRESETS / f"{self.model}.yaml").read_text())["shape"]

    def tokens(self) -> torch.Tensor:
        """By step, row and position."""
        size = self.steps, self.batch, self.length
        return torch.randint(self.shape["vocab_size"], size, generator=torch.Generator().manual_seed(0))
