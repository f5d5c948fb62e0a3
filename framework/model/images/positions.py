"""Makes the rotary positions of models such as Qwen-VL, which give each token a time, a height and a width.

The model would make them itself, but on the device, with several reads for each row and each pass. And it knows
nothing of packed documents.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from framework.model.batch import MicroBatch


def has_rope_index(model: Any) -> bool:
    """Whether the model has transformers' method for such positions."""
    return hasattr(model.base_model, "get_rope_index")


def multimodal_positions(model: Any, batch: MicroBatch) -> Tensor:
    """Returns the `position_ids` of a micro-batch, as 3 x rows x tokens, on the CPU.

    Packed rows get their plain positions in front of those three, by which transformers tells documents apart.
    """
    rows, length = batch.input_ids.shape
    places = torch.arange(length)
    positions = places.expand(3, rows, length)
    if batch.image_inputs:
        method = model.base_model.get_rope_index
        taken = inspect.signature(method).parameters
        inputs = {**batch.image_inputs, "attention_mask": batch.mask}
        positions, _ = method(batch.input_ids, **{key: value for key, value in inputs.items() if key in taken})
    if batch.position_ids is None:
        return positions.contiguous()
    document_starts = places - batch.position_ids
    return torch.cat([batch.position_ids[None], positions - positions[0].gather(1, document_starts)])
