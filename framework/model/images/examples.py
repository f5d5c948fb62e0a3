"""Makes larger micro-batches with images out of a real one, for trials and for profiling."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from framework.model.batch import MicroBatch


def packed_twice(row: MicroBatch, before: Sequence[int]) -> MicroBatch:
    """Returns a packed row of a document of the tokens `before`, and then two copies of this one."""

    def twice(value: Tensor) -> Tensor:
        return torch.cat([value.new_zeros(1, len(before), *value.shape[2:]), value, value], 1)

    images = {
        key: twice(value) if _follows_tokens(key, value, row) else torch.cat([value, value])
        for key, value in (row.image_inputs or {}).items()
    }
    ids, positions = twice(row.input_ids), twice(torch.arange(row.input_ids.shape[1])[None])
    ids[0, : len(before)], positions[0, : len(before)] = torch.tensor(before), torch.arange(len(before))
    return MicroBatch(ids, ids, position_ids=positions, image_inputs=images)


def copies_within(rows: int, real: MicroBatch) -> int:
    """Counts the copies of a micro-batch that make at most so many rows. There is always one."""
    return max(rows // real.size, 1)


def with_images_of(real: MicroBatch, text: MicroBatch) -> MicroBatch:
    """Puts the rows of `real` over the start of those of `text`, as many times as they fit."""
    copies = copies_within(text.size, real)
    rows, length = max(text.size, real.size), text.input_ids.shape[1]
    again = torch.arange(rows) % text.size

    def over(background: Tensor, value: Tensor) -> Tensor:
        background[: copies * real.size, : value.shape[1]] = torch.cat([value] * copies)
        return background

    images = {}
    for key, value in (real.image_inputs or {}).items():
        if _follows_tokens(key, value, real):
            images[key] = over(value.new_zeros(rows, length, *value.shape[2:]), value)
        else:
            images[key] = torch.cat([value] * copies)
    # Among the made-up tokens there must be none that stands for an image.
    made_up = text.input_ids[again].masked_fill(torch.isin(text.input_ids[again], real.input_ids), 0)
    positions = None if text.position_ids is None else text.position_ids[again]
    ids = over(made_up, real.input_ids)
    return replace(text, input_ids=ids, labels=text.labels[again], position_ids=positions, image_inputs=images)


def is_pixels(key: str, value: Tensor) -> bool:
    """Whether an input holds the images themselves, and not their sizes or places."""
    return key.startswith("pixel_") or value.is_floating_point()


def _follows_tokens(key: str, value: Tensor, batch: MicroBatch) -> bool:
    """Whether an input has an entry for each token. The shape of one for each patch may be the same by chance."""
    return value.shape[:2] == batch.input_ids.shape and not key.startswith(("pixel_", "image_"))
