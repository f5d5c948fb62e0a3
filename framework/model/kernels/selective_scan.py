"""Mamba's selective scan as one op for the compiler, which would otherwise unroll a loop over every token.

Each channel has a few features of state, and each of those its own rate of decay:

    state  = exp(A * step) * state + B * step * x
    output = sum(C * state)

transformers does not tell this function where documents start, so models that call it are not packed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from framework.model.kernels.differentiable import as_one_op


def selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **_: Any,
) -> Tensor:
    """Replaces `mamba_selective_scan`. Tensors are rows x channels, or features, x tokens."""
    if return_last_state:
        raise NotImplementedError("This kernel is for training, and keeps no state between calls")
    steps = dt.mT.float() if delta_bias is None else dt.mT.float() + delta_bias
    steps = functional.softplus(steps) if delta_softplus else steps
    output = _as_op([B.mT, C.mT, hidden_states.mT, steps, A.float()], None).mT
    if D is not None:
        output = output + hidden_states * D[:, None]
    return output if z is None else output * functional.silu(z)


def _scan(inputs: list[Tensor], documents: Tensor | None) -> Tensor:
    if inputs[0].is_cuda:
        from framework.ops.gpu.selective_scan import SelectiveScan

        return SelectiveScan.apply(*inputs)
    *by_token, A = inputs
    state, outputs = A.new_zeros(()), []
    for B, C, x, step in zip(*(tensor.to(A.dtype).unbind(1) for tensor in by_token), strict=True):
        state = (A * step[..., None]).exp() * state + B[:, None] * (step * x)[..., None]
        outputs.append((C[:, None] * state).sum(-1))
    return torch.stack(outputs, 1).to(inputs[2].dtype)


_as_op = as_one_op("selective_scan", _scan)
