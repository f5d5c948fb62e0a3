"""Finds where each passage of a chat lies in its rendering, and which ones the template leaves out.

Searching for a passage would find its twin in another turn, and miss one that the template escapes. So the chat is
rendered a second time, with numbered markers around each passage:

    <|im_start|>user\\n~0^0^Hello~0^1^<|im_end|>\\n<|im_start|>assistant\\n~0^2^Hi~0^3^<|im_end|>

Without its markers, that text must equal the true one. Markers that change what the template does are left off.
"""

import bisect
import enum
import itertools
import re
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from framework.data.chat.images import PLACE
from framework.data.chat.messages import REASONING, Chat, Message
from framework.data.chat.template import ChatTemplate, Options

# Templates split contents at these tags, or look for them at a content's ends, so markers stay inside them.
# They stay clear of an image's place too, which must not gain a part of text beside it.
_CONTROL = re.compile(rf"(</?(?:\w+:)?think>|</?tool_response>|\[/?THINK\]|/(?:no_?)?think\b|{PLACE})")
_END_OF_THOUGHT = re.compile(r"</(?:\w+:)?think>|\[/THINK\]")
_TAG = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]")


class PassageKind(enum.Enum):
    """Which part of a message a passage is."""

    WORDS = enum.auto()
    REASONING = enum.auto()
    CALL = enum.auto()  # the name of the tool
    ARGUMENT = enum.auto()
    RESULT = enum.auto()  # one that is kept in the reply itself, as Gemma's `tool_responses` are


class Passage(NamedTuple):
    """A piece of a message's own text, as opposed to the text that the template adds around it."""

    message: int
    kind: PassageKind
    text: str  # without the blank space around it
    before: str  # the blank space and tags that come before it in its field


class Located(NamedTuple):
    """A passage's characters in the rendering."""

    start: int
    stop: int
    passage: Passage


class Unmarked(NamedTuple):
    """A rendering with its markers taken out."""

    text: str
    markers: dict[int, int]  # where each first stood. Passage n has the markers 2n and 2n + 1


