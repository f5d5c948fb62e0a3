"""Chooses the precision of a job whose config leaves it open."""

import logging

import torch

from framework.job.config import Config
from framework.ops.device import has_bf16_kernels

log = logging.getLogger(__name__)

_OLD_GPU = "GPUs before Ampere have no fast bf16"


def lacks_bf16(device: torch.device) -> bool:
    """Whether this is a GPU that only emulates bf16, with no tensor cores, compiler or fused attention for it."""
    return device.type == "cuda" and not has_bf16_kernels(torch.bfloat16, device)


def choose_precision(config: Config, on_gpu: bool, without_bf16: bool, began: str | None = None) -> str:
    """Returns `train.precision`, or else fp32 on the CPU, bf16 on a GPU, and fp16 on one `without_bf16`.

    A run that `began` in bf16 or fp16 goes on so on any GPU, since its state has that form.
    """
    if config.train.precision or not on_gpu:
        return config.train.precision or "fp32"
    if not without_bf16:
        if began == "fp16":
            log.info("This run began in fp16, so it goes on that way.")
        return "fp16" if began == "fp16" else "bf16"
    if began in ("bf16", "fp8"):
        log.warning("%s, but this run began in it, so it goes on that way. A new run would use fp16.", _OLD_GPU)
        return "bf16"
    if config.obstacle_to_fp16:
        log.warning("%s, but it is used, since fp16 does not work with %s.", _OLD_GPU, config.obstacle_to_fp16)
        return "bf16"
    log.info("%s, so this runs in fp16. train.precision chooses another.", _OLD_GPU)
    return "fp16"
