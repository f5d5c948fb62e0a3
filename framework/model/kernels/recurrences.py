"""The gated delta rule and Mamba-2's scan, with the signatures of transformers' functions, as linear attention."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from framework.model.kernels.differentiable import Mixer
from framework.model.kernels.documents import document_numbers
from framework.model.kernels.linear_attention import MOST_KEYS, linear_attention

_EPSILON = 1e-6  # under the root of a norm
_SHORT_CHUNK = 16  # tokens
_STATELESS = "This kernel is for training, and keeps no state between calls"


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    mixer: Mixer = linear_attention,
    **_: Any,
) -> tuple[Tensor, None]:
    """Replaces `torch_chunk_gated_delta_rule`. Tensors are rows x tokens x heads x features."""
    if initial_state is not None or output_final_state:
        raise NotImplementedError(_STATELESS)
    query, key = query.float(), key.float()
    if use_qk_l2norm_in_kernel:
        query, key = (each * torch.rsqrt(each.square().sum(-1, keepdim=True) + _EPSILON) for each in (query, key))
    query = query * query.shape[-1] ** -0.5
    documents = document_numbers(cu_seqlens, g.shape[0], g.shape[1], g.device)
    return mixer([query.to(value.dtype), key.to(value.dtype), value, g.float(), beta.float()], documents), None


def state_space_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    cu_seq_lens_q: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Replaces `mamba2_chunk_scan`. C is the query, B the key, dt * x the value, and A * dt the decay's logarithm."""
    if initial_states is not None or return_final_states:
        raise NotImplementedError(_STATELESS)
    steps = dt.float() if dt_bias is None else dt.float() + dt_bias
    steps = (functional.softplus(steps) if dt_softplus else steps).clamp(*dt_limit)
    value, g = (hidden_states * steps[..., None]).to(hidden_states.dtype), A.float() * steps
    documents = document_numbers(cu_seq_lens_q, g.shape[0], g.shape[1], g.device)
    output = hidden_states.float() * (0 if D is None else D[:, None])
    # With no delta rule, parts of a long key do not affect one another.
    for query, key in zip(C.split(MOST_KEYS, -1), B.split(MOST_KEYS, -1), strict=True):
        output = output + linear_attention([query.to(value.dtype), key.to(value.dtype), value, g], documents)
    return output


def scan_in_short_chunks(
    own: Callable[..., tuple[Tensor, Tensor]],
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor | None]:
    """Calls transformers' `own` plain scan on a few tokens at a time. At its usual chunk it may take gigabytes."""
    outputs, state = [], initial_states
    for x, steps, keys, queries in zip(
        *(each.split(_SHORT_CHUNK, 1) for each in (hidden_states, dt, B, C)), strict=True
    ):
        carried = {"initial_states": state, "return_final_states": True}
        output, state = own(x, steps, A, keys, queries, chunk_size=_SHORT_CHUNK, **carried, **options)
        outputs.append(output)
    return (torch.cat(outputs, 1), state) if return_final_states else torch.cat(outputs, 1)