class MarkedChat:
    """A chat that has been rendered with markers. `located` has its passages, in the order of the text."""

    def __init__(self, template: ChatTemplate, chat: Chat, text: str) -> None:
        """Locates the chat's passages in `text`, which is its rendering without markers."""
        self._template, self._chat, self._text = template, chat, text
        # Digits and these signs pass unchanged through JSON, repr, HTML escapes and changes of case.
        taken = set(re.findall(r"~\d+\^", text))
        self._prefix = next(prefix for count in itertools.count() if (prefix := f"~{count}^") not in taken)
        self._pattern = re.compile(re.escape(self._prefix) + r"(\d+)\^")
        self._passages: list[Passage] = []
        self._messages = chat.messages
        self._markers: dict[int, int] = {}
        self._marked: Container[int] | None = None  # the passages that have markers, if not all
        if not self._try(None):
            self._marked = self._harmless(set(), range(len(self._passages)))
        self.located = sorted(self._locate(), key=lambda each: each[:2])

    def dropped(self) -> list[Passage]:
        """Returns the passages that the rendering lacks, in whole or in part."""
        return [passage for number, passage in enumerate(self._passages) if not self._is_kept(number, passage)]

    def is_skipped(self, message: int) -> bool:
        """Returns whether the template leaves that message out: its markers neither show nor change anything."""
        numbers = [number for number, passage in enumerate(self._passages) if passage.message == message]
        return all(self._is_marked(number) and not self._ends(number) for number in numbers)

    def prompt(self, message: int, limit: int, options: Options) -> tuple[int, str] | None:
        """Renders the prompt from which the model would write that message, and aligns it with the chat's text.

        Templates render earlier turns differently once others follow, so the two are aligned at the last marker that
        they share, up to `limit`. Returns that place in the text and the rest of the prompt, or None with no prompt.
        """
        marked = self._template.attempt(self._messages[:message], self._chat.tools, True, options) if message else None
        if marked is None:
            return None
        prompt = self._unmarked(marked)
        return (len(prompt.text), "") if self._text.startswith(prompt.text) else self._rest(prompt, limit)

    def ending(self, message: int, limit: int) -> tuple[int, str]:
        """Renders the chat as if it stopped after that message, and aligns that with the text, as `prompt` does."""
        marked = self._template.attempt(self._messages[: message + 1], self._chat.tools, False, self._chat.options)
        return self._rest(self._unmarked(marked or ""), limit)

    def _rest(self, other: Unmarked, limit: int) -> tuple[int, str]:
        shared = [(self._markers[number], at) for number, at in other.markers.items() if number in self._markers]
        here, there = max((pair for pair in shared if pair[0] <= limit), default=(0, 0))
        return here, other.text[there:]

    def _try(self, chosen: Container[int] | None) -> bool:
        """Marks the chosen passages, or all, and keeps the result if the markers change nothing else."""
        self._passages = []
        messages = [self._message(at, message, chosen) for at, message in enumerate(self._chat.messages)]
        marked = self._template.attempt(messages, self._chat.tools, False, self._chat.options)
        if marked is None or (unmarked := self._unmarked(marked)).text != self._text:
            return False
        self._messages, self._markers = messages, unmarked.markers
        return True

    def _harmless(self, chosen: set[int], candidates: range) -> set[int]:
        """Returns `chosen` and the candidates that can be marked too. Not all can, so it searches by bisection."""
        if len(candidates) > 1:
            middle = len(candidates) // 2
            for half in (candidates[:middle], candidates[middle:]):
                more = chosen | set(half)
                chosen = more if self._try(more) else self._harmless(chosen, half)
        return chosen

    def _message(self, at: int, message: Message, chosen: Container[int] | None) -> Message:
        """Records a message's passages, and returns a copy of it with markers around the chosen ones."""

        def mark(text: str, kind: PassageKind, opening: str = "") -> str:
            number, core = len(self._passages), text.strip()
            # Blank space stays outside, where a template can trim it.
            before = text[: len(text) - len(text.lstrip())]
            after = text[len(before) + len(core) :]
            self._passages.append(Passage(at, kind, core, opening + before))
            if chosen is not None and number not in chosen:
                return text
            return f"{before}{self._prefix}{2 * number}^{core}{self._prefix}{2 * number + 1}^{after}"

        def mark_text(text: str, kind: PassageKind) -> str:
            parts = _CONTROL.split(text)
            closers = (index for index in range(1, len(parts), 2) if _END_OF_THOUGHT.fullmatch(parts[index]))
            thought_ends = max(closers, default=0) if message["role"] == "assistant" else 0
            filled = [index for index in range(0, len(parts), 2) if parts[index].strip()]
            for index in filled:
                opening = "".join(parts[:index]) if index == filled[0] else ""
                parts[index] = mark(parts[index], PassageKind.REASONING if index < thought_ends else kind, opening)
            return "".join(parts)

        def mark_strings(value: Any, kind: PassageKind) -> Any:
            if isinstance(value, dict):
                return {key: mark_strings(each, kind) for key, each in value.items()}
            if isinstance(value, list):
                return [mark_strings(each, kind) for each in value]
            return mark(value, kind) if isinstance(value, str) and value.strip() not in ("", "{}") else value

        def mark_call(call: Message) -> Message:
            if "function" in call:
                return call | {"function": mark_call(call["function"])}
            name = mark(call["name"], PassageKind.CALL)
            return call | {"name": name, "arguments": mark_strings(call["arguments"], PassageKind.ARGUMENT)}

        marked, first = dict(message), len(self._passages)
        thoughts: dict[str, str] = {}  # several fields may hold the same reasoning
        for key in REASONING:
            if isinstance(thought := message.get(key), str):
                if thought not in thoughts:
                    thoughts[thought] = mark_text(thought, PassageKind.REASONING)
                marked[key] = thoughts[thought]
        marked["content"] = mark_text(message["content"], PassageKind.WORDS)
        if "tool_calls" in message:
            marked["tool_calls"] = list(map(mark_call, message["tool_calls"]))
        elif all(passage.kind != PassageKind.WORDS for passage in self._passages[first:]):
            marked["content"] += mark("", PassageKind.WORDS)  # an empty content has a place too
        if "tool_responses" in message:
            marked["tool_responses"] = mark_strings(message["tool_responses"], PassageKind.RESULT)
        return marked

    def _unmarked(self, marked: str) -> Unmarked:
        parts = self._pattern.split(marked)
        texts, markers = parts[::2], dict[int, int]()
        for number, at in zip(parts[1::2], itertools.accumulate(map(len, texts)), strict=False):
            markers.setdefault(int(number), at)
        return Unmarked("".join(texts), markers)

    def _is_marked(self, number: int) -> bool:
        return self._marked is None or number in self._marked

    def _ends(self, number: int) -> list[int]:
        """Where the passage's markers stood. One is missing if the template took only a part of it."""
        return [self._markers[marker] for marker in (2 * number, 2 * number + 1) if marker in self._markers]

    def _locate(self) -> Iterator[Located]:
        for number, passage in enumerate(self._passages):
            if ends := self._ends(number):
                yield Located(min(ends), max(ends), passage)

    def _is_kept(self, number: int, passage: Passage) -> bool:
        ends = self._ends(number)
        if not passage.text or (len(ends) == 2 and ends[1] - ends[0] >= len(passage.text)):
            return True
        if self._is_marked(number) and not ends:
            return False
        # The template changed it. That loses nothing if it only took out tags or blank space.
        start, stop = ends if len(ends) == 2 else self._around(ends)
        rendered = _letters(self._text[start:stop])
        return all(_letters(fragment) in rendered for fragment in _TAG.split(passage.text))

    def _around(self, ends: list[int]) -> tuple[int, int]:
        """Returns the range to search for a passage that lacks a marker: between its neighbours, or the whole text."""
        if not ends:
            return 0, len(self._text)
        places = sorted([-1, *self._markers.values(), len(self._text) + 1])
        before, after = bisect.bisect_left(places, ends[0]) - 1, bisect.bisect_right(places, ends[0])
        return max(places[before], 0), places[after]


def _letters(text: str) -> str:
    """Returns the text without blank space, punctuation, or the escapes that JSON writes for blank space."""
    return re.sub(r"\\[nrt]|\W", "", text)
