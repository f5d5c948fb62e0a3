"""Makes a language model's chain with faster kernels for its experts and recurrent layers."""

import logging
from typing import Any

import torch

from framework.model.images.chain import ImageChain
from framework.model.images.patches import embed_patches_by_matmul
from framework.model.images.vision import Vision
from framework.model.tokens import TokenChain
from framework.model.transforms.experts import use_grouped_experts
from framework.model.transforms.recurrent import RecurrentKernels

log = logging.getLogger(__name__)


def plain_chain(
    model: Any, device: torch.device, compiled: bool, router_loss: float = 0.0, vision: Vision | None = None
) -> TokenChain:
    """Returns the model's chain, on its own code alone. With `vision`, it takes images."""
    if vision:
        return ImageChain(model, device, compiled, router_loss, vision)
    return TokenChain(model, device, compiled, router_loss)


def chain_with_kernels(
    model: Any, device: torch.device, compiled: bool, router_loss: float = 0.0, vision: Vision | None = None
) -> TokenChain:
    """Returns the model's chain. A kernel that disagrees with the model's own code is left out, with a warning."""
    recurrent = RecurrentKernels(model)
    for path in vision.modules if vision else ():
        embed_patches_by_matmul(model.get_submodule(path))
    chain = plain_chain(model, device, compiled, router_loss, vision)
    chosen = recurrent.choose(chain)
    if use_grouped_experts(model, device, chain.structure.inputs[1].dtype):
        chosen.append("the experts")
    if chosen:
        log.info("Kernels that agree with the model's own code: for %s", ", ".join(chosen))
    return chain
