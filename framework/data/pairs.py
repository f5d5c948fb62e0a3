"""Tokenises a preference row into its chosen and its rejected sequence, each a prompt and one reply."""

from typing import Any

import numpy as np

from framework.data.chat.messages import holds_messages, text_of
from framework.data.chat.sides import sides_of
from framework.data.pieces import pieces
from framework.data.reading.shapes import COMPLETION, IMPLICIT_PAIR, SIDES, TOKEN_PAIR, Example
from framework.data.reading.values import is_blank, is_empty, parsed
from framework.data.rows import IGNORE, Row
from framework.data.sequences import EMPTY, Encoded, SequenceEncoder, integers
from framework.errors import require

_EQUAL = "were dropped, since chosen and rejected are the same"
_NO_PROMPT = "have no prompt, since chosen and rejected start differently. data.columns.prompt names one"
_SPELLED_SIDE = "have one side of text, and one that is the JSON of a message and is read as that message"
_LEAST_PROMPT = 5  # characters. Two replies may well share fewer, such as "The "
_REMARKS = ("notes", "stop_tokens", "mid_turn_tokens", "losses", "unused")  # what `Encoded` tells of each side


def encode_pair(example: Example, encode: SequenceEncoder) -> Encoded:
    """Tokenises both sides of a pair. It is dropped if either is empty, or if nothing tells them apart."""
    fields = {key: _turn_or_value(value) for key, value in example.fields.items()}
    has_spelled_side = any(fields.get(side) is not example.fields.get(side) for side in SIDES)
    example = example._replace(fields=fields)
    replies = [fields.get(key) for key in example.shape.needs[-2:]]
    require(bool not in map(type, replies), "chosen and rejected must each hold a reply, and not true or false")
    if any(map(is_empty, replies)):
        return Encoded(None, notes=[EMPTY])
    if example.shape == TOKEN_PAIR:
        return _of_ids(fields, encode)
    are_strings = not any(map(holds_messages, replies))
    if example.shape == IMPLICIT_PAIR and are_strings:
        require("images" not in fields, "a pair with images needs a prompt, or two chats, and not two whole texts")
        return _of_texts(fields, encode)
    sides = sides_of(example)
    chosen, rejected = encode(sides.chosen), encode(sides.rejected)
    if are_strings and not encode.tokenizer().chat_template:
        chosen, rejected = _with_same_prompt(chosen, rejected), _with_same_prompt(rejected, chosen)
    pair = _joined(chosen, rejected, encode.seq_len)
    doubts = [_SPELLED_SIDE] if has_spelled_side and not all(map(holds_messages, replies)) else []
    return pair._replace(notes=[*doubts, *sides.notes, *pair.notes], losses=[*sides.losses, *pair.losses])


def _turn_or_value(value: Any) -> Any:
    """Parses a table's cell that spells one message, as LLaMA-Factory's sides are. Other values are unchanged."""
    if isinstance(value, str) and value.startswith("{") and holds_messages(turn := parsed(value)):
        return turn
    return value


def _of_ids(fields: dict[str, Any], encode: SequenceEncoder) -> Encoded:
    prompt, *replies = (encode.checked(key, integers(fields, key)) for key in ("prompt_ids", *TOKEN_PAIR.needs))
    wholes = [np.concatenate([prompt, reply]) for reply in replies]
    return _after(len(prompt) or _shared_tokens(*wholes), wholes, encode)


def _of_texts(fields: dict[str, Any], encode: SequenceEncoder) -> Encoded:
    """Tokenises two whole texts with no chat template. The tokens with which both start are the prompt."""
    texts = [text_of(fields, side) for side in SIDES]
    wholes = [encode.document(pieces([text])) for text in texts]
    pair = _after(_shared_tokens(*wholes), wholes, encode)
    has_prompt = texts[0][:_LEAST_PROMPT] == texts[1][:_LEAST_PROMPT]
    extras = [key for key in COMPLETION.takes if not is_blank(fields.get(key))]
    eos = encode.tokenizer().eos_token_id
    return pair._replace(
        notes=pair.notes if has_prompt else [*pair.notes, _NO_PROMPT],
        losses=[f"have a field {key!r}, which is left out, since whole texts get no chat template" for key in extras],
        stop_tokens=[] if eos is None else [eos],
    )


def _after(prompt: int, wholes: list[np.ndarray], encode: SequenceEncoder) -> Encoded:
    """Makes a pair of two whole sequences, whose targets are all but their first `prompt` tokens."""
    chosen, rejected = (encode.cut(ids, np.where(np.arange(len(ids)) < prompt, IGNORE, ids)) for ids in wholes)
    return _joined(chosen, rejected, encode.seq_len)


def _with_same_prompt(side: Encoded, other: Encoded) -> Encoded:
    """Makes a target of every token from where the sides differ.

    A prompt's last space may join the first word of one reply and not of the other. It must then count for both.
    """
    if side.row is None or other.row is None:
        return side
    ids, labels = side.row
    shared = _shared_tokens(ids, other.row.input_ids)
    return side._replace(row=Row(ids, np.concatenate([labels[:shared], ids[shared:]])))


def _joined(chosen: Encoded, rejected: Encoded, seq_len: int) -> Encoded:
    if chosen.row is None or rejected.row is None:
        return Encoded(None, notes=[note for side in (chosen, rejected) if side.row is None for note in side.notes][:1])
    if np.array_equal(chosen.row.input_ids, rejected.row.input_ids):
        is_cut = max(chosen.length, rejected.length) > seq_len
        note = f"{_EQUAL} once cut to data.seq_len={seq_len}" if is_cut else _EQUAL
        return Encoded(None, notes=[note], losses=_of_both("losses", chosen, rejected))
    remarks: dict[str, Any] = {name: _of_both(name, chosen, rejected) for name in _REMARKS}
    return chosen._replace(rejected=(rejected.row, rejected.length), **remarks)


def _of_both(name: str, *sides: Encoded) -> list[Any]:
    """Joins the sides' remarks of one name, so that the pair counts once for each."""
    return list(dict.fromkeys(remark for side in sides for remark in getattr(side, name)))


def _shared_tokens(first: np.ndarray, second: np.ndarray) -> int:
    """Counts the tokens with which both start."""
    shorter = min(len(first), len(second))
    return int(np.flatnonzero(first[:shorter] != second[:shorter]).min(initial=shorter))
