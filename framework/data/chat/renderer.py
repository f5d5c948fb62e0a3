"""Renders a conversation with the model's own template, and finds what the model must generate in it.

Stock templates do not mark replies. A reply starts where the generation prompt leaves off, takes in its own passages,
and ends with the first end-of-turn token after them. It never reaches past a passage of another message.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from framework.data.chat.endings import TurnEndings
from framework.data.chat.fitting import Abilities
from framework.data.chat.messages import REASONING, Chat, Message
from framework.data.chat.passages import Located, MarkedChat, Passage, PassageKind
from framework.data.chat.template import ChatTemplate, Options, shared_start, shared_tags, thinking_options
from framework.data.reading.values import is_blank, parsed
from framework.errors import require

_HOLDS_END = "have the template's end-of-turn token inside a message, where it also ends the turn"
_LEFT_OUT = "that the chat template leaves out"
_DROPPED_CALL = f"have a tool call, or a part of one, {_LEFT_OUT}"
_KNOWN_KEYS = {"role", "content", "weight", "tool_calls", "tool_call_id", "tool_responses", *REASONING}
# Names under which other formats keep a part of a reply. A few templates read one of them.
_OTHER_CALLS = re.compile(r"(function|tool)_?(call|use)s?")
_OTHER_REASONING = re.compile(r"reasoning_?(details|text|content)|thinking_blocks|thoughts?|think|tool_plan")
_MOST_PROBES = 64  # that are kept
_LONGEST_SWITCH = 64  # characters


class ReplySpan(NamedTuple):
    """A range of characters in a rendered chat that the model is to learn."""

    start: int
    stop: int
    end: str = ""  # the token that the model must generate last, if there is one. The text may hold another there
    unclosed: bool = False  # the turn is over, with no token to say so


class Rendered(NamedTuple):
    """A chat's text, the spans to learn in it, and what to tell the user."""

    text: str
    spans: Iterator[ReplySpan]  # in order, and found only when asked for
    endings: TurnEndings  # under this chat's options
    notes: list[str]
    losses: list[str]  # notes on what the text lacks
    unused: list[str]  # options and fields of messages that the template does not read


class ChatRenderer:
    """Renders chats for one tokenizer, and remembers what it has found out about the template."""

    def __init__(self, tokenizer: Any) -> None:
        self._template = ChatTemplate(tokenizer)
        self._added = [str(token) for token in tokenizer.added_tokens_decoder.values()]
        self._eos = tokenizer.eos_token
        self._probed: dict[str, tuple[Abilities, TurnEndings]] = {}  # for each choice of options
        self._is_read: dict[tuple[str, str], bool] = {}  # for a role and a field of its messages

    def __call__(self, given: Chat) -> Rendered:
        """Renders a chat, and finds its replies and whatever the template left out."""
        options = self._template.options_read(given.options, given.tools) if given.options else {}
        abilities, endings = self._probe(options)
        chat, notes = abilities.fit(given._replace(options=options))
        text = self._template.render(chat.messages, chat.tools, options=chat.options)
        marked = MarkedChat(self._template, chat, text)
        losses = _losses(chat, marked.dropped(), text) + self._losses_in_fields(chat, text)
        unused = [name for name in given.options if name not in chat.options] + self._unread_fields(chat, text)
        if any(token in message["content"] for token in endings.tokens for message in chat.messages):
            notes.append(_HOLDS_END)
        if _is_learned(last := chat.messages[-1]):
            text += endings.after_call if "tool_calls" in last else endings.after_words
        return Rendered(text, _ReplyFinder(chat, text, marked, endings).spans(), endings, notes, losses, unused)

    def _probe(self, options: Options) -> tuple[Abilities, TurnEndings]:
        """Finds what the template renders and how it ends turns, since options can change both."""
        key = repr({name: _as_switch(value) for name, value in options.items()})
        if key not in self._probed:
            if len(self._probed) == _MOST_PROBES:
                self._probed.clear()
            template = self._template.with_options(options)
            abilities = Abilities.of(template.render)
            self._probed[key] = abilities, TurnEndings(template, abilities, self._added, self._eos)
        return self._probed[key]

    def _unread_fields(self, chat: Chat, text: str) -> list[str]:
        """Returns the messages' extra fields that the template ignores. Each is tested once for each role."""
        fields = {(each["role"], key) for each in chat.messages for key in each.keys() - _KNOWN_KEYS if each[key] != ""}
        fields.discard(("tool", "name"))  # it repeats the call's name
        for role, key in fields - self._is_read.keys():
            self._is_read[role, key] = self._reads(chat, text, role, key)
        return sorted({f"messages.{key}" for role, key in fields if not self._is_read[role, key]})

    def _losses_in_fields(self, chat: Chat, text: str) -> list[str]:
        """Notes reasoning in fields that the template does not read, and refuses calls and channels in such fields."""
        replies = [each for each in chat.messages if each["role"] == "assistant"]
        keys = {key for each in replies for key in each.keys() - _KNOWN_KEYS if _is_part_of_reply(key, each)}
        unread = [key for key in sorted(keys) if not self._reads(chat, text, "assistant", key)]
        for key in unread:
            require(
                _OTHER_REASONING.fullmatch(key),
                f"the chat template does not read a reply's {key!r}, so the reply would be learned wrongly. Give "
                "calls as tool_calls, and reasoning as the reasoning_content of the reply that it leads to.",
            )
        return [f"have reasoning in {key!r}, a field {_LEFT_OUT}. Give it as reasoning_content" for key in unread]

    def _reads(self, chat: Chat, text: str, role: str, key: str) -> bool:
        """Returns whether the template reads that field of that role, by rendering the chat without it."""
        without = [_without(each, key) if each["role"] == role else each for each in chat.messages]
        return self._template.attempt(without, chat.tools, options=chat.options) != text


