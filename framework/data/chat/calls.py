"""Normalises tool calls and tool definitions, which data sets write in many forms."""

import re
from typing import Any

from framework.data.reading.values import parsed
from framework.errors import require

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def words_and_calls(given: Any) -> tuple[str, list[Any]]:
    """Splits the value of a ShareGPT `function_call` turn into its words and its calls.

    In LLaMA-Factory's form, a thought may come first, and the calls may be in <tool_call> tags.
    """
    words, calls = "", parsed(given)
    if isinstance(calls, str):
        thought, tag, rest = calls.partition("</think>")
        words, rest = (thought + tag, rest) if tag else ("", calls)
        if tagged := _TAGGED_CALL.findall(rest):
            words, calls = (words + _TAGGED_CALL.sub("", rest)).strip(), tagged
        else:
            calls = parsed(rest)
    return words, calls if isinstance(calls, list) and calls else [calls]


def call_of(given: Any) -> dict[str, Any]:
    """Returns a tool call as a dict of its name, its arguments as a dict, and its id if it has one."""
    given = parsed(given)
    call = parsed(given.get("function") or given) if isinstance(given, dict) else given
    named = isinstance(call, dict) and isinstance(call.get("name"), str)
    require(named, f"a tool call must be a JSON object with a name and arguments, not {given!r:.60}")
    given_arguments: Any = next((call[key] for key in _ARGUMENTS if call.get(key)), {})
    arguments = parsed(given_arguments)
    require(isinstance(arguments, dict), f"a tool call's arguments must be a JSON object, not {arguments!r:.60}")
    if not arguments:
        # Arguments under a key that is not known would be lost without a word.
        others = [
            key for key, value in call.items() if value and key not in ("name", "id", "type", "index", *_ARGUMENTS)
        ]
        has_none = not others or not call.keys().isdisjoint(_ARGUMENTS)
        require(has_none, f"a tool call has {', '.join(others):.60}, but its arguments must be under `arguments`")
    return {"name": call["name"], "arguments": arguments} | ({"id": given["id"]} if given.get("id") else {})


def tool_of(given: Any) -> dict[str, Any]:
    """Returns a tool's definition in OpenAI's form, `{"type": "function", "function": {...}}`."""
    tool = parsed(given)
    require(isinstance(tool, dict), f"each of the tools must be a JSON object, not {tool!r:.60}")
    if "function" in tool:
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
