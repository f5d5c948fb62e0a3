"""The low-level operations: handing weights to the GPU, pinned host memory and the AdamW kernels.

What differs between CUDA and the CPU is kept here too, so that the packages above run the same code on both.
"""

from typing import overload

from torch import Tensor, nn

from framework.ops import handoff, modules
from framework.ops.adamw import adamw_, instruction_sets
from framework.ops.handoff import clear_, fail_, is_cuda_host, record_tensor, record_tensors, sync_device_, sync_tensor_
from framework.ops.host import can_pin, pinned_copy, pinned_empty
from framework.ops.library import load
from framework.ops.modules import clear, pin_memory, synchronize, to_and_record

__all__ = [
    "adamw_",
    "can_pin",
    "clear",
    "clear_",
    "cuda_host",
    "fail_",
    "instruction_sets",
    "is_cuda_host",
    "load",
    "pin_memory",
    "pinned_copy",
    "pinned_empty",
    "record_tensor",
    "record_tensors",
    "sync_device_",
    "sync_tensor_",
    "synchronize",
    "to_and_record",
]


@overload
def cuda_host(target: Tensor) -> Tensor: ...
@overload
def cuda_host(target: modules.Module) -> modules.Module: ...
def cuda_host(target: Tensor | nn.Module) -> Tensor | nn.Module:
    """Lets GPU kernels read a tensor, or all of a module's tensors, in place from host memory."""
    return modules.cuda_host(target) if isinstance(target, nn.Module) else handoff.cuda_host(target)
