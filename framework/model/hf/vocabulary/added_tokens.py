"""Adds tokens to a tokenizer, and gives them rows in the model's embedding and output layer."""

import contextlib
import json
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tokenizers
import torch
from torch import Tensor

from framework.errors import require

_ROWS_AT_ONCE = 4096
_MARK = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # what llama.cpp takes for a control token, too
_CHAT = [{"role": role, "content": "Q"} for role in ("system", "user", "assistant", "user")]


@dataclass(frozen=True)
class AddedTokens:
    """How a model's tables differ from its checkpoint's. Checkpoints store it under these field names."""

    trained: list[int] = field(default_factory=list)  # the tokens whose rows train under LoRA too
    spare: dict[str, list[int]] = field(default_factory=dict)  # each table's unused rows that new tokens have taken
    stored_rows: dict[str, int] = field(default_factory=dict)  # how many the checkpoint has, of tensors that have grown

    def first_value(self, name: str, stored: Tensor, shape: Sequence[int]) -> Tensor:
        """Returns a checkpoint's tensor with as many rows as `shape`. New tokens' are the mean of the stored ones."""
        if name not in self.spare and name not in self.stored_rows:
            return stored
        mean = _mean_row(stored)
        value = torch.cat([stored, mean.expand(shape[0] - len(stored), *mean.shape)])
        value[self.spare.get(name, [])] = mean
        return value


def as_key(tokens: Sequence[str]) -> str:
    """Spells `model.add_tokens` with these tokens, quoted for a shell."""
    return shlex.quote(f"model.add_tokens={json.dumps(tokens, ensure_ascii=False, separators=(',', ':'))}")


def token_id(tokenizer: Any, token: str) -> int | None:
    """Returns the id that the tokenizer gives this text, or None if it has no single token for it."""
    if token in (added := tokenizer.get_added_vocab()):
        return added[token]
    ids = tokenizer.encode(token, add_special_tokens=False)
    return ids[0] if len(ids) == 1 and tokenizer.decode(ids) == token else None


def add_tokens(tokenizer: Any, tokens: Sequence[str], special: Collection[str]) -> list[int]:
    """Adds those of the tokens that the tokenizer lacks, and returns the ids of all.

    One that is in `special`, or has the form <|name|>, is left out of decoded answers.
    """
    ids = []
    for token in tokens:
        if token_id(tokenizer, token) is None:
            is_special = token in special or bool(_MARK.fullmatch(token))
            tokenizer.add_tokens([tokenizers.AddedToken(token, normalized=False, special=is_special)], is_special)
        number = token_id(tokenizer, token)
        decoded = "" if number is None else tokenizer.decode([number])
        require(
            number is not None and decoded.strip() == token.strip(),
            f"model.add_tokens has {token!r}, but this tokenizer would decode such a token as {decoded!r}",
        )
        ids.append(number or 0)
    return ids


def marks_in_template(lender: Any) -> list[str]:
    """Returns the special tokens that a tokenizer's chat template spells out, in the order of their ids.

    Its `bos_token` and `eos_token` variables do not count, since a tokenizer that borrows it fills in its own.
    """
    template = lender.chat_template
    texts = list(template.values()) if isinstance(template, dict) else [template]
    # Some templates put a token together from the role's name.
    for chat in (_CHAT, _CHAT[1:]):
        with contextlib.suppress(Exception):  # a template is code, and may refuse so plain a chat
            texts.append(lender.apply_chat_template(chat, tokenize=False, bos_token="", eos_token=""))
    marks = [token.content for _, token in sorted(lender.added_tokens_decoder.items()) if token.special]
    return [mark for mark in marks if mark.strip() and any(mark in text for text in texts)]


def _mean_row(table: Tensor) -> Tensor:
    """Sums in numpy, whose order does not depend on the number of threads, so that all ranks get the same bits."""
    total = sum(np.add.reduce(part.double().numpy()) for part in table.split(_ROWS_AT_ONCE))
    return torch.tensor(total / len(table)).to(table.dtype)
