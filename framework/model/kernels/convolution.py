"""The short causal convolution of recurrent blocks, for rows that may hold several documents."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from framework.model.kernels.documents import document_numbers


def causal_convolution(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    cu_seq_lens_q: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """Replaces transformers' `causal_conv1d_fn`. It takes rows x channels x tokens, and channels x taps.

    It is a sum of shifted copies, which the compiler fuses with what comes after. No tap reaches another document.
    """
    rows, channels, length = hidden_states.shape
    exact = torch.promote_types(weight.dtype, torch.float32)
    inputs = hidden_states.to(weight.dtype).mT.reshape(rows * length, channels).to(exact)
    documents = document_numbers(cu_seq_lens_q, rows, length, inputs.device).reshape(-1, 1)
    total = inputs * weight[:, -1]
    for tap in range(1, weight.shape[1]):
        earlier, its_document = (_delayed(tensor, tap * dilation) for tensor in (inputs, documents))
        total = total + torch.where(its_document == documents, earlier, 0) * weight[:, -1 - tap]
    if bias is not None:
        total = total + bias
    if activation is not None:
        total = functional.silu(total) if activation in ("silu", "swish") else ACT2FN[activation](total)
    return total.to(hidden_states.dtype).view(rows, length, channels).mT


def _delayed(by_token: Tensor, tokens: int) -> Tensor:
    return functional.pad(by_token, (0, 0, tokens, 0))[: by_token.shape[0]]
