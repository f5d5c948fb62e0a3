"""The experts of a mixture, as one of transformers' experts functions, with optional low-rank adapters.

Tokens are sorted by expert, so each projection is one grouped product, and an adapter two more of its rank. Sorting
and unsorting are gathers in both passes, so no gradient is summed by atomic additions.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from framework.model.kernels.differentiable import as_function
from framework.model.kernels.grouped import grouped_linear

NAME = "headrace_grouped"
# A projection's adapter is two parameters beside it, experts x rank x inputs and experts x outputs x rank, and the
# module's `lora_scaling`.
LORA_A, LORA_B = "_lora_A", "_lora_B"


def is_registered(module: nn.Module) -> bool:
    """Whether the module holds experts that run through transformers' registry."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "config"))


def is_known(experts: Any) -> bool:
    """Whether registered experts have a form that `run_experts` computes."""
    fused = all(getattr(getattr(experts, name, None), "ndim", 0) == 3 for name in projections(experts))
    return fused and not getattr(experts, "has_post_expert_norm", False)


def switch_over(experts: Any) -> None:
    """Has these experts, and all others with the same config, run through `run_experts`."""
    experts.config._experts_implementation = NAME


def projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Takes tokens x features, and each token's chosen experts with their weights."""
    up, down = projections(experts)
    count, chosen = getattr(experts, down).shape[0], top_k_index.shape[-1]
    owners, order = top_k_index.flatten().to(torch.int32).sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(count, dtype=owners.dtype, device=owners.device), right=True)
    ends = ends.to(torch.int32)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    tokens, places = order // chosen, places.view(-1, chosen)

    inner = _project(experts, up, _spread(hidden_states, tokens, places), ends)
    if experts.has_bias:
        inner = inner + _spread_bias(getattr(experts, f"{up}_bias"), owners, ends)
    inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    # Weighted before the last product, whose result the backward pass then does not need.
    weights = _spread(top_k_weights.reshape(-1, 1), order, places.view(-1, 1))
    output = _collect(_project(experts, down, (inner * weights).to(inner.dtype), ends), tokens, places)
    if experts.has_bias:
        shares = top_k_weights.new_zeros(len(top_k_weights), count).scatter_add(1, top_k_index.long(), top_k_weights)
        output = output + shares.to(output.dtype) @ experts.down_proj_bias
    return output.to(hidden_states.dtype)


def _project(experts: Any, name: str, rows: Tensor, ends: Tensor) -> Tensor:
    result = grouped_linear(rows, getattr(experts, name), ends, outputs_first=not experts.is_transposed)
    if hasattr(experts, name + LORA_A):
        low = grouped_linear(rows, getattr(experts, name + LORA_A), ends) * experts.lora_scaling
        result = result + grouped_linear(low, getattr(experts, name + LORA_B), ends)
    return result


def _spread_bias(bias: Tensor, owners: Tensor, ends: Tensor) -> Tensor:
    """Each row's own. A trained one goes through a product, whose gradient is summed in fp32."""
    if not bias.requires_grad:
        return bias[owners]
    return grouped_linear(bias.new_ones(len(owners), 1), bias[:, None], ends, outputs_first=False)


class _Spread(torch.autograd.Function):
    """Copies each row to its `places`. `sources` says which row each place gets."""

    @staticmethod
    def forward(rows: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        return rows[sources]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _Collect.forward(gradients[0], *ctx.saved_tensors), None, None


class _Collect(torch.autograd.Function):
    """Sums, for each row, what is in its `places`. It is the transpose of `_Spread`."""

    @staticmethod
    def forward(copies: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        return copies[places].sum(1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _Spread.forward(gradients[0], *ctx.saved_tensors), None, None


_spread, _collect = as_function(_Spread), as_function(_Collect)
ALL_EXPERTS_FUNCTIONS.register(NAME, run_experts)
