"""Runs a patch embedding as the matmul that it is.

Qwen-VL's towers embed thousands of patches with a 3-D convolution whose kernel covers each patch whole. For that shape,
torch has kernels that take one patch at a time.
"""

import functools

from torch import Tensor, nn


def embed_patches_by_matmul(model: nn.Module) -> None:
    """Has each plain 3-D convolution use a matmul for inputs that are no larger than its kernel."""
    for module in model.modules():
        if type(module) is nn.Conv3d and module.groups == 1 and module.padding == (0, 0, 0):
            vars(module)["forward"] = functools.partial(_convolve, module)


def _convolve(module: nn.Conv3d, inputs: Tensor) -> Tensor:
    if inputs.shape[2:] != module.kernel_size:
        return nn.Conv3d.forward(module, inputs)
    return nn.functional.linear(inputs.flatten(1), module.weight.flatten(1), module.bias)[..., None, None, None]
