"""Makes the rotary positions of models such as Qwen-VL, which give each token a time, a height and a width.

The model would make them itself, but on the device, with several reads for each row and each pass. And it knows
nothing of packed documents.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from framework.model.batch import MicroBatch


def rope_index_of(model: nn.Module) -> Callable[..., Any] | None:
    """Returns the model's own method for such positions, if it has one."""
    methods = (getattr(module, "get_rope_index", None) for module in model.modules())
    return next(filter(None, methods), None)


def multimodal_positions(rope_index: Callable[..., Any], batch: MicroBatch) -> Tensor:
    """Returns the `position_ids` of a micro-batch, as 3 x rows x tokens, on the CPU.

    Packed rows get their plain positions in front of those three, by which transformers tells documents apart.
    """
    rows, length = batch.input_ids.shape
    places = torch.arange(length)
    positions = places.expand(3, rows, length)
    if batch.image_inputs:
        taken = inspect.signature(rope_index).parameters
        inputs = {**batch.image_inputs, "attention_mask": batch.mask}
        positions, _ = rope_index(batch.input_ids, **{key: value for key, value in inputs.items() if key in taken})
    if batch.position_ids is None:
        return positions.contiguous()
    document_starts = places - batch.position_ids
    return torch.cat([batch.position_ids[None], positions - positions[0].gather(1, document_starts)])
