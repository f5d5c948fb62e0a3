"""The compiled ops, host memory, and the one seam between CUDA and the CPU."""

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
    """A tensor that kernels read in place from host memory, or the module with all its tensors made so."""
    return modules.cuda_host(target) if isinstance(target, nn.Module) else handoff.cuda_host(target)
