"""Converts a row of any conversational shape, such as ShareGPT or Alpaca, to the messages that chat templates read."""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from framework.data.chat.calls import call_of, tool_of, words_and_calls
from framework.data.chat.images import PlacedImages, has_image_parts, place_images
from framework.data.chat.parts import content_of, split_parts
from framework.data.chat.switches import SWITCHES, switches_of
from framework.data.reading.fields import Meaning, check_media, label_of, meaning_of, preference_problem
from framework.data.reading.shapes import ALPACA, COMPLETION, OPTIONS, Example, folded
from framework.data.reading.values import is_blank, parsed, truth_of
from framework.errors import HeadraceError, require

Message = dict[str, Any]

MAX_MESSAGES = 2000  # finding a reply can take a rendering of all that comes before it
REASONING = ("reasoning_content", "reasoning", "thinking")  # the fields in which a reply may keep it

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
_USE_WEIGHT = "Remove that field, and give weight 0 to a reply that is not to be learned."
_PLAIN_KEYS = {"role", "content"}


class Chat(NamedTuple):
    """A conversation in the one form that the rest of this package reads."""

    messages: list[Message]  # a content is a string, or a list of them. A call has an id, a name and arguments
    tools: list[dict[str, Any]]
    options: Mapping[str, Any] = MappingProxyType({})  # variables for the template
    unused: tuple[str, ...] = ()  # fields that were given and have no effect
    images: tuple[str | bytes, ...] = ()  # paths or bytes, one for each `PLACE` in the contents
    folder: str = ""  # where those paths start
    notes: tuple[str, ...] = ()  # on how the images were placed


def chat_of(example: Example) -> Chat:
    """Converts an example to a `Chat`, and refuses one whose messages are malformed."""
    fields = example.fields
    turns = turns_of(example)
    has_images = "images" in fields or has_image_parts(turns)
    placed = place_images(turns, list(map(role_of, turns)), fields.get("images")) if has_images else PlacedImages(turns)
    messages = _linked(placed.turns)
    if (system := text_of(fields, "system")).strip() and messages[0] != _turn("system", system):
        messages.insert(0, _turn("system", system))
    options = _options(fields)
    # OpenAI's older `functions` stand in for `tools`, and so do tools among the options.
    given = {key: listed(fields, key) for key in ("tools", "functions")}
    given["chat_template_kwargs.tools"] = listed({"tools": options.pop("tools", "")}, "tools")
    offers = {key: list(map(tool_of, tools)) for key, tools in given.items() if tools}
    tools = next(iter(offers.values()), [])
    unused = [key for key, others in offers.items() if others != tools]
    return Chat(messages, tools, options, tuple(unused), placed.images, example.folder, placed.notes)


def turns_of(example: Example) -> list[Message]:
    """Returns an example's turns as it gives them, under the usual keys."""
    fields = example.fields
    if example.shape == ALPACA:
        texts = text_of(fields, "instruction"), text_of(fields, "input")
        request = "\n".join(text for text in texts if text.strip())
        turns = [*_history(fields), _turn("user", request), _turn("assistant", text_of(fields, "output"))]
    elif example.shape == COMPLETION:
        prompt = [turn | {"weight": 0} for turn in side_of(fields, "prompt", "user")]
        turns = prompt + side_of(fields, "completion", "assistant")
    else:
        turns = listed(fields, example.shape.needs[0])
        require(turns, f"{example.shape.needs[0]} must be a list that is not empty")
    require(len(turns) <= MAX_MESSAGES, f"a chat may have {MAX_MESSAGES:,} messages, and this one has {len(turns):,}")
    return [_keyed(turn) for turn in turns]


def role_of(turn: Message) -> str | None:
    """Returns the standard name of a turn's role, or None if it has no known one."""
    return _ROLES.get(folded(str(turn.get("role"))))


