"""Warns of target tokens that a model cannot learn to give, since their rows of its output layer are frozen and blank.

Pretraining pushes the rows of all tokens that it never sees the same way, so they end up alike, and no hidden state can
make one of them likelier than the others. Rows that were added afterwards are zero, the mean, or as they were drawn.
"""

import logging
import math
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from framework.model.hf.origin import Origin
from framework.model.hf.vocabulary.added_tokens import as_key, token_id

log = logging.getLogger(__name__)

_COLUMNS = 128  # of each row. So many tell rows apart, and take 77 MB for 150,000 tokens
# Distances, as shares of a typical row's from the mean row. SmolLM2-135M's <|im_end|> is 0.02 from its nearest row,
# and 0.2 in the Instruct model, which has learned it. Common words are 0.3 or more apart, in GPT-2 too.
_ALIKE = 0.07
_FAINT = 0.2  # as a share of a typical row's norm
_HASHES, _BITS = 8, 32
_SHOWN = 5
_LISTED = 16  # at most, in a remedy


def warn_of_untrained_tokens(
    origin: Origin, labels: Iterable[np.ndarray], stop_tokens: Sequence[int], tokenizer: Any
) -> None:
    """Warns if a stop token or a target has a row in the output layer that is frozen and looks untrained.

    `labels` are those of the training rows. Nothing is read unless the output layer is pretrained and frozen.
    """
    head = origin.model.get_output_embeddings()
    weight = getattr(head, "weight", None)
    if not origin.config.pretrained or weight is None or weight.requires_grad:
        return
    name = next(name for name, parameter in origin.model.named_parameters() if parameter is weight)
    untrained = untrained_in(origin, name)
    if hasattr(head, "lora_token_rows") and head.lora_token_rows.requires_grad:
        untrained[head.lora_token_ids.tolist()] = False
    if not untrained.any():
        return
    is_target = np.zeros(len(untrained), bool)
    for row in labels:
        is_target[row[(row >= 0) & (row < len(is_target))]] = True
    tokens = [token for token in stop_tokens if untrained[token]]
    stops = bool(tokens)
    tokens += [token for token in np.flatnonzero(untrained & is_target).tolist() if token not in stop_tokens]
    if not tokens:
        return
    remedies = [_training_them(origin, name, tokens, tokenizer)]
    remedies.append("start from a model that knows these tokens, such as an instruct model")
    eos = getattr(tokenizer, "eos_token_id", None)
    if stops and eos is not None and eos < len(untrained) and not untrained[eos]:
        remedies.append(f"give data.chat_template=plain, which ends replies with {tokenizer.eos_token}")
    log.warning(
        "The model cannot learn to give %s: in the frozen %s, the row of each looks untrained.%s %s.",
        _named(tokens, tokenizer),
        name,
        " So its replies will not stop." if stops else "",
        ", or ".join(remedies),
    )


def untrained_in(origin: Origin, table: str) -> np.ndarray:
    """Marks the rows of a pretrained embedding or output layer that look untrained. It reads a part of each."""
    deviation = getattr(origin.base.config.get_text_config(), "initializer_range", None) or 0.02
    return untrained_rows(origin.first_columns(table, _COLUMNS), deviation).numpy()


def untrained_rows(table: Tensor, deviation: float) -> Tensor:
    """Marks the rows that are like another row or the mean, near zero, or as drawn with the standard `deviation`."""
    width = table.shape[1]
    mean = table.mean(0)
    norms = table.norm(dim=1)
    typical_norm = norms.median()
    faint = norms <= _FAINT * typical_norm

    # A drawn row has a known norm, and no part of what trained rows share. That shows only if those have grown.
    drawn_norm = deviation * math.sqrt(width)
    slack = 4 / math.sqrt(width)
    has_drawn_norm = (norms - drawn_norm).abs() <= slack * drawn_norm / math.sqrt(2)
    is_unaligned = (table @ mean).abs() <= slack * norms * mean.norm()
    drawn = has_drawn_norm & is_unaligned & (norms < 0.6 * typical_norm) & (typical_norm > 1.5 * drawn_norm)

    # Each column gets the same spread, so that a few large ones do not hide the differences in the rest.
    scaled = (table - mean).div_(table.std(0).clamp_min(1e-12))
    offsets = scaled.norm(dim=1)
    radius = _ALIKE * offsets.median().item()
    return faint | drawn | (offsets <= radius) | _has_neighbour(scaled, radius)


def _has_neighbour(table: Tensor, radius: float) -> Tensor:
    """Marks the rows that have another within `radius`, by locality-sensitive hashing.

    Comparing all pairs would take minutes. Close rows nearly always fall on the same side of a few random cuts, so
    sorting by those sides brings them together, and only rows that are then adjacent are compared.
    """
    count, width = table.shape
    generator = torch.Generator().manual_seed(0)
    found = torch.zeros(count, dtype=torch.bool)
    for _ in range(_HASHES):
        columns = torch.randint(width, (_BITS,), generator=generator)
        cuts = table[torch.randint(count, (_BITS,), generator=generator), columns]
        sides = table[:, columns] > cuts
        hashes, order = (sides * 2 ** torch.arange(_BITS)).sum(1).sort()
        pairs = order.unfold(0, 2, 1)[hashes[1:] == hashes[:-1]]
        for chunk in pairs.split(8192):
            distances = (table[chunk[:, 0]] - table[chunk[:, 1]]).norm(dim=1)
            found[chunk[distances <= radius]] = True
    return found


def _training_them(origin: Origin, table: str, tokens: Sequence[int], tokenizer: Any) -> str:
    """Says which key makes these tokens' rows train, in a form that can be pasted into a shell."""
    rows = getattr(origin.model.get_output_embeddings(), "lora_token_rows", None)
    if not origin.adapter or (rows is not None and not rows.requires_grad):
        return f"Take {table} out of train.freeze"
    known = [token for token in tokens[:_LISTED] if tokenizer is not None and token < len(tokenizer)]
    texts = [
        text for token in known if _is_plain(text := tokenizer.decode([token])) and token_id(tokenizer, text) == token
    ]
    if len(texts) < len(tokens):
        key = shlex.quote(f"lora.train=[{','.join([*origin.adapter.config.train, table.split('.')[-2]])}]")
    else:
        key = as_key([*origin.config.add_tokens, *texts])
    return f"Train their rows with {key}"


def _is_plain(text: str) -> bool:
    """Whether the text means itself between double quotes on the command line."""
    return text.isprintable() and "\\" not in text and "${" not in text


def _named(tokens: Sequence[int], tokenizer: Any) -> str:
    def name(token: int) -> str:
        is_known = tokenizer is not None and token < len(tokenizer)
        return f"{tokenizer.decode([token])!r} ({token})" if is_known else f"token {token}"

    rest = f" and {len(tokens) - _SHOWN:,} more" if len(tokens) > _SHOWN else ""
    return ", ".join(map(name, tokens[:_SHOWN])) + rest
