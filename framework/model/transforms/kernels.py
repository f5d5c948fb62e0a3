"""Makes a language model's chain with faster kernels for its experts and recurrent layers."""

import logging
from typing import Any

import torch

from framework.model.tokens import TokenChain
from framework.model.transforms.experts import use_grouped_experts
from framework.model.transforms.recurrent import RecurrentKernels

log = logging.getLogger(__name__)


def chain_with_kernels(model: Any, device: torch.device, compiled: bool, router_loss: float = 0.0) -> TokenChain:
    """Returns the model's chain. A kernel that disagrees with the model's own code is left out, with a warning."""
    recurrent = RecurrentKernels(model)
    chain = TokenChain(model, device, compiled, router_loss)
    chosen = recurrent.choose(chain)
    if use_grouped_experts(model, device, chain.structure.inputs[1].dtype):
        chosen.append("the experts")
    if chosen:
        log.info("Kernels that agree with the model's own code: for %s", ", ".join(chosen))
    return chain
