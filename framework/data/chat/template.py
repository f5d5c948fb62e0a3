"""Calls a tokenizer's chat template, with each content in the form that the template reads."""

import copy
import functools
import inspect
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from framework.data.chat.images import PLACE, as_parts
from framework.data.chat.messages import Message
from framework.errors import HeadraceError, first_line, require

Options = Mapping[str, Any]

# In place of the function that tells a template today's date, which would make a resumed run's data differ.
_DATE_FILTERS = "".join(
    f" | replace('{code}', '{datetime(2025, 1, 1).strftime(code)}')"
    for code in (f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBdeFHIjmMpSyY")
)
_FIXED_DATE = "{% macro strftime_now(text) %}{{ text" + _DATE_FILTERS + " }}{% endmacro %}\n"

# A row may repeat that these arguments of `apply_chat_template` are off.
_OFF_IN_TRAINING = ("add_generation_prompt", "continue_final_message", "tokenize")

# Templates of models that see images often read only lists of parts, for some roles or for all.
_ROLES_WITH_PARTS = (
    {"user", "assistant", "system", "developer", "tool"},
    {"user", "assistant"},
    {"user"},
    {"assistant"},
)


class ChatTemplate:
    """A tokenizer's chat template, which renders messages to text."""

    def __init__(self, tokenizer: Any) -> None:
        require(
            tokenizer.chat_template,
            "the tokenizer has no chat template. Use a chat model, or give data.chat_template=plain.",
        )
        self._tokenizer = tokenizer
        self._options: Options = {}
        self._roles_with_parts: set[str] = set()
        if not self._shows("user", "assistant"):
            self._choose_roles_with_parts()

    def with_options(self, options: Options) -> "ChatTemplate":
        """Returns a copy that passes these options in every rendering, unless a call gives other values."""
        template = copy.copy(self)
        template._options = options
        return template

    def render(
        self, messages: list[Message], tools: Any = None, prompt: bool = False, options: Options | None = None
    ) -> str:
        """Renders messages to text. With `prompt`, the text ends with the generation prompt."""
        if has_images := any(PLACE in each["content"] for each in messages):
            messages = list(map(_with_image_parts, messages))
        if self._roles_with_parts:
            messages = list(map(self._with_parts, messages))
        try:
            source = self._tokenizer.get_chat_template(tools=tools or None)
            dated = _FIXED_DATE + source if "strftime_now" in source else None
            return self._tokenizer.apply_chat_template(
                messages,
                tools or None,
                tokenize=False,
                add_generation_prompt=prompt,
                chat_template=dated,
                **{**self._options, **(options or {})},
            )
        except Exception as error:  # a template is code, and may raise anything
            what = "this conversation, which has images" if has_images else "this conversation"
            raise HeadraceError(f"the chat template refuses {what}: {first_line(error)}") from error

    def attempt(
        self, messages: list[Message], tools: Any = None, prompt: bool = False, options: Options | None = None
    ) -> str | None:
        """Renders as `render` does, but returns None if the template refuses.

        Probes use this, since a template that accepts a chat may still refuse a part of it, or a changed copy.
        """
        try:
            return self.render(messages, tools, prompt, options)
        except HeadraceError:
            return None

    def options_read(self, options: Options, tools: Any) -> dict[str, Any]:
        """Returns the options that the template's source mentions. It refuses those that Headrace sets itself."""
        for name, value in options.items():
            require(
                name not in self._reserved or (name in _OFF_IN_TRAINING and value is False),
                f"chat_template_kwargs has {name!r}, which Headrace sets itself. Remove it from the row.",
            )
        words = _words_in(self._tokenizer.get_chat_template(tools=tools or None))
        return {name: value for name, value in options.items() if name in words and name not in self._reserved}

    @functools.cached_property
    def _reserved(self) -> set[str]:
        """Arguments that steer transformers, and would not reach the template."""
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {*arguments, "messages", "conversations"} - {"documents"}

    def _choose_roles_with_parts(self) -> None:
        for roles in (("system", "user", "assistant"), ("user", "assistant")):
            for candidate in _ROLES_WITH_PARTS:
                self._roles_with_parts = candidate
                if self._shows(*roles):
                    return
        self._roles_with_parts = set()

    def _shows(self, *roles: str) -> bool:
        text = self.attempt([{"role": role, "content": f"Q{role}"} for role in roles]) or ""
        # A template that wants a string prints a list as Python spells it, in quotation marks.
        return all(f"Q{role}" in text and f"'text': 'Q{role}'" not in text for role in roles)

    def _with_parts(self, message: Message) -> Message:
        if message["role"] in self._roles_with_parts and isinstance(message["content"], str):
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message


def _with_image_parts(message: Message) -> Message:
    return message | {"content": as_parts(message["content"])} if PLACE in message["content"] else message


def thinking_options(on: bool) -> dict[str, bool]:
    """Returns the options by which templates turn reasoning on or off."""
    return {"enable_thinking": on, "thinking": on}


def shared_start(a: str, b: str) -> int:
    """Returns the length of the two strings' common prefix."""
    # By bisection, since comparing slices is far quicker than a loop over characters.
    low, high = 0, min(len(a), len(b))
    while low < high:
        middle = (low + high + 1) // 2
        if a[low:middle] == b[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def shared_tags(a: str, b: str) -> int:
    """Returns the common prefix's length, without a partial tag: `<think>` and `<tool_call>` share nothing."""
    count = shared_start(a, b)
    if count == len(b):
        return count
    open_tag = re.search(r"[<\[][^<>\[\]\s]*\Z", a[:count])
    return open_tag.start() if open_tag else count


@functools.lru_cache(8)
def _words_in(source: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", source))