class _ReplyFinder:
    """Finds the spans to learn in one rendered chat."""

    def __init__(self, chat: Chat, text: str, marked: MarkedChat, endings: TurnEndings) -> None:
        self._chat, self._text, self._marked, self._endings = chat, text, marked, endings
        self._located = marked.located
        # Each message's runs of passages, as indices of `located`. Gemma 4 puts a result between a reply's two runs.
        self._runs: dict[int | None, list[range]] = {}
        done = 0
        for author, run in itertools.groupby(self._located, _author):
            count = len(list(run))
            self._runs.setdefault(author, []).append(range(done, done + count))
            done += count

    def spans(self) -> Iterator[ReplySpan]:
        previous = 0  # the index of `located` after the messages so far
        for at, message in enumerate(self._chat.messages):
            runs = self._runs.get(at, [range(previous, previous)])
            previous = runs[-1].stop
            if _is_learned(message):
                yield from (self._span(at, run, runs[0]) for run in runs)

    def _span(self, at: int, run: range, first_run: range) -> ReplySpan:
        """Returns the span for one run of message `at`'s passages, up to the token that ends the turn."""
        own = self._located[run.start : run.stop]
        # The span lies between the passage before the run and the one after it.
        floor = self._located[run.start - 1].stop if run.start else 0
        ceiling = self._located[run.stop].start if run.stop < len(self._located) else len(self._text)
        if run == first_run:
            start = self._start(at, floor, own[0] if own else None, ceiling)
        else:
            start = self._resumption(floor, own[0], first_run)
        stop = max([start, *(each.stop for each in own)])
        if end := self._endings.search(self._text, stop, ceiling):
            if end[1] not in self._endings.tokens:
                return ReplySpan(start, end.end(), unclosed=True)
            return ReplySpan(start, end.end(), self._endings.generated.get(end[1], end[1]))
        if own and own[-1].passage.kind in (PassageKind.CALL, PassageKind.ARGUMENT):
            place, rest = self._marked.ending(at, stop)  # has the brackets that close the call
            stop = max(stop, place + shared_tags(self._text[place:ceiling], rest))
        following = self._located[run.stop].passage.message if run.stop < len(self._located) else None
        goes_on = following is not None and following > at and self._chat.messages[following]["role"] == "assistant"
        return ReplySpan(start, stop, unclosed=not goes_on)

    def _start(self, at: int, floor: int, first: Located | None, ceiling: int) -> int:
        """Returns where a reply starts, which is where the generation prompt ends.

        All that follows is the model's to write, even an empty reasoning block.
        """
        limit, header = first.start if first else ceiling, self._endings.header
        kind = first.passage.kind if first else None
        follows_user = at > 0 and self._chat.messages[at - 1]["role"] == "user"
        if kind == PassageKind.WORDS and follows_user and header and self._text.endswith(header, floor, limit):
            return limit  # the usual case, which needs no rendering
        # A reply that does not fit the default prompt is one that the model writes in its other mode.
        given = self._chat.options
        other_mode = {**thinking_options(kind == PassageKind.REASONING), **given}
        partial = []
        for options in (given, other_mode):
            if prompt := self._marked.prompt(at, limit, options):
                start, is_whole = self._end_of_prompt(*prompt, limit)
                if is_whole:
                    return min(max(start, floor), limit)
                partial.append(start)
        found = self._text.find(header, floor, limit) if header else -1
        after_header = found + len(header) if found >= 0 else None
        if first and kind == PassageKind.WORDS:
            return limit - _shared_end(self._text[after_header or floor : limit], first.passage.before)
        if first is None and after_header is None:
            require(not self._marked.is_skipped(at), f"the chat template does not render message {at + 1}")
        starts = [start for start in (*partial[:1], after_header) if start is not None]
        return max([floor, *starts]) if starts else limit

    def _end_of_prompt(self, place: int, rest: str, limit: int) -> tuple[int, bool]:
        """How far the text follows the prompt's `rest` from `place` on, and whether it does so to the end."""
        header = self._endings.header
        shared = shared_tags(self._text[place:limit], rest)
        in_rest = rest.rfind(header) if header else -1
        if in_rest >= 0 and shared < in_rest + len(header):  # the turn before ends otherwise when it is the last
            in_text = self._text.find(header, place + min(shared, in_rest), limit)
            if in_text >= 0:
                place, rest = in_text, rest[in_rest:]
                shared = shared_tags(self._text[place:limit], rest)
        return place + shared, shared == len(rest)

    def _resumption(self, floor: int, first: Located, first_run: range) -> int:
        """Where a reply goes on after a result. A call there opens as the reply's first call did."""
        earlier = [index for index in first_run if self._located[index].passage.kind == PassageKind.CALL]
        if first.passage.kind != PassageKind.CALL or not earlier:
            return first.start
        before = self._located[earlier[0] - 1].stop if earlier[0] else 0
        opening = self._text[before : self._located[earlier[0]].start]
        opening = opening.rpartition(self._endings.header)[2] if self._endings.header else opening
        return first.start - _shared_end(self._text[floor : first.start], opening)


