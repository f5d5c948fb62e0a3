"""Chooses a classifier's pad token, so that every tool reads its score at the token where it was trained.

Training reads a sequence's last token, as servers such as vLLM do. transformers reads the rightmost token that is not
`pad_token_id`, and takes no batch without one. So the pad token must be one that ends no sequence:

    tokens                  The  end  .  EOS            The  end  .  EOS  PAD  PAD
    pad token is EOS                  ^                           ^
    a pad token of its own               ^                           ^
"""

import copy
import json
import logging
import re
from collections.abc import Collection, Iterator
from typing import Any

import tokenizers

from framework.errors import HeadraceError
from framework.model.hf.classifier import new_head_names
from framework.model.hf.vocabulary.stopping import token_ids

log = logging.getLogger(__name__)

_SPARE = ("pad", "reserved|unused", "unk")  # in the names of added tokens that texts do not end with, best first
_NEW_NAME = "<|pad|>"
_NO_UTF8 = "ÿþýüûúùø÷öõ"  # how byte-level tokenizers spell the bytes 0xFF to 0xF5, which UTF-8 never uses


def set_pad_token(model: Any, tokenizer: Any, last_tokens: Collection[int]) -> Any:
    """Gives the model's config a pad token that is none of `last_tokens`, and returns a tokenizer that pads with it.

    That tokenizer is a copy, and splits text as the given one does. It is None if that is.
    """
    text = model.config.get_text_config()
    before = getattr(text, "pad_token_id", None)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    taken = {*last_tokens, *_with_meaning(model.config), *token_ids(getattr(tokenizer, "eos_token_id", None))}
    candidates = [before, *reversed(range(vocabulary))] if tokenizer is None else _candidates(tokenizer, before)
    free = (token for token in candidates if token is not None and 0 <= token < vocabulary and token not in taken)
    pad = next(free, None)
    if pad is None:
        raise HeadraceError(
            "transformers needs a pad token that ends no row, to find where a score is read, but this model has no "
            "token to spare. Give model.tokenizer one with a pad token of its own."
        )

    if before in last_tokens and not new_head_names(model):
        log.warning(
            "Rows end with the checkpoint's pad token, so transformers has read its scores before that token. From now "
            "on they are read at the last token, where the head may first score worse."
        )
    text.pad_token_id = pad
    if hasattr(model.config, "pad_token_id"):
        model.config.pad_token_id = pad
    padding = None if tokenizer is None else _padding_with(tokenizer, pad)
    if pad != before:
        name = f"{padding.pad_token} (id {pad})" if padding is not None else f"id {pad}"
        log.info("The export pads with %s, which ends no row, so that transformers scores a row's last token.", name)
    return padding


def _with_meaning(config: Any) -> Iterator[int]:
    """Yields the tokens that a config gives a part other than padding, such as the EOS or an image's place."""
    for part in (config, config.get_text_config()):
        for key, value in part.to_dict().items():
            # Some configs name one token as both BOS and padding, which does no harm.
            if key.endswith(("_token_id", "_token_index")) and key not in ("pad_token_id", "bos_token_id"):
                yield from token_ids(value)


def _candidates(tokenizer: Any, configured: int | None) -> Iterator[int | None]:
    """Yields the tokens that could pad with no change to how text is split, best first."""
    added = {token: entry.content for token, entry in sorted(tokenizer.added_tokens_decoder.items())}
    yield tokenizer.pad_token_id
    if configured in added:
        yield configured
    for pattern in _SPARE:
        yield from (token for token, name in added.items() if re.search(pattern, name, re.IGNORECASE))
    yield from _impossible_bytes(tokenizer)
    yield tokenizer.bos_token_id


def _impossible_bytes(tokenizer: Any) -> list[int]:
    """Returns a byte-level tokenizer's tokens that no text gives. GPT-2's, for one, has no other to spare."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None or not isinstance(backend.decoder, tokenizers.decoders.ByteLevel):
        return []
    vocabulary = backend.get_vocab(with_added_tokens=False)
    in_merges = {symbol for name in vocabulary if len(name) > 1 for symbol in name}
    return [vocabulary[symbol] for symbol in _NO_UTF8 if symbol in vocabulary and symbol not in in_merges]


def _padding_with(tokenizer: Any, pad: int) -> Any:
    tokenizer = copy.deepcopy(tokenizer)
    name = tokenizer.convert_ids_to_tokens(pad)
    if pad not in tokenizer.added_tokens_decoder and name in _NO_UTF8:
        # A pad token is looked for in the text, where this byte's symbol is a letter. So it gets another name.
        rules = json.loads(tokenizer.backend_tokenizer.to_str())
        rules["model"]["vocab"][_NEW_NAME] = rules["model"]["vocab"].pop(name)
        tokenizer.backend_tokenizer.model = tokenizers.Tokenizer.from_str(json.dumps(rules)).model
        tokenizer.add_special_tokens({"pad_token": _NEW_NAME})
    else:
        tokenizer.pad_token = name
    # Padding on the left would shift the positions, since a classifier counts them from the start of the batch.
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    return tokenizer
