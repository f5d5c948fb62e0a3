"""Finds the chain of a user's module, and how its batches are to be cut."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from framework.api.batches import Count, ModuleDealer, TokenDealer, is_tokens, size_of, taken
from framework.api.loan import listed_blocks
from framework.api.trials import has_usual_loss, require_independent
from framework.api.weighing import observed_count, require_mean
from framework.errors import require, require_choice, warn_once
from framework.model.batch import COMPILED_LENGTH_MULTIPLE, Limits, usual_micro_batch_size
from framework.model.chain import Chain
from framework.model.isolation import require_causal
from framework.model.module import LossFunction, ModuleChain, Rows, Task
from framework.model.probe import blocks_path
from framework.model.router import configured_coefficient
from framework.model.source import DTYPES
from framework.model.standins import asks_for_router_logits
from framework.model.tensors import in_mode
from framework.model.tokens import TokenChain
from framework.plan.policies import SwapConfig
from framework.plan.schedules import ScheduleConfig
from framework.runtime.world import ParallelConfig, World

Dealer = Callable[[Rows], Sequence[Any]]


@dataclass(frozen=True)
class Wishes:
    """The Trainer's options."""

    loss: LossFunction | None
    count: Count | None
    blocks: str | None
    micro_batch_size: int | None
    clip_norm: float | None
    precision: str | None
    compile: bool | None
    swap: SwapConfig
    schedule: ScheduleConfig
    parallel: ParallelConfig
    device: str

    def __post_init__(self) -> None:
        require_choice("device", self.device, ("auto", "cuda", "cpu"))
        require_choice("precision", self.precision or "fp32", tuple(DTYPES))
        size, limit = self.micro_batch_size, self.clip_norm
        require(
            size is None or (isinstance(size, int) and size > 0), f"micro_batch_size is {size!r}, but must be above 0"
        )
        require(limit is None or limit > 0, f"clip_norm is {limit}, but must be above 0")

    @property
    def dtype(self) -> torch.dtype | None:
        return DTYPES[self.precision] if self.precision else None


def open_chain(model: Any, example: Rows, wishes: Wishes, world: World) -> tuple[Chain, Dealer, Limits]:
    """The model's parameters are on the meta device. It is tried in training mode, where it draws most."""
    rows, plain = size_of(example), wishes.loss is None and wishes.count is None and wishes.blocks is None
    tokens = plain and _is_causal(model) and is_tokens(example)
    length = example.kwargs["input_ids"].shape[1] if tokens else 1
    size = min(wishes.micro_batch_size or usual_micro_batch_size(rows, length, world.depth, world.replicas), rows)
    limits = Limits(math.ceil(rows / size), size, length)
    norms = (module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm))
    if size < rows and any(norm.training for norm in norms):
        warn_once(f"Batch norm sees micro-batches of {size} rows, and not the whole batch of {rows}.")
    with in_mode(model, training=True):
        found = _of_tokens(model, wishes, limits, world.device) if tokens else None
        return *(found or _of_module(model, example, wishes, limits, world.device)), limits


def _of_tokens(model: Any, wishes: Wishes, limits: Limits, device: torch.device) -> tuple[Chain, Dealer] | None:
    compiled = device.type == "cuda" if wishes.compile is None else wishes.compile
    chain = TokenChain(model, device, compiled, configured_coefficient(model) if asks_for_router_logits(model) else 0)
    if not has_usual_loss(chain):
        warn_once("The model's loss is not the usual one over next tokens, so a micro-batch's logits are made at once.")
        return None
    require_causal(chain)
    vocabulary = min(chain.vocabulary, model.get_input_embeddings().weight.shape[0])
    return chain, TokenDealer(limits.rows, limits.length, COMPILED_LENGTH_MULTIPLE if compiled else 1, vocabulary)


def _of_module(model: Any, example: Rows, wishes: Wishes, limits: Limits, device: torch.device) -> tuple[Chain, Dealer]:
    uncached = {"use_cache": False} if getattr(getattr(model, "config", None), "use_cache", False) else {}
    dealer = ModuleDealer(limits.rows, wishes.count, uncached, own_loss=wishes.loss is None)
    task, pair = Task(model, wishes.loss or _own_loss, wishes.dtype), taken(example, [0, size_of(example) - 1])
    trial = task.trial(dealer.ready(pair), device)
    path = "" if wishes.blocks is None and isinstance(model, nn.Sequential) else wishes.blocks
    blocks = listed_blocks(model, blocks_path(model, trial) if path is None else path)
    chain = ModuleChain(task, trial, blocks, dealer(example)[0], bool(wishes.compile))
    require_independent(chain, trial)
    dealer = replace(dealer, count=wishes.count or observed_count(task, dealer.ready(pair), device))
    if limits.micro_batches > 1:
        require_mean(task, pair, dealer, device)
    return chain, dealer


def _own_loss(output: Any, labels: Any) -> Tensor:
    loss = output if isinstance(output, Tensor) else getattr(output, "loss", None)
    require(
        isinstance(loss, Tensor) and loss.numel() == 1, "the model returns no loss. Give the Trainer a loss function"
    )
    assert loss is not None
    return loss


def _is_causal(model: Any) -> bool:
    generates = hasattr(model, "can_generate") and model.can_generate()
    return generates and not model.config.is_encoder_decoder
