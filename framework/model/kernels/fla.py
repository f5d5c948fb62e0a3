"""The gated delta rule on flash-linear-attention's kernels, wrapped so that the compiler sees one op for each pass."""

import importlib.util
from typing import Any

import torch
from torch import Tensor

from framework.model.kernels import recurrences
from framework.model.kernels.differentiable import as_one_op
from framework.model.kernels.linear_attention import linear_attention
from framework.ops.device import has_bf16_kernels

# A document's first token gets this logarithm for its decay, which leaves less of the state than fp32 resolves.
# The library's own `cu_seqlens` is read back by the host, and that read would wait behind every queued transfer.
_FORGET = -32.0


def is_installed() -> bool:
    return importlib.util.find_spec("fla") is not None


def gated_delta_rule(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """Replaces transformers' `torch_chunk_gated_delta_rule`."""
    return recurrences.gated_delta_rule(*args, **kwargs, mixer=_mix)


def _mix(inputs: list[Tensor], documents: Tensor) -> Tensor:
    """The library runs only on a GPU, and the trials of a model, such as whether it packs, run on the CPU."""
    mixer = _with_library if has_bf16_kernels(inputs[2].dtype, inputs[2].device) else linear_attention
    return mixer(inputs, documents)


def _call_library(inputs: list[Tensor], documents: Tensor) -> Tensor:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    query, key, value, g, beta = inputs
    goes_on = (documents == documents.roll(1, 1))[..., None]
    return chunk_gated_delta_rule(query, key, value, torch.where(goes_on, g, _FORGET), beta, scale=1.0)[0]


_with_library = as_one_op("fla_delta_rule", _call_library)
