"""Brings every shape of conversation into the one that chat templates read."""

import ast
import contextlib
import json
import warnings
from typing import Any, NamedTuple

from framework.data.shapes import ALPACA, COMPLETION, Example, folded
from framework.errors import HeadraceError, require

Message = dict[str, Any]

MAX_MESSAGES = 2000  # finding a reply takes two renderings of the whole chat

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
    "ipython": "tool",
}
_KEYS = {"from": "role", "value": "content"}


class Chat(NamedTuple):
    messages: list[Message]  # a content is a string, or a list of them. A call has an id, a name and arguments
    tools: list[dict[str, Any]]


def chat_of(example: Example) -> Chat:
    fields = example.fields
    if example.shape == ALPACA:
        request = "\n".join(filter(str.strip, (text_of(fields, "instruction"), text_of(fields, "input"))))
        turns = [*_history(fields), _turn("user", request), _turn("assistant", text_of(fields, "output"))]
    elif example.shape == COMPLETION:
        prompt = [turn | {"weight": 0} for turn in _side(fields, "prompt", "user")]
        turns = prompt + _side(fields, "completion", "assistant")
    else:
        turns = listed(fields, example.shape.needs[0])
        require(turns, f"{example.shape.needs[0]} must be a list that is not empty")
    require(len(turns) <= MAX_MESSAGES, f"a chat may have {MAX_MESSAGES:,} messages, and this one has {len(turns):,}")
    messages = _linked([_keyed(turn) for turn in turns])
    if (system := text_of(fields, "system")).strip() and messages[0] != _turn("system", system):
        messages.insert(0, _turn("system", system))
    return Chat(messages, [_tool(tool) for tool in listed(fields, "tools") or listed(fields, "functions")])


def text_of(fields: dict[str, Any], key: str) -> str:
    """An answer is often a number. pandas writes an empty cell as NaN."""
    value = fields.get(key, "")
    require(isinstance(value, str | int | float), f"{key} must be a string, not {value!r:.40}")
    if isinstance(value, str):
        return value
    return json.dumps(value) if value == value else ""


def listed(fields: dict[str, Any], key: str) -> list[Any]:
    value = _parsed(fields.get(key, ""))
    value = [value] if isinstance(value, dict) and key in ("tools", "functions", "tool_calls") else value
    require(isinstance(value, list) or value in ("", None), f"{key} must be a list, not {value!r:.40}")
    return value or []


def holds_messages(value: Any) -> bool:
    """A table can only hold a list of messages as text."""
    if isinstance(value, str) and value.startswith("[") and isinstance(parsed := _parsed(value), list):
        return bool(parsed) and all(isinstance(part, dict) and {"role", "content"} <= part.keys() for part in parsed)
    return isinstance(value, list)


def _parsed(value: Any) -> Any:
    """The list or object that a string spells, in JSON or as pandas writes it. Anything else stays as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):  # it raises five kinds
            return json.loads(json.dumps(ast.literal_eval(value.strip()))) if len(value) < 1 << 20 else value
    return value


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _side(fields: dict[str, Any], key: str, role: str) -> list[Message]:
    if holds_messages(fields[key]):
        return [_keyed(turn) for turn in listed(fields, key)]
    return [_turn(role, text_of(fields, key))]


def _history(fields: dict[str, Any]) -> list[Message]:
    turns = []
    for pair in listed(fields, "history"):
        require(isinstance(pair, list) and len(pair) == 2, "history must be a list of [request, reply] pairs")
        turns += [_turn("user", pair[0]), _turn("assistant", pair[1])]
    return turns


def _keyed(turn: Any) -> Message:
    """Tables saved as JSON fill in nulls, which templates would take for values."""
    turn = _parsed(turn)
    require(isinstance(turn, dict), "each message must be an object with a role and a content")
    return {_KEYS.get(folded(key), folded(key)): value for key, value in turn.items() if value is not None}


def _linked(turns: list[Message]) -> list[Message]:
    """Some templates need each call to have an id of nine letters and digits, and each result to name its call."""
    messages: list[Message] = []
    unanswered: list[Message] = []
    count = 0
    for turn in turns:
        message = _message(turn)
        for call in message.get("tool_calls", ()):
            count += 1
            call.setdefault("id", f"call{count:05}")
        if message["role"] == "tool":
            if calls := [call for call in unanswered if message.get("tool_call_id", call["id"]) == call["id"]]:
                message = {"tool_call_id": calls[0]["id"], "name": calls[0]["name"]} | message
                unanswered.remove(calls[0])
        elif _is_call(turn) and messages and messages[-1]["role"] == "assistant":
            # ShareGPT gives a reply's words and each of its calls a turn of their own.
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
            unanswered += message["tool_calls"]
            continue
        else:
            unanswered = list(message.get("tool_calls", ()))
        messages.append(message)
    return messages


def _is_call(turn: Message) -> bool:
    return folded(str(turn.get("role"))) == "function_call"


def _message(turn: Message) -> Message:
    role = _ROLES.get(folded(str(turn.get("role"))))
    require(role, f"a message's role is {turn.get('role')!r:.40}, but must be one of: {', '.join(_ROLES)}")
    require(turn.get("weight") in (None, 0, 1), "a message's weight must be 0 or 1")
    content, calls = turn.get("content"), listed(turn, "tool_calls")
    if _is_call(turn) or "function_call" in turn:
        given, content = (content, "") if _is_call(turn) else (turn["function_call"], content)
        given = _parsed(given)
        calls = given if isinstance(given, list) and given else [given]
    message = {key: value for key, value in turn.items() if key not in ("tool_calls", "function_call")}
    message |= {"role": role, "content": _content("" if content is None and calls else content, role == "tool")}
    return message | {"tool_calls": [_call(call) for call in calls]} if calls else message


def _content(content: Any, is_result: bool) -> str | list[str]:
    if isinstance(content, str):
        return content
    if is_result and content is not None and not (isinstance(content, list) and any(map(_is_text, content))):
        return json.dumps(content, ensure_ascii=False)
    require(isinstance(content, list), f"a message's content must be a string or a list of parts, not {content!r:.40}")
    for part in content:
        if not isinstance(part, str) and not _is_text(part):
            kind = part.get("type") if isinstance(part, dict) else part
            raise HeadraceError(f"a message has a part of type {kind!r:.40}, but only text can be trained on")
    return [part if isinstance(part, str) else part["text"] for part in content]


def _is_text(part: Any) -> bool:
    kinds = ("text", "input_text", "output_text")
    return isinstance(part, dict) and part.get("type") in kinds and isinstance(part.get("text"), str)


def _call(given: Any) -> Message:
    given = _parsed(given)
    call = _parsed(given.get("function") or given) if isinstance(given, dict) else given
    named = isinstance(call, dict) and isinstance(call.get("name"), str)
    require(named, f"a tool call must be a JSON object with a name and arguments, not {given!r:.60}")
    arguments = _parsed(call.get("arguments") or call.get("parameters") or {})
    require(isinstance(arguments, dict), f"a tool call's arguments must be a JSON object, not {arguments!r:.60}")
    return {"name": call["name"], "arguments": arguments} | ({"id": given["id"]} if given.get("id") else {})


def _tool(given: Any) -> dict[str, Any]:
    """In the form that a server's clients send."""
    tool = _parsed(given)
    require(isinstance(tool, dict), f"each of the tools must be a JSON object, not {tool!r:.60}")
    if "function" in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
