"""Cuts a user's batches into micro-batches."""

import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from framework.errors import HeadraceError, require
from framework.model.batch import IGNORE, MicroBatch
from framework.model.module import ModuleBatch
from framework.ops.torch_private import tree_leaves, tree_map_only
from framework.sizes import round_up

LABELS, USE_CACHE = "labels", "use_cache"
TOKEN_KEYS = {"input_ids", "attention_mask", LABELS}

Count = Callable[[Any], float]  # of the labels


def rows_of(batch: Any) -> ModuleBatch:
    """Reads a user's batch: a dict of keyword inputs with the labels among them, or inputs and then labels."""
    if isinstance(batch, Mapping):
        rows = ModuleBatch((), {key: value for key, value in batch.items() if key != LABELS}, batch.get(LABELS))
    else:
        require(
            isinstance(batch, tuple | list) and len(batch) > 1,
            f"A batch must be a dict, or a tuple of inputs and then labels. This one is a {type(batch).__name__}.",
        )
        *args, labels = batch
        named = len(args) == 1 and isinstance(args[0], Mapping)
        rows = ModuleBatch((), dict(args[0]), labels) if named else ModuleBatch(tuple(args), {}, labels)
    # Sorted, so that tensors compare with the example's whatever the order of the keys.
    rows = replace(rows, kwargs=dict(sorted(rows.kwargs.items()))).mapped(Tensor.detach).checked()
    has_rows = any(tensor.ndim for tensor in rows.tensors) and rows.size
    require(has_rows, f"A batch's tensors must begin with its rows, but are {_shapes(rows)}")
    return rows


def require_by_rows(rows: ModuleBatch) -> None:
    require(rows.by_rows, f"A batch's tensors must all begin with its rows, but are {_shapes(rows)}")


@contextlib.contextmanager
def suspecting_rows(example: ModuleBatch) -> Iterator[None]:
    """Adds the example's shapes to a refusal if their first dimensions differ, which few models allow."""
    try:
        yield
    except HeadraceError as refusal:
        if example.by_rows:
            raise
        hint = f"Not all of the example's tensors begin with its rows: they are {_shapes(example)}"
        raise HeadraceError(f"{str(refusal).removesuffix('.')}. {hint}") from refusal


def uncut_parts(rows: ModuleBatch) -> list[str]:
    """Names the type of each part of a batch that may have a value for each row, but is no tensor."""
    parts = tree_leaves((rows.args, rows.kwargs, rows.labels), is_leaf=_is_list_of_values)
    return [type(part).__name__ for part in parts if isinstance(part, list | np.ndarray)]


def digest(tensors: Iterable[Tensor]) -> int:
    """Returns a CRC-32 of the tensors' bytes, by which ranks check that they have the same values."""
    value = 0
    for tensor in tensors:
        value = zlib.crc32(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data, value)
    return value


@dataclass(frozen=True)
class ModuleDealer:
    """Cuts a batch for any module into micro-batches of `size` rows."""

    size: int
    count: Count | None
    extra: Mapping[str, Any]  # keyword inputs that every call gets, whatever the batch says
    own_loss: bool  # whether the model takes the labels itself
    by_rows: bool = True  # as in the example. If not, a batch is never cut, even where its sizes agree by chance

    def __call__(self, rows: ModuleBatch) -> list[ModuleBatch]:
        if not self.by_rows:
            return [self.ready(replace(rows, by_rows=False))]
        require_by_rows(rows)
        uncut = uncut_parts(rows)
        require(
            not uncut or rows.size <= self.size,
            f"A batch's {''.join(uncut[:1])} must be a tensor, to be cut by rows",
        )
        return [self.ready(rows.taken(slice(at, at + self.size))) for at in range(0, rows.size, self.size)]

    def ready(self, rows: ModuleBatch) -> ModuleBatch:
        """Gives a micro-batch its keyword inputs, and the number of terms that its loss is the mean of."""
        labels = {LABELS: rows.labels} if self.own_loss and rows.labels is not None else {}
        return replace(rows, kwargs={**rows.kwargs, **self.extra, **labels}, targets=self._targets(rows))

    def _targets(self, rows: ModuleBatch) -> float:
        labels = rows.labels
        if self.count:
            return float(self.count(tree_map_only(Tensor, Tensor.cpu, labels)))
        if isinstance(labels, Tensor) and labels.dtype in (torch.int32, torch.int64):
            return int((labels != IGNORE).sum())
        return rows.size


@dataclass(frozen=True)
class TokenDealer:
    """Checks a batch of tokens for a causal language model, pads it, and cuts it into micro-batches of `size` rows."""

    size: int
    length: int  # that memory is planned for
    multiple: int  # lengths are padded to one, so that compiled kernels see few shapes
    vocabulary: int

    def __call__(self, rows: ModuleBatch) -> list[MicroBatch]:
        require(is_tokens(rows), f"As the example, a batch must be a dict of {', '.join(sorted(TOKEN_KEYS))}")
        require_by_rows(rows)
        ids, labels = rows.kwargs["input_ids"].cpu(), rows.labels.cpu()
        mask = rows.kwargs.get("attention_mask", torch.ones_like(ids)).cpu()
        require(ids.shape == labels.shape == mask.shape, "input_ids, labels and attention_mask must have one shape")
        known = torch.cat([self._words(ids), labels[labels != IGNORE]])
        require(0 <= known.min() <= known.max() < self.vocabulary, f"Token ids must be from 0 to {self.vocabulary - 1}")
        length = min(round_up(ids.shape[1], self.multiple), max(self.length, ids.shape[1]))
        padding = 0, length - ids.shape[1]
        padded = pad(ids, padding), pad(labels, padding, value=IGNORE), pad(mask, padding).bool()
        splits = [tensor.split(self.size) for tensor in padded]
        return [_micro_batch(*parts) for parts in zip(*splits, strict=True)]

    def _words(self, ids: Tensor) -> Tensor:
        """Returns the tokens that must lie in the vocabulary."""
        return ids.flatten()


def is_tokens(rows: ModuleBatch) -> bool:
    """Whether a batch has `input_ids` and labels, and nothing else but an attention mask."""
    ids = rows.kwargs.get("input_ids")
    known = not rows.args and rows.kwargs.keys() - {USE_CACHE} <= TOKEN_KEYS
    return known and isinstance(ids, Tensor) and ids.ndim == 2 and isinstance(rows.labels, Tensor)


def _micro_batch(ids: Tensor, labels: Tensor, real: Tensor) -> MicroBatch:
    # Padding needs no mask if it comes last, and predicts nothing.
    next_matters = real[:, 1:] | (labels[:, 1:] != IGNORE)
    needs_mask = (~real[:, :-1] & next_matters).any()
    return MicroBatch(ids, labels, real, mask=real.long() if needs_mask else None)


def _shapes(rows: ModuleBatch) -> list[list[int]]:
    return [list(tensor.shape) for tensor in rows.tensors]


def _is_list_of_values(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, int | float | str) for item in value)
