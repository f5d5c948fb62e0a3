"""Makes an export stop where the model has learned to, whichever of its files a tool reads.

transformers and vLLM read the list in generation_config.json. vLLM also reads the tokenizer's `eos_token`, and
llama.cpp's converter reads only that, or failing it config.json.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from framework.model.hf.vocabulary.tokenizer import replace_eos_on_export

_REPLY = "Qreply"
_CHAT = [{"role": "user", "content": "Qmessage"}, {"role": "assistant", "content": _REPLY}]


def token_ids(value: int | Sequence[int] | None) -> list[int]:
    """Lists an `eos_token_id`, which may be none, one or several."""
    if value is None:
        return []
    return [value] if isinstance(value, int) else list(value)


def add_stop_tokens(model: Any, tokenizer: Any, learned: Sequence[int]) -> None:
    """Notes the `learned` stop tokens in the generation config and the tokenizer, for the export.

    The model's config stays as it is, since a resumed run is compared by it.
    """
    # Without replies, it is the tokenizer's EOS that ends each text, and the model's settings may name another.
    ends = learned or token_ids(getattr(tokenizer, "eos_token_id", None))
    if model.can_generate():
        known = token_ids(model.generation_config.eos_token_id)
        if added := [token for token in ends if token not in known]:
            model.generation_config.eos_token_id = [*known, *added]
    if tokenizer is None or not learned:
        return
    if tokenizer.eos_token_id in learned:
        replace_eos_on_export(tokenizer, tokenizer.eos_token)
        return
    # An ordinary token would become special as the EOS, and text would then be split differently.
    marks = [token for token in learned if token in tokenizer.added_tokens_decoder]
    if marks:
        replace_eos_on_export(tokenizer, tokenizer.convert_ids_to_tokens(_end_of_reply(tokenizer, marks)))


def _end_of_reply(tokenizer: Any, marks: Sequence[int]) -> int:
    """Picks the mark that ends a reply in words. The others end calls of tools."""
    # In some templates it is the next turn's first token that ends a reply.
    for chat in (_CHAT, [*_CHAT, _CHAT[0]]):
        with contextlib.suppress(Exception):  # a template is code, and may refuse so plain a chat
            after = tokenizer.apply_chat_template(chat, tokenize=False).partition(_REPLY)[2]
            for token in tokenizer.encode(after, add_special_tokens=False):
                if token in marks:
                    return token
    return marks[0]
