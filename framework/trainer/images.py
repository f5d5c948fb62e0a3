"""Cuts the batches of a vision-language model, whose processor lists images or patches and not rows.

The image tokens show which row each image belongs to, since the images come in the order of their tokens.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from framework.errors import HeadraceError, require
from framework.model.batch import MicroBatch
from framework.model.module import ModuleBatch
from framework.trainer.batches import TokenDealer, is_tokens

PIXELS, _GRID = "pixel_values", "image_grid_thw"
_OF_TOKENS = ("token_type_ids", "mm_token_type_ids")
_OF_IMAGES = (PIXELS, _GRID, "image_sizes", "image_position_ids")
_AROUND = 4  # tokens on each side of the images, in the row that trials run on


def image_token_of(model: Any, example: ModuleBatch) -> int | None:
    """Returns the model's image token if the example is tokens with such images, and each image's row can be told."""
    token = getattr(model.config, "image_token_id", None)
    if example.by_rows or token is None or PIXELS not in example.kwargs or not is_tokens(without_images(example)):
        return None
    try:
        _images_by_row(example, token)
    except HeadraceError:
        return None
    return token


def without_images(rows: ModuleBatch) -> ModuleBatch:
    """Returns the batch without what a processor adds for images."""
    kwargs = {key: value for key, value in rows.kwargs.items() if key not in _OF_TOKENS + _OF_IMAGES}
    return replace(rows, kwargs=kwargs).checked()


def heaviest_row(rows: ModuleBatch, image_token: int) -> MicroBatch | None:
    """Returns the row with the most pixels, which memory is planned for, or None if there is no image."""
    return max(_rows_with_images(rows, image_token), key=pixels_in, default=None)


def trial_row(rows: ModuleBatch, image_token: int) -> MicroBatch:
    """Returns the row with the fewest pixels, and little of its text."""
    row = min(_rows_with_images(rows, image_token), key=pixels_in)
    places = (row.input_ids[0] == image_token).nonzero().flatten().tolist()
    part = slice(max(places[0] - _AROUND, 0), places[-1] + 1 + _AROUND)
    images = {key: value[:, part] if key in _OF_TOKENS else value for key, value in (row.image_inputs or {}).items()}
    return MicroBatch(row.input_ids[:, part], row.input_ids[:, part], image_inputs=images)


def pixels_in(batch: MicroBatch | None) -> int:
    return batch.image_inputs[PIXELS].numel() if batch and batch.image_inputs else 0


@dataclass(frozen=True)
class ImageDealer(TokenDealer):
    """Cuts a batch as `TokenDealer` does, and gives each micro-batch the images of its rows."""

    image_token: int

    def __call__(self, rows: ModuleBatch) -> list[MicroBatch]:
        batches, by_row = super().__call__(without_images(rows)), _images_by_row(rows, self.image_token)
        return [_with_images(batch, by_row[at * self.size :][: self.size]) for at, batch in enumerate(batches)]

    def _words(self, ids: Tensor) -> Tensor:
        return ids.masked_fill(ids == self.image_token, 0).flatten()


def _with_images(batch: MicroBatch, own: list[dict[str, Tensor]]) -> MicroBatch:
    if not any(len(row.get(PIXELS, ())) for row in own):
        return batch
    images = {key: torch.cat([row[key] for row in own]) for key in own[0]}
    for key in images.keys() & _OF_TOKENS:
        images[key] = pad(images[key], (0, batch.input_ids.shape[1] - images[key].shape[1]))
    return replace(batch, image_inputs=images)


def _rows_with_images(rows: ModuleBatch, image_token: int) -> list[MicroBatch]:
    pairs = zip(rows.kwargs["input_ids"].cpu().split(1), _images_by_row(rows, image_token), strict=True)
    return [MicroBatch(ids, ids, image_inputs=images) for ids, images in pairs if len(images.get(PIXELS, ()))]


def _images_by_row(rows: ModuleBatch, image_token: int) -> list[dict[str, Tensor]]:
    """Returns each row's part of the inputs for images."""
    ids = rows.kwargs["input_ids"].cpu()
    if rows.kwargs.get(PIXELS) is None:
        return [{} for _ in ids]
    inputs = {key: value for key, value in rows.kwargs.items() if key in _OF_TOKENS + _OF_IMAGES}
    require(all(isinstance(value, Tensor) for value in inputs.values()), f"{', '.join(inputs)} must be tensors")
    counts = _counts_by_row(ids == image_token, inputs)
    parts = {}
    for key, value in inputs.items():
        sizes = [1] * len(ids) if key in _OF_TOKENS else counts
        if key == PIXELS and _GRID in inputs:  # it lists patches
            sizes = [int(grids.prod(1).sum()) for grids in inputs[_GRID].split(counts)]
        require(len(value) == sum(sizes), f"A batch's {key} has {len(value)} entries, but its rows need {sum(sizes)}")
        parts[key] = value.cpu().split(sizes)
    return [{key: each[row] for key, each in parts.items()} for row in range(len(ids))]


def _counts_by_row(is_image: Tensor, inputs: dict[str, Tensor]) -> list[int]:
    """Counts each row's images: by its runs of image tokens, or else by their number, if all images have as many."""
    images = len(inputs.get(_GRID, inputs[PIXELS]))
    runs, tokens = (is_image & ~pad(is_image, (1, 0))[:, :-1]).sum(1), is_image.sum(1)
    if runs.sum() == images:
        return runs.tolist()
    each = int(tokens.sum()) // max(images, 1)
    are_alike = inputs.keys() & _OF_IMAGES == {PIXELS} and each and each * images == tokens.sum()
    require(
        are_alike and not (tokens % each).any(),
        f"A batch has {images} images, but its input_ids have {int(runs.sum())} runs of image tokens. Was a row cut?",
    )
    return (tokens // each).tolist()
