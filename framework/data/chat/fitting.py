"""Adapts a chat to what its template can render.

Many templates silently drop system messages or tool calls. Those are written into the turns as plain text instead.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from framework.data.chat.messages import REASONING, Chat, Message
from framework.errors import HeadraceError

Render = Callable[[list[Message], Any], str]

TOOLS_AS_TEXT = (
    "use tools in a way that the chat template cannot render, so definitions, calls or results are written into the "
    "turns as text, in <tools>, <tool_call> and <tool_response> tags"
)
SYSTEM_AS_USER = "have a system message, which the chat template cannot render, so it opens the first user turn"

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
SAMPLE_TOOLS = [{"type": "function", "function": {"name": "Qtool", "description": "x", "parameters": _PARAMETERS}}]

_CALL_FORMS = ("object", "string", "flat")
_USER, _REPLY = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


@dataclass(frozen=True)
class Abilities:
    """Which roles and fields a chat template renders, and in what form it takes them."""

    system: bool
    developer: bool
    reasoning: frozenset[str]  # the fields of a reply that it renders
    definitions: bool
    call_form: str | None  # how it takes calls, if it renders both them and their results
    between_parts: str  # what joins the text parts of one message

    @staticmethod
    def of(render: Render) -> "Abilities":
        """Finds a template's abilities by rendering small chats, and looking for their words in the result."""

        def shows(words: list[str], messages: list[Message], tools: Any = None) -> bool:
            try:
                text = render(messages, tools)
            except HeadraceError:
                return False
            return all(word in text for word in words)

        call: Message = {"id": "call00001", "name": "Qcall", "arguments": {"x": "y"}}
        result = {"role": "tool", "content": "Qresult", "tool_call_id": "call00001", "name": "Qtool"}

        def takes(form: str) -> bool:
            calling = {"role": "assistant", "content": "", "tool_calls": [_in_form(call, form)]}
            return shows(["Qcall", "Qresult"], [_USER, calling, result, _REPLY], SAMPLE_TOOLS)

        parts = [{"type": "text", "text": "Qone"}, {"type": "text", "text": "Qtwo"}]
        return Abilities(
            system=shows(["Qsystem"], [{"role": "system", "content": "Qsystem"}, _USER, _REPLY]),
            developer=shows(["Qsystem"], [{"role": "developer", "content": "Qsystem"}, _USER, _REPLY]),
            reasoning=frozenset(key for key in REASONING if shows(["Qwhy"], [_USER, _REPLY | {key: "Qwhy"}])),
            definitions=shows(["Qtool"], [_USER, _REPLY], SAMPLE_TOOLS),
            call_form=next(filter(takes, _CALL_FORMS), None),
            between_parts="" if shows(["QoneQtwo"], [{"role": "user", "content": parts}, _REPLY]) else "\n",
        )

    def fit(self, chat: Chat) -> tuple[Chat, list[str]]:
        """Returns the chat in a form that the template renders, and a warning for each kind of rewrite."""
        messages = list(map(self._with_parts_joined, chat.messages))
        if not self.developer:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        tools, has_system = chat.tools, any(each["role"] == "system" for each in messages)
        messages = list(map(self._with_reasoning, messages))
        notes = set()
        if self.call_form:
            messages = [_with_calls_in_form(each, self.call_form) for each in messages]
        elif any("tool_calls" in each or each["role"] == "tool" for each in messages):
            messages = _calls_as_text(messages)
            notes.add(TOOLS_AS_TEXT)
        if tools and not self.definitions:
            messages, tools = _definitions_as_text(messages, tools), []
            notes.add(TOOLS_AS_TEXT)
        if not self.system and any(each["role"] == "system" for each in messages):
            messages = _system_as_user(messages)
            notes |= {SYSTEM_AS_USER} if has_system else set()
        return chat._replace(messages=messages, tools=tools), sorted(notes)

    def _with_parts_joined(self, message: Message) -> Message:
        content = message["content"]
        return message if isinstance(content, str) else message | {"content": self.between_parts.join(content)}

    def _with_reasoning(self, message: Message) -> Message:
        """Copies a message's reasoning to a field that the template reads, if it is in none."""
        given = [key for key in REASONING if message.get(key)]
        if given and self.reasoning and self.reasoning.isdisjoint(given):
            return message | {min(self.reasoning): message[given[0]]}
        return message


def _with_calls_in_form(message: Message, form: str) -> Message:
    if "tool_calls" not in message:
        return message
    return message | {"tool_calls": [_in_form(call, form) for call in message["tool_calls"]]}


def _in_form(call: Message, form: str) -> Message:
    """Writes a call in one of `_CALL_FORMS`: OpenAI's, with arguments as an "object" or a "string", or "flat"."""
    function = {"name": call["name"], "arguments": _json(call["arguments"]) if form == "string" else call["arguments"]}
    return function if form == "flat" else {"id": call["id"], "type": "function", "function": function}


def _calls_as_text(messages: list[Message]) -> list[Message]:
    written: list[Message] = []
    for at, message in enumerate(messages):
        if message["role"] == "tool":
            text = _tagged("tool_response", message["content"])
            if at and messages[at - 1]["role"] == "tool":  # many templates need the roles to alternate
                text = f"{written.pop()['content']}\n{text}"
            written.append({"role": "user", "content": text})
        else:
            calls = [_tagged("tool_call", _json(_in_form(call, "flat"))) for call in message.get("tool_calls", ())]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            written.append(rest | {"content": "\n".join(filter(None, [message["content"], *calls]))})
    return written


def _definitions_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    text = "You can call these tools:\n" + _tagged("tools", "\n".join(map(_json, tools)))
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _system_as_user(messages: list[Message]) -> list[Message]:
    written: list[Message] = []
    for at, message in enumerate(messages):
        if at and messages[at - 1]["role"] == "system" and message["role"] in ("system", "user"):
            message = message | {"content": f"{written.pop()['content']}\n\n{message['content']}"}
        written.append(message | {"role": "user"} if message["role"] == "system" else message)
    return written


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