def _as_switch(option: Any) -> Any:
    """Reduces an option to what can steer a template. Documents and long instructions only do so by being there."""
    is_content = isinstance(option, list) or (isinstance(option, str) and len(option) > _LONGEST_SWITCH)
    return bool(option) if is_content else option


def _shared_end(a: str, b: str) -> int:
    return shared_start(a[::-1], b[::-1])


def _is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def _is_part_of_reply(key: str, reply: Message) -> bool:
    """Whether the field holds calls or reasoning that are in no usual field, or says that the content is such."""
    value = reply[key]
    if not isinstance(value, str | list | dict) or is_blank(value):
        return False
    if _OTHER_CALLS.fullmatch(key):
        return "tool_calls" not in reply and (isinstance(parsed(value), list | dict) or not reply["content"].strip())
    if _OTHER_REASONING.fullmatch(key):
        return not any(reply.get(usual) for usual in REASONING)
    return key == "channel" and value in ("analysis", "commentary")  # gpt-oss's own format


def _author(located: Located) -> int | None:
    """The message that a passage speaks for. A result that is kept in a reply is not the model's."""
    return None if located.passage.kind == PassageKind.RESULT else located.passage.message


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def _losses(chat: Chat, dropped: list[Passage], text: str) -> list[str]:
    """Returns a warning for each kind of thing that the chat has and its text lacks."""
    calls = [call.get("function", call) for message in chat.messages for call in message.get("tool_calls", ())]
    dropped_calls = sum(passage.kind == PassageKind.CALL for passage in dropped)
    require(not calls or dropped_calls < len(calls), "the chat template would drop this chat's tool_calls")
    losses = [_loss(passage, chat.messages[passage.message]) for passage in dropped]
    # Numbers cannot be marked, and neither can definitions, whose strings steer the template. Their names must show.
    arguments = [name for call in calls if isinstance(call["arguments"], dict) for name in call["arguments"]]
    if any(name.isidentifier() and name not in text for name in arguments):
        losses.append(_DROPPED_CALL)
    tools = [tool["function"].get("name") for tool in chat.tools if isinstance(tool["function"], dict)]
    if any(isinstance(name, str) and name.isidentifier() and name not in text for name in tools):
        losses.append(f"have a tool's definition {_LEFT_OUT}")
    return list(dict.fromkeys(losses))


def _loss(passage: Passage, message: Message) -> str:
    if passage.kind == PassageKind.REASONING:
        return f"have reasoning {_LEFT_OUT}, as most do in all but the last turn and some in every turn"
    if passage.kind in (PassageKind.CALL, PassageKind.ARGUMENT):
        return _DROPPED_CALL
    if passage.kind == PassageKind.RESULT or message["role"] == "tool":
        return f"have a tool's result, or a part of one, {_LEFT_OUT}"
    if "tool_calls" in message:
        return f"have words beside a tool call {_LEFT_OUT}"
    return f"have text in a message of the {message['role']} role {_LEFT_OUT}"
