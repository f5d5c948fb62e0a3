"""Renders a conversation with the model's own template, and finds the replies in it.

Stock templates do not mark replies, and some render a turn differently once another follows it. So each reply is
swapped for a marker, and lies where that rendering differs from the true one.
"""

import os.path
import re
from typing import Any

from framework.errors import HeadraceError, first_line, require

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MARKER = "\ue000marker\ue001"


class ChatEncoder:
    def __init__(self, tokenizer: Any) -> None:
        require(
            tokenizer.chat_template, "the tokenizer has no chat template. Use a chat model, or its model.tokenizer."
        )
        require(tokenizer.is_fast, "chats need a tokenizer that gives offsets (a tokenizer.json)")
        self._tokenizer = tokenizer
        self._end_of_turn = self._find_end_of_turn()

    def __call__(self, conversation: Any, tools: Any = None) -> tuple[list[int], list[bool]]:
        """The template's own token ids, and which of them belong to a reply or end one."""
        require(isinstance(conversation, list) and conversation, "messages must be a list that is not empty")
        messages = [_checked(message) for message in conversation]
        text = self._render(messages, tools)
        if any(message.get("tool_calls") for message in messages):
            without = [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]
            require(self._render(without, tools) != text, "the chat template would drop this chat's tool_calls")
        replies = [at for at, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1) != 0]
        spans = [self._span(messages, at, tools, text) for at in replies]
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        offsets = encoded["offset_mapping"]
        return encoded["input_ids"], [any(start < b and a < stop for start, stop in spans) for a, b in offsets]

    def _span(self, messages: list[Message], at: int, tools: Any, text: str) -> tuple[int, int]:
        marked = [*messages[:at], {**messages[at], "content": _MARKER}, *messages[at + 1 :]]
        before, found, after = self._render(marked, tools).partition(_MARKER)
        prompt = self._render(messages[:at], tools, prompt=True) if at else None
        # What follows the generation prompt is the model's to write, such as an empty reasoning block.
        starts = [len(prompt)] if prompt is not None and text.startswith(prompt) else []
        starts += [_shared_start(text, before)] if found else []
        require(starts, f"the chat template does not render message {at + 1}")
        start = min(starts)
        stop = max(start, len(text) - _shared_start(text[::-1], after[::-1]))
        if messages[at].get("tool_calls"):
            end = self._end_of_turn.search(text, stop if found else start)
        else:
            end = self._end_of_turn.match(text, stop)
        return start, end.end() if end else stop

    def _find_end_of_turn(self) -> re.Pattern[str]:
        """The special tokens that follow a reply, in the middle of a conversation and at its end."""
        sample = [{"role": role, "content": _MARKER} for role in ("user", "assistant") * 2]
        followers = [text.lstrip() for text in self._render(sample, None).split(_MARKER)[2::2]]
        special = [str(token) for token in self._tokenizer.added_tokens_decoder.values()]
        ends = {token for token in special if token.strip() and any(text.startswith(token) for text in followers)}
        ends |= {self._tokenizer.eos_token} - {None}
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, sorted(ends, key=len, reverse=True))) or '(?!)'})")

    def _render(self, messages: list[Message], tools: Any, prompt: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=prompt)
        except Exception as error:  # a template is code, and may raise anything
            raise HeadraceError(f"the chat template refuses this conversation: {first_line(error)}") from error


def _shared_start(a: str, b: str) -> int:
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071


def _checked(message: Any) -> Message:
    require(isinstance(message, dict), "each message must be an object with a role and a content")
    role, content = str(message.get("role")).strip().lower(), message.get("content")
    require(role in _ROLES, f"a message's role is {message.get('role')!r:.40}, but must be one of: {', '.join(_ROLES)}")
    if content is None and message.get("tool_calls"):
        content = ""
    require(isinstance(content, str), f"a message's content must be a string, not {content!r:.40}")
    require(message.get("weight") in (None, 0, 1), "a message's weight must be 0 or 1")
    # Tables saved as JSON fill in nulls, which templates would take for values.
    return {key: value for key, value in message.items() if value is not None} | {"role": role, "content": content}
