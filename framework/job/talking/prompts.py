"""Turns a conversation into the tokens of a prompt, as training would have them, and new tokens into text."""

from collections.abc import Sequence
from typing import Any

from framework.data.chat.messages import Message
from framework.data.chat.template import ChatTemplate
from framework.data.sequences import opening_of
from framework.errors import HeadraceError, require
from framework.model.hf.vocabulary.stopping import token_ids

_MOST_CHARACTERS = 1 << 22


class Prompter:
    """Writes prompts for one model, through its chat template or as plain text that it continues."""

    def __init__(self, model: Any, tokenizer: Any, as_chat: bool, learned_stops: Sequence[int] = ()) -> None:
        self.as_chat = as_chat
        self.generation_config = model.generation_config
        self.stop_tokens = {*token_ids(model.generation_config.eos_token_id), *learned_stops}
        self.stop_tokens = self.stop_tokens or set(token_ids(tokenizer.eos_token_id))
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer) if as_chat else None
        self._vocabulary = model.get_input_embeddings().weight.shape[0]

    def tokens(self, messages: list[Message]) -> list[int]:
        """Returns the tokens that the model goes on from. Without a template, those are the last message's."""
        text = self._template.render(messages, prompt=True) if self._template else messages[-1]["content"]
        require(len(text) <= _MOST_CHARACTERS, f"it has more than {_MOST_CHARACTERS:,} characters")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise HeadraceError("it holds bytes that are not UTF-8, or half of a surrogate pair") from None
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        require(ids, "it has no tokens")
        opening = [] if self._template else opening_of(self._tokenizer)
        ids = ids if ids[:1] == opening else opening + ids
        require(
            max(ids) < self._vocabulary, f"it holds token {max(ids)}, but the model has {self._vocabulary:,} tokens"
        )
        return ids

    def has_stopped(self, added: Sequence[int]) -> bool:
        return bool(added) and added[-1] in self.stop_tokens

    def text(self, prompt: Sequence[int], added: Sequence[int]) -> str:
        """Returns the text of the tokens that were added to a prompt, without the stop token."""
        words = added[:-1] if self.has_stopped(added) else added
        if self.as_chat:
            return self._decoded(words)
        # Some tokenizers drop the space before the first word of a text, and here it is the continuation's.
        before, whole = self._decoded(prompt), self._decoded([*prompt, *words])
        return whole.removeprefix(before) if whole.startswith(before) else self._decoded(words)

    def _decoded(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)
