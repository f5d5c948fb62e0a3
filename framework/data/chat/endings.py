"""Finds the tokens with which a chat template opens and ends the model's turn, by rendering a few small chats."""

import itertools
import re

from framework.data.chat.fitting import SAMPLE_TOOLS, Abilities
from framework.data.chat.messages import Chat, Message
from framework.data.chat.template import ChatTemplate, Options, shared_start, shared_tags, thinking_options

_REQUEST: Message = {"role": "user", "content": "Qrequest"}
_REPLY: Message = {"role": "assistant", "content": "Qreply"}
_RESULT: Message = {"role": "tool", "content": "Qresult", "tool_call_id": "call00001", "name": "f"}
_CALLS = [
    {"id": "call00001", "name": "Qfirst", "arguments": {"x": "y"}},
    {"id": "call00002", "name": "Qsecond", "arguments": {"x": "y"}},
]


class TurnEndings:
    """The marks around a reply. Templates end one in three ways:

        ChatML    reply<|im_end|><|im_start|>user ...  reply<|im_end|>     with a token of its own
        GLM-4     reply<|user|> ...                    reply               with the next role's mark
        gpt-oss   reply<|end|><|start|>user ...        reply<|return|>     with another token in the history

    A call may have yet another end, such as gpt-oss's <|call|> or GLM-4's <|observation|>.
    """

    def __init__(self, template: ChatTemplate, abilities: Abilities, added: list[str], eos: str | None) -> None:
        """Probes the template. `added` are the tokenizer's added tokens, among which the marks are looked for."""
        self._template, self._abilities, self._eos = template, abilities, eos
        self._added = [token for token in added if token.strip()]

        self.tokens: set[str] = set()  # that can end a reply
        self.text = ""  # what ends a reply, if that is no token of this tokenizer
        self.after_words = ""  # what a chat lacks that stops at a reply, where the next role's mark ends it
        self.after_call = ""  # the same for a chat that stops at a call
        self.not_stops: set[str] = set()  # ends that also stand inside a turn, where the template has a better one
        self.ambiguous: set[str] = set()  # the same, where it has none
        self.generated: dict[str, str] = {}  # for a token of the history, the one that the model writes in its place

        later = [_REQUEST | {"content": "Qagain"}, _REPLY | {"content": "Qlast"}]
        sample = template.render([_REQUEST, _REPLY, *later])
        self.header = self._find_header(_between(sample, "Qrequest", "Qreply"))
        self._find_end_of_words(sample)
        if abilities.call_form:
            self._find_end_of_call()
        self.tokens |= {eos} if eos else set()
        # Where the model goes on from such a token to the true end, both belong to the reply.
        self._pattern = re.compile(rf"(?:(?:{_any_of(self.not_stops)})\s*)?({_any_of({*self.tokens, self.text})})")

    def search(self, text: str, start: int, stop: int) -> re.Match[str] | None:
        """Finds the first end of a turn in that part of the text. Group 1 of the match is the closing token."""
        return self._pattern.search(text, start, stop)

    @property
    def unclosed(self) -> str:
        """The warning for rows whose replies end with no token of their own."""
        if self.text:
            return (
                f"end a reply with {self.text!r}, which is not a token of this tokenizer, so generation must "
                "be given that as a stop string. data.chat_template=plain needs none"
            )
        return "have a reply that the chat template ends with no token, so the model does not learn to stop there"

    def _find_header(self, before_reply: str) -> str:
        """Returns the text that opens a reply, both in the generation prompt and in the history."""
        bare = _between(self._render([_REQUEST]), "Qrequest")
        prompt = _between(self._template.attempt([_REQUEST], prompt=True) or "", "Qrequest")
        return prompt[shared_tags(prompt, bare) : shared_tags(before_reply, prompt)]

    def _find_end_of_words(self, sample: str) -> None:
        """Finds what ends a reply in words, by comparing a reply in mid-chat with the chat's last one."""
        middle, last = _between(sample, "Qreply", "Qagain"), _between(sample, "Qlast")
        shared = shared_start(middle, last)
        inside = self._tokens_inside_a_turn()
        in_both, in_last = self._tokens_in(last[:shared]), self._tokens_in(last)
        if in_both:
            in_history = self._closing(in_both, inside, _between(sample, "Qrequest", "Qreply"))
            better = [token for token in in_last[len(in_both) :] if token not in inside]
            final = better[0] if better and in_history in inside else in_history
        elif not in_last and last.strip() and middle.startswith(last.rstrip()):
            in_history = final = ""  # a borrowed template's end, which this tokenizer spells out
        else:
            rest = middle[shared_tags(middle, last) :]
            in_history = self._leading(rest)
            final = in_last[0] if in_last else in_history
            if in_history and not in_last:
                self.after_words = rest[: rest.index(in_history)] + in_history
        self.tokens = {in_history, final} - {""}
        if not self.tokens:
            self.text = last.strip()
        elif final in inside:
            self.ambiguous = self.tokens & inside
        elif in_history in inside:
            self.not_stops = {in_history}
            self.generated = {} if in_both else {in_history: final}

    def _closing(self, tokens: list[str], inside: set[str], after_request: str) -> str:
        """Returns which of the tokens after a reply ends the turn. Earlier ones close a block, as `</answer>` does."""
        tokens = [token for token in tokens if token not in inside] or tokens
        known = [token for token in tokens if token in (self._eos, self._leading(after_request))]
        if known:
            return known[0]
        # A template that ignores add_generation_prompt may put the next header after every chat.
        return tokens[-1] if self.header else tokens[0]

    def _find_end_of_call(self) -> None:
        """Finds the token that ends a turn after a tool call, if that differs from the one after words."""
        one, two = (_REPLY | {"content": "", "tool_calls": _CALLS[:count]} for count in (1, 2))
        alone, both = self._render([_REQUEST, one]), self._render([_REQUEST, two])
        after = _between(alone, "Qfirst")
        if self.tokens & {*self._tokens_in(after), *self._tokens_in(_between(both, "Qsecond"))}:
            return
        # A token between two calls closes a call and not the turn, unless each call has a turn of its own.
        between_calls = _between(both, "Qfirst", "Qsecond")
        goes_on = between_calls if not self.header or self.header not in between_calls else ""
        closing = [token for token in self._tokens_in(after) if after.rstrip().endswith(token)]
        if closing and closing[-1] not in goes_on and not self.after_words:
            self.tokens.add(closing[-1])
            return
        before_result = _between(self._render([_REQUEST, one, _RESULT]), "Qfirst", "Qresult")
        rest = before_result[shared_tags(before_result, after) :]
        if mark := self._leading(rest):
            self.tokens.add(mark)
            self.after_call = rest[: rest.index(mark)] + mark

    def _tokens_inside_a_turn(self) -> set[str]:
        """Returns the tokens that follow a reply's reasoning, or the words before its call."""
        replies = [_REPLY | {"reasoning_content": "Qwhy"}, _REPLY | {"content": "<think>Qwhy</think>Qreply"}]
        if self._abilities.call_form:
            call = {"tool_calls": [_CALLS[0] | {"name": "Qreply"}]}
            replies += [replies[0] | call | {"content": ""}, _REPLY | call | {"content": "Qwhy"}]
        tokens: set[str] = set()
        for reply, options in itertools.product(replies, ({}, thinking_options(True))):
            text = self._render([_REQUEST, reply], options)
            tokens.update(self._tokens_in(_between(text, "Qwhy", "Qreply")))
        return tokens

    def _render(self, messages: list[Message], options: Options | None = None) -> str:
        # A tokenizer may keep a second template, for chats that offer tools.
        tools = SAMPLE_TOOLS if any("tool_calls" in message for message in messages) else []
        chat, _ = self._abilities.fit(Chat(messages, tools))
        return self._template.attempt(chat.messages, chat.tools, options=options) or ""

    def _tokens_in(self, text: str) -> list[str]:
        return re.findall(_any_of({token for token in self._added if token in text}), text)

    def _leading(self, text: str) -> str:
        """The token that the text starts with after any blank space, or an empty string."""
        tokens = self._tokens_in(text)
        return tokens[0] if tokens and text.lstrip().startswith(tokens[0].lstrip()) else ""


def _between(text: str, first: str, second: str | None = None) -> str:
    """Returns the text between `first` and `second`, or after `first` with no `second`. Empty if one is missing."""
    rest = text.partition(first)[2]
    if second is None:
        return rest
    between, found, _ = rest.partition(second)
    return between if found else ""


def _any_of(words: set[str]) -> str:
    """Returns a regex for any of the words, which prefers the longest. With no words, it matches nothing."""
    longest_first = sorted(filter(None, words), key=len, reverse=True)
    return "|".join(map(re.escape, longest_first)) or "(?!)"
