"""Renders a conversation with the model's own template, and finds the replies in it.

Stock templates do not mark replies, and some render a turn differently once another follows it. So each reply is
swapped for a marker, and lies where that rendering differs from the true one.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from framework.data.fitting import Abilities
from framework.data.messages import Chat, Message
from framework.errors import HeadraceError, first_line, require

_MARKER = "\ue000marker\ue001"
_HOLDS_END = "have the template's end-of-turn token inside a message, where it also ends the turn"
# In place of the function that tells a template today's date, which would make a resumed run's data differ.
_DATE_FILTERS = "".join(
    f" | replace('{code}', '{datetime(2025, 1, 1).strftime(code)}')"
    for code in (f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBdeFHIjmMpSyY")
)
_FIXED_DATE = "{% macro strftime_now(text) %}{{ text" + _DATE_FILTERS + " }}{% endmacro %}\n"


class Span(NamedTuple):
    """The characters to learn."""

    start: int
    stop: int
    closed: bool  # it ends with a token that can stop generation


class Rendered(NamedTuple):
    text: str
    spans: Iterator[Span]  # in order, and found only when asked for
    notes: list[str]


class ChatRenderer:
    def __init__(self, tokenizer: Any) -> None:
        require(
            tokenizer.chat_template,
            "the tokenizer has no chat template. Use a chat model, or give data.chat_template=plain.",
        )
        self._tokenizer = tokenizer
        self._abilities = Abilities.of(self._render)
        self._end_tokens, self._end_text = self._find_end_of_turn()
        ends = sorted(filter(None, {*self._end_tokens, self._end_text}), key=len, reverse=True)
        self._end_of_turn = re.compile(rf"\s*({'|'.join(map(re.escape, ends)) or '(?!)'})")

    def __call__(self, chat: Chat) -> Rendered:
        (messages, tools), notes = self._abilities.fit(chat)
        text = self._render(messages, tools)
        if any("tool_calls" in message for message in messages):
            without = [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]
            require(self._attempt(without, tools) != text, "the chat template would drop this chat's tool_calls")
        if any(token in message["content"] for token in self._end_tokens for message in messages):
            notes.append(_HOLDS_END)
        replies = [at for at, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1) != 0]
        return Rendered(text, (self._span(messages, at, tools, text) for at in replies), notes)

    @property
    def unclosed(self) -> str:
        """What to say of rows whose replies end with no token of their own."""
        if self._end_text:
            return (
                f"end a reply with {self._end_text!r}, which is not a token of this tokenizer, so generation must be "
                "given that as a stop string. data.chat_template=plain needs none"
            )
        return "have a reply that the chat template ends with no token, so the model does not learn to stop there"

    def _span(self, messages: list[Message], at: int, tools: Any, text: str) -> Span:
        marked = [*messages[:at], {**messages[at], "content": _MARKER}, *messages[at + 1 :]]
        before, found, after = self._render(marked, tools).partition(_MARKER)
        prompt = self._attempt(messages[:at], tools, prompt=True) if at else None
        # What follows the generation prompt is the model's to write, such as an empty reasoning block.
        starts = [len(prompt)] if prompt is not None and text.startswith(prompt) else []
        starts += [_shared_start(text, before)] if found else []
        if not starts and "tool_calls" in messages[at]:  # many templates render either a turn's calls or its words
            marked[at] = {"role": "assistant", "content": _MARKER}
            before, spoken, _ = (self._attempt(marked, tools) or "").partition(_MARKER)
            starts = [_shared_start(text, before)] if spoken else []
        require(starts, f"the chat template does not render message {at + 1}")
        start = min(starts)
        stop = max(start, len(text) - _shared_start(text[::-1], after[::-1])) if found else start
        if messages[at].get("tool_calls"):
            end = self._end_of_turn.search(text, stop)
        else:
            end = self._end_of_turn.match(text, stop)
        require(found or end, f"the chat template does not render message {at + 1}, or does not end it")
        return Span(start, end.end(), end[1] in self._end_tokens) if end else Span(start, stop, False)

    def _find_end_of_turn(self) -> tuple[set[str], str]:
        """The special tokens that follow a reply, in the middle of a chat and at its end. Failing those, the text."""
        sample = [{"role": role, "content": _MARKER} for role in ("user", "assistant") * 2]
        followers = [text.lstrip() for text in self._render(sample, None).split(_MARKER)[2::2]]
        if self._abilities.call_form:
            followers += self._after_call()
        special = [str(token) for token in self._tokenizer.added_tokens_decoder.values()]
        ends = {token for token in special if token.strip() and any(text.startswith(token) for text in followers)}
        text = "" if ends or len(followers) < 2 else followers[1].strip()
        return (ends | {self._tokenizer.eos_token}) - {None}, text

    def _after_call(self) -> list[str]:
        """A turn that calls a tool may have an end of its own: the last token of a chat that stops there."""
        call = {"role": "assistant", "content": "", "tool_calls": [{"id": "call00001", "name": "f", "arguments": {}}]}
        (messages, _), _ = self._abilities.fit(Chat([{"role": "user", "content": "a"}, call], []))
        text = (self._attempt(messages, None) or "").rstrip()
        tokens = self._tokenizer.added_tokens_decoder.values()
        return [str(token) for token in tokens if token.special and text.endswith(str(token))]

    def _attempt(self, messages: list[Message], tools: Any, prompt: bool = False) -> str | None:
        """A template may refuse a part of a chat, or a changed one, although it takes the whole."""
        try:
            return self._render(messages, tools, prompt)
        except HeadraceError:
            return None

    def _render(self, messages: list[Message], tools: Any, prompt: bool = False) -> str:
        try:
            template = self._tokenizer.get_chat_template(tools=tools or None)
            dated = _FIXED_DATE + template if "strftime_now" in template else None
            return self._tokenizer.apply_chat_template(
                messages, tools or None, tokenize=False, add_generation_prompt=prompt, chat_template=dated
            )
        except Exception as error:  # a template is code, and may raise anything
            raise HeadraceError(f"the chat template refuses this conversation: {first_line(error)}") from error


def _shared_start(a: str, b: str) -> int:
    """By halves, since comparing slices is far quicker than a loop over characters."""
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low