def text_of(fields: dict[str, Any], key: str) -> str:
    """Returns a field as text, or an empty string if it is missing. A number is accepted, as answers often are."""
    value = fields.get(key, "")
    require(isinstance(value, str | int | float), f"{key} must be a string, not {value!r:.40}")
    if isinstance(value, str):
        return value
    return json.dumps(value) if value == value else ""  # pandas writes an empty cell as NaN


def listed(fields: dict[str, Any], key: str) -> list[Any]:
    """Returns a field as a list, parsing it if it is text. A missing or blank field gives an empty list."""
    value = parsed(fields.get(key, ""))
    if not isinstance(value, list) and is_blank(value):
        return []
    value = [value] if isinstance(value, dict) and key in ("tools", "functions", "tool_calls") else value
    require(isinstance(value, list), f"{key} must be a list, not {value!r:.40}")
    return value


def holds_messages(value: Any) -> bool:
    """Returns whether a prompt or a completion is one or more messages, as opposed to plain text."""
    # A table can only hold a list of messages as text.
    if isinstance(value, str) and value.startswith("[") and isinstance(turns := parsed(value), list):
        return bool(turns) and all(map(_is_turn, turns))
    return isinstance(value, list) or _is_turn(value)


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and (value.keys() >= _PLAIN_KEYS or value.keys() >= _KEYS.keys())


def _options(fields: dict[str, Any]) -> dict[str, Any]:
    """Returns the template's variables: the row's chat_template_kwargs, and options with fields of their own."""
    nested = parsed(fields.get("chat_template_kwargs"))
    nested = {} if not isinstance(nested, dict) and is_blank(nested) else nested
    require(isinstance(nested, dict), f"chat_template_kwargs must be a JSON object, not {nested!r:.40}")
    options = {key: parsed(fields[key]) for key in OPTIONS if key in fields and fields[key] not in ("", [])}
    options = {key: value for key, value in options.items() if value == value}  # pandas writes an empty cell as NaN
    options |= {key: value for key, value in nested.items() if value is not None}
    if (switch := truth_of(options.get("enable_thinking"))) is not None:
        options["enable_thinking"] = switch  # a table's "false" would be true in a template
    return options


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def side_of(fields: dict[str, Any], key: str, role: str) -> list[Message]:
    """Returns a prompt or a completion as messages. Plain text becomes one message of that role."""
    if _is_turn(fields.get(key)):
        return [_keyed(fields[key])]
    if holds_messages(fields.get(key)):
        return [_keyed(turn) for turn in listed(fields, key)]
    return [_turn(role, text_of(fields, key))]


def _history(fields: dict[str, Any]) -> list[Message]:
    turns = []
    for pair in listed(fields, "history"):
        require(isinstance(pair, list) and len(pair) == 2, "history must be a list of [request, reply] pairs")
        turns += [_turn("user", pair[0]), _turn("assistant", pair[1])]
    return turns


def _keyed(turn: Any) -> Message:
    """Returns a turn with the usual names for its keys, and without its nulls."""
    turn = parsed(turn)
    require(isinstance(turn, dict), "each message must be an object with a role and a content")
    keyed: Message = {}
    for name, value in turn.items():
        if value is not None:  # tables saved as JSON fill in nulls, which templates would take for values
            key = _KEYS.get(folded(name), folded(name))
            require(key != "content" or keyed.get(key, "") in ("", value), "a message has two contents that differ")
            keyed[key] = value
    return keyed


def _linked(turns: list[Message]) -> list[Message]:
    """Converts turns to messages, gives each tool call an id, and links each result to its call.

    Some templates need those links, and ids of nine letters and digits.
    """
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
            messages[-1] = _merged(messages[-1], message)
            unanswered += message["tool_calls"]
            continue
        else:
            unanswered = list(message.get("tool_calls", ()))
        messages.append(message)
    return messages


