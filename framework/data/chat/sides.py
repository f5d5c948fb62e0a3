"""Splits a preference row into its two sides, each a prompt with one completion."""

from typing import Any, NamedTuple

from framework.data.chat.messages import REASONING, Message, holds_messages, role_of, side_of, turns_of
from framework.data.reading.shapes import ALPACA, COMPLETION, IMPLICIT_PAIR, SIDES, Example
from framework.data.reading.values import is_empty
from framework.errors import require

_DIFFERENT_PROMPTS = "have sides that differ before their replies, so these do not answer the same prompt"
_REPEATED_PROMPT = "have replies that both repeat the prompt. If they are whole texts, give data.ignore=[prompt]"
_SECOND_TURN = (
    "have a prompt that ends with the assistant's turn. Each reply is a further turn, and does not continue it"
)
_OWN_PROMPT = "have a prompt that is left out, since it differs from the one inside chosen and rejected"


class Sides(NamedTuple):
    """A pair as two examples of the shape `COMPLETION`, and what to tell the user about it."""

    chosen: Example
    rejected: Example
    notes: tuple[str, ...] = ()
    losses: tuple[str, ...] = ()


def sides_of(example: Example) -> Sides:
    """Finds a pair's prompt and its two replies, wherever its shape keeps them."""
    fields = example.fields
    has_messages = [holds_messages(fields[side]) for side in SIDES]
    if example.shape.plain == COMPLETION and not any(has_messages) and _is_text(example):
        # Strings stay strings, since they are joined as they are if there is no chat template.
        return _of_strings(example)
    require(all(has_messages) or example.shape != IMPLICIT_PAIR, "one of chosen and rejected is text, and one a chat")
    prompt = _prompt(example)
    chosen, rejected = (side_of(fields, side, "assistant") for side in SIDES)
    losses: tuple[str, ...] = ()
    if _opens_chat(chosen) or _opens_chat(rejected):
        require(_opens_chat(chosen) and _opens_chat(rejected), "one of chosen and rejected is a chat, and one a reply")
        if _is_text(example):
            losses = () if _is_quoted(prompt[-1:], chosen) else (_OWN_PROMPT,)
            prompt = []
        elif _repeats(prompt, chosen):
            prompt = []
        shared = _shared_turns(chosen, rejected)
        prompt, chosen, rejected = prompt + chosen[:shared], chosen[shared:], rejected[shared:]
        notes = (_DIFFERENT_PROMPTS,) if _opens_chat(chosen) or _opens_chat(rejected) else ()
    else:
        # A set that was made for fine-tuning too ends its chat with the chosen reply.
        if list(map(_comparable, prompt[-len(chosen) :])) == list(map(_comparable, chosen)):
            prompt = prompt[: -len(chosen)]
        notes = (_SECOND_TURN,) if prompt and role_of(prompt[-1]) == "assistant" == role_of(chosen[0]) else ()
    start = prompt if prompt or notes else ""  # bare replies with an empty prompt are dropped, as in fine-tuning
    return Sides(_completion(example, start, chosen), _completion(example, start, rejected), notes, losses)


def _of_strings(example: Example) -> Sides:
    prompt = example.fields.get("prompt", "")
    chosen, rejected = (example.fields[side] for side in SIDES)
    start = prompt.strip() if isinstance(prompt, str) else ""
    is_repeated = start and all(str(reply).lstrip().startswith(start) for reply in (chosen, rejected))
    notes = (_REPEATED_PROMPT,) if is_repeated else ()
    return Sides(_completion(example, prompt, chosen), _completion(example, prompt, rejected), notes)


def _completion(example: Example, prompt: Any, reply: Any) -> Example:
    extras = {key: example.fields[key] for key in COMPLETION.takes if key in example.fields}
    return example._replace(shape=COMPLETION, fields=extras | {"prompt": prompt, "completion": reply})


def _prompt(example: Example) -> list[Message]:
    """Returns the turns that the row gives apart from its two sides."""
    fields, shape = example.fields, example.shape.plain
    if shape == ALPACA:
        turns = turns_of(example._replace(shape=ALPACA))[:-1]  # the last is the output, which it lacks
        return turns if turns[-1]["content"] else []
    if example.shape == IMPLICIT_PAIR or is_empty(fields.get(shape.needs[0])):
        return []
    return side_of(fields, "prompt", "user") if shape == COMPLETION else turns_of(example._replace(shape=shape))


def _is_text(example: Example) -> bool:
    """Whether the prompt is a string. Beside whole chats, that is a copy of one request for people to read."""
    shape = example.shape.plain
    return shape == ALPACA or (shape == COMPLETION and not holds_messages(example.fields.get("prompt")))


def _opens_chat(turns: list[Message]) -> bool:
    return role_of(turns[0]) in ("system", "developer", "user")


def _is_quoted(prompt: list[Message], chat: list[Message]) -> bool:
    def quotes(turn: Message, text: str) -> bool:
        content = turn.get("content")
        return not isinstance(content, str) or text.strip() in content

    return all(any(quotes(turn, request["content"]) for turn in chat) for request in prompt)


def _repeats(prompt: list[Message], chat: list[Message]) -> bool:
    """Whether a chat has the prompt's turns in it already. It must have all of them or none."""
    turns = list(map(_comparable, chat))
    found = [_comparable(turn) in turns for turn in prompt if role_of(turn) != "assistant"]
    require(all(found) or not any(found), "chosen repeats only a part of the prompt. Give all of it there, or none.")
    return all(found)


def _shared_turns(chosen: list[Message], rejected: list[Message]) -> int:
    """Counts the turns with which both chats start. Each keeps its last turn, even if that is shared too."""
    most = min(len(chosen), len(rejected)) - 1
    return next((at for at in range(most) if _comparable(chosen[at]) != _comparable(rejected[at])), most)


def _comparable(turn: Message) -> tuple[Any, ...]:
    """Returns what a turn says, without fields such as ids, which may differ between the sides."""
    return role_of(turn), *(turn.get(key) or None for key in ("content", "tool_calls", "function_call", *REASONING))
