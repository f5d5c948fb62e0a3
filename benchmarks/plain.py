"""Training in one process with torch.optim.AdamW, transformers and peft, to compare with."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

LR, EPS, CLIP = 1e-3, 1e-4, 0.3


def train_plainly(
    model: Any, steps: Sequence[Sequence[list[int]]], router_loss: bool, bf16: bool = False
) -> list[float]:
    """Gives each step's loss and gradient norm. With `bf16`, a rounded copy of the model makes the gradients."""
    weights, figures = [weight for weight in model.train().parameters() if weight.requires_grad], []
    optimizer = torch.optim.AdamW(weights, LR, eps=EPS, weight_decay=0)
    for rows in steps:
        batch = [torch.tensor(row) for row in rows]
        working = _in_bf16(model) if bf16 else model
        total, loss = _with_router_loss(working, batch) if router_loss else [_row_by_row(working, batch)] * 2
        total.backward()
        for weight, rounded in zip(model.parameters(), working.parameters(), strict=True):
            weight.grad = None if rounded.grad is None else rounded.grad.float()
        figures += [loss.item(), torch.nn.utils.clip_grad_norm_(weights, CLIP).item()]
        optimizer.step()
        optimizer.zero_grad()
    return figures


def _in_bf16(model: Any) -> Any:
    rounded = copy.deepcopy(model)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    return rounded


def _row_by_row(model: Any, batch: list[Tensor]) -> Tensor:
    logits = [model(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids in batch]
    return torch.nn.functional.cross_entropy(torch.cat(logits).float(), torch.cat([ids[1:] for ids in batch]))


def _with_router_loss(model: Any, batch: list[Tensor]) -> list[Tensor]:
    """transformers pools it over one call, so the step is one padded batch."""
    labels = pad_sequence(batch, batch_first=True, padding_value=-100)
    inputs = {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}
    output = model(**inputs, output_router_logits=True, use_cache=False)
    return [
        output.loss,
        torch.nn.functional.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
    ]