def _merged(reply: Message, call: Message) -> Message:
    require(
        reply.get("weight", 1) == call.get("weight", 1),
        "a function_call and the turn before it are one reply, so both must be learned or neither",
    )
    merged = call | reply | {"tool_calls": reply.get("tool_calls", []) + call["tool_calls"]}
    for key in ("content", *REASONING):
        if call.get(key) and not reply.get(key):
            merged[key] = call[key]
        elif call.get(key):
            texts = [*_as_list(reply[key]), *_as_list(call[key])]
            merged[key] = texts if key == "content" else "\n".join(texts)
    return merged


def _as_list(content: str | list[str]) -> list[str]:
    return content if isinstance(content, list) else [content]


def _is_call(turn: Message) -> bool:
    return folded(str(turn.get("role"))) == "function_call"


def _message(turn: Message) -> Message:
    """Converts one turn to a message with a standard role, content, calls and weight."""
    role = role_of(turn)
    require(role, f"a message's role is {turn.get('role')!r:.40}, but must be one of: {', '.join(_ROLES)}")
    message = {key: value for key, value in turn.items() if key not in ("tool_calls", "function_call", *SWITCHES)}
    message["role"] = role
    _check_fields(message)
    content, calls = turn.get("content"), listed(turn, "tool_calls")
    if _is_call(turn):
        content, own = words_and_calls(content)
        calls = calls + [call for call in own if call not in calls]
    elif not is_blank(turn.get("function_call")):
        older = list(map(call_of, words_and_calls(turn["function_call"])[1]))
        names = [call_of(call)["name"] for call in calls]  # some servers give a call in both fields
        calls = calls + [call for call in older if call["name"] not in names]
    if role == "assistant" and not content and isinstance(message.get("refusal"), str):
        content = message.pop("refusal") or content  # OpenAI keeps a reply that declines apart
    if role == "assistant" and isinstance(content, list):
        content, thoughts, own = split_parts(content)
        calls = calls + own
        if thoughts:
            earlier = [message.pop(key) for key in REASONING if message.get(key)]
            message["reasoning_content"] = "\n".join(dict.fromkeys(earlier + thoughts))
    message["content"] = content_of("" if content is None and calls else content, role == "tool")
    if (weight := _weight(turn | {"role": role})) is not None:
        message["weight"] = weight
    return message | {"tool_calls": [call_of(call) for call in calls]} if calls else message


def _check_fields(message: Message) -> None:
    """Refuses a message whose extra fields change its meaning, such as an image or a label that marks it as bad."""
    for key in sorted(message.keys() - _PLAIN_KEYS):
        value = message[key]
        if meaning_of(key) == Meaning.MEDIA:
            check_media(f"messages.{key}", value)
        elif (label := label_of(key, value)) is not None:
            require(label or message["role"] != "assistant", f"a message's {key} is {value}. {_USE_WEIGHT}")
        elif meaning_of(key) == Meaning.PREFERENCE and isinstance(value, str | list | dict):
            require(is_blank(value), preference_problem(f"messages.{key}"))
        elif key in REASONING:
            require(isinstance(value, str) or not value, f"a message's {key} must be a string, not {value!r:.40}")
        elif meaning_of(key) == Meaning.MASK:
            require(
                is_blank(value), f"a message has a {key}, which could mean either to learn it or not. {_USE_WEIGHT}"
            )


def _weight(turn: Message) -> int | None:
    """Returns 1 if the turn's switches say to learn it, 0 if any says not to, and None if it has none."""
    switches = switches_of(turn)
    if not switches:
        return None
    is_learned = all(switches.values())
    # OpenAI's and ms-swift's switches only apply to replies. In other tools, they make any turn a target.
    asking = sorted(switches.keys() - {"weight", "loss", "loss_scale"})
    if is_learned and asking and turn["role"] != "assistant":
        raise HeadraceError(
            f"a {turn['role']} message's {asking[0]} asks for it to be learned, but only replies are. "
            "Turn it off, or give the rendered chat as `text` to learn all of it."
        )
    return int(is_learned)
