"""Joins prompts to other rows' replies. KTO estimates from those how far the model has moved from its reference."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from framework.model.batch import IGNORE, Limits, MicroBatch, Sequences
from framework.sizes import round_up

Tokens = tuple[Tensor, Tensor]  # a sequence's ids and labels


def partner_of(number: int, count: int, batch_size: int) -> int:
    """Returns the row whose reply this one takes: the one before it, going round within each `batch_size` rows.

    A row that would be alone there takes a neighbour's all the same, since its own would tell nothing.
    """
    window = max(batch_size, 2)
    last = min(number - number % window + window, count) - 1
    return last if number % window == 0 and last > number else (number - 1) % count


def joined(prompted: Tokens, replying: Tokens, length: int) -> Tokens:
    """Returns the first sequence up to its first target, and then the second from its own, cut to `length`."""
    end, start = (1 + int((labels[1:] != IGNORE).int().argmax()) for _, labels in (prompted, replying))
    ids, labels = (
        torch.cat([ours[:end], theirs[start:]])[:length] for ours, theirs in zip(prompted, replying, strict=True)
    )
    return ids, labels


def in_micro_batches(rows: Sequence[Tokens], limits: Limits, multiple: int) -> list[MicroBatch]:
    """Pads the sequences into micro-batches within the limits, with one in each row, and numbers them."""
    batches = []
    for at in range(0, len(rows), limits.rows):
        ids, labels = zip(*rows[at : at + limits.rows], strict=True)
        length = min(round_up(max(map(len, ids)), multiple), limits.length)
        of_token = _padded([torch.full_like(row, index) for index, row in enumerate(ids)], length, -1)
        sequences = Sequences(of_token, at + torch.arange(len(ids)))
        padded = _padded(ids, length, 0), _padded(labels, length, IGNORE)
        batches.append(MicroBatch(*padded, real=of_token >= 0, sequences=sequences))
    return batches


def _padded(rows: Sequence[Tensor], length: int, value: int) -> Tensor:
    stacked = pad_sequence(list(rows), batch_first=True, padding_value=value)
    return torch.nn.functional.pad(stacked, (0, length - stacked.shape[1]), value=value)
