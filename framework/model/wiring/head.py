"""Joins the values that a language model's head reads into one tensor of rows x tokens x features, and splits it.

Objectives can then pick tokens from it, whatever the model's own layout is.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from framework.model.tracing.structure import Boundary


def joined_boundary(parts: Sequence[Boundary]) -> Boundary:
    """Returns the features and the dtype that `join` gives."""
    if len(parts) == 1:
        return Boundary(parts[0].features, parts[0].dtype)
    dtype = functools.reduce(torch.promote_types, [part.dtype for part in parts])
    return Boundary((sum(math.prod(part.features) for part in parts),), dtype)


def tokens_first(value: Tensor, axis: int) -> Tensor:
    """Moves the rows and the tokens from `axis` to the front."""
    return value.movedim((axis, axis + 1), (0, 1))


def tokens_at(value: Tensor, axis: int) -> Tensor:
    """Undoes `tokens_first`."""
    return value.movedim((0, 1), (axis, axis + 1))


def join(parts: Sequence[Boundary], *values: Tensor) -> Tensor:
    moved = [tokens_first(value, part.axis) for part, value in zip(parts, values, strict=True)]
    if len(moved) == 1:
        return moved[0]
    return torch.cat([value.unsqueeze(-1).flatten(2) for value in moved], -1)


def split(parts: Mapping[str, Boundary], joined: Tensor) -> dict[str, Tensor]:
    """Undoes `join`. The results are copies, since a head may overwrite its input."""
    pieces: Sequence[Tensor] = [joined]
    if len(parts) > 1:
        pieces = joined.split([math.prod(part.features) for part in parts.values()], -1)
    values = {}
    for (name, part), piece in zip(parts.items(), pieces, strict=True):
        value = tokens_at(piece.reshape(*joined.shape[:2], *part.features), part.axis)
        values[name] = value.to(part.dtype, copy=True, memory_format=torch.contiguous_format)
    return values
