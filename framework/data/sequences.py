"""Tokenises one sequence, from a text, a chat or token ids, and labels the tokens that are to be learned.

Worker processes run this too, so nothing here imports torch.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from framework.data.chat.messages import Chat, chat_of, holds_messages, listed, text_of
from framework.data.chat.renderer import ChatRenderer, ReplySpan
from framework.data.images.expansion import Expanded, Expander, check_chat
from framework.data.pieces import TextPiece, pieces
from framework.data.reading.shapes import (
    ALPACA,
    COMPLETION,
    MASKS,
    OPTIONS,
    TEXT,
    TOKENS,
    Example,
)
from framework.data.reading.values import is_blank
from framework.data.rows import IGNORE, Row
from framework.errors import HeadraceError, require

EMPTY = "were dropped, since their text, prompt or reply is empty"

_TAIL = 16  # how many tokens of blank space may follow a text's own EOS
_PAST_THE_EMBEDDING = (
    "If that token was added to the tokenizer, name it in model.add_tokens, which gives it a row. Otherwise the "
    "tokenizer is another model's: check model.tokenizer, or whatever made the ids."
)


class Encoded(NamedTuple):
    """One example's row, and what to tell the user about it."""

    row: Row | None  # cut to seq_len, unless it is a piece of plain text. None if it is dropped
    length: int = 0  # before the cut
    notes: Sequence[str] = ()  # each completes a sentence that starts "3 of 10 rows"
    stop_tokens: Sequence[int] = ()
    mid_turn_tokens: Sequence[int] = ()  # tokens that can end a turn, after which a reply of this row goes on
    losses: Sequence[str] = ()  # notes on text that the row lacks
    unused: Sequence[str] = ()  # fields that turned out to have no effect
    label: str | None = None  # the name of its verdict or class
    rejected: tuple[Row, int] | None = None  # of a pair, with its length before the cut. `row` is the chosen one

    @property
    def sequences(self) -> list[tuple[Row, int]]:
        """Each row to store, with its length before the cut."""
        if self.row is None:
            return []
        return [(self.row, self.length), *filter(None, [self.rejected])]


@dataclass(frozen=True)
class SequenceEncoder:
    """Tokenises examples of the plain shapes, and cuts them to `seq_len`."""

    tokenizer: Callable[[], Any]  # not called for rows of token ids
    vocabulary: int
    seq_len: int
    like_processor: bool = False  # in a run with images, chats are tokenised as the model's processor would do it
    expander: Expander | None = None  # of a source that has images

    def __call__(self, example: Example) -> Encoded:
        shape, fields = example.shape, example.fields
        if shape == TOKENS:
            return self._token_row(fields)
        if lacks_text(example):
            return Encoded(None, notes=[EMPTY])
        if shape == TEXT:
            require(isinstance(fields["text"], str), "text must be a string")
            ids = self.document(pieces([fields["text"]]))
            return self.cut(ids, ids)
        if shape == COMPLETION and "images" not in fields and not self.tokenizer().chat_template:
            extras = {key for key in shape.takes if not is_blank(fields.get(key))}
            if extras <= {"chat_template_kwargs", *OPTIONS} and not any(holds_messages(fields[k]) for k in shape.needs):
                encoded = self._continuation(text_of(fields, "prompt"), text_of(fields, "completion"))
                return encoded._replace(unused=sorted(extras))
        return self.chat(chat_of(example))

    def _token_row(self, fields: dict[str, Any]) -> Encoded:
        """Checks a row that is already tokenised, applies its masks to the labels, and removes its padding."""
        ids = self.checked("input_ids", integers(fields, "input_ids"))
        labels = self.checked("labels", integers(fields, "labels"), IGNORE) if "labels" in fields else ids
        require(len(labels) == len(ids), f"there are {len(ids)} input_ids but {len(labels)} labels")
        masks = {key: _mask(fields, key) for key in MASKS if key in fields}
        for key, mask in masks.items():
            require(len(mask) == len(ids), f"there are {len(ids)} input_ids, but {key} has {len(mask)} values")
            labels = np.where(mask, labels, IGNORE)
        real = masks.get("attention_mask", slice(None))
        return self.cut(ids[real], labels[real])

    def chat(self, chat: Chat) -> Encoded:
        """Renders a chat, and labels the tokens of its replies."""
        check_chat(chat, has_expander=self.expander is not None)
        text, spans, endings, notes, losses, unused = self._renderer(chat)
        expanded = self.expander(text, chat.images, chat.folder) if self.expander and chat.images else None
        if expanded:
            text, notes = expanded.text, [*notes, *chat.notes, *expanded.notes]
            spans = (span._replace(start=expanded.moved(span.start), stop=expanded.moved(span.stop)) for span in spans)
        ids, starts, stops = self._with_offsets(text, in_pieces=not expanded)
        if self.like_processor and (bos := self._lacking_bos(text)):
            ids, starts, stops = _joined([bos, ids]), np.insert(starts, 0, -1), np.insert(stops, 0, -1)
        labels = np.full(len(ids), IGNORE, np.int32)
        stop_tokens, mid_turn = set(), set()
        kept = stops[: self.seq_len].max(initial=0)  # how many characters are left after the cut to seq_len
        for span in spans:
            if span.start >= kept:
                break
            inside = _inside(span, starts, stops)
            labels[inside] = ids[inside]
            if span.unclosed:
                notes.append(endings.unclosed)
            if span.end and len(inside) and span.stop <= kept and inside[-1] < self.seq_len:
                if not text.endswith(span.end, 0, span.stop):
                    labels[inside[-1]] = self._id_of(span.end)
                if span.end not in endings.not_stops:
                    stop_tokens.add(int(labels[inside[-1]]))
            mid_turn |= {token for token in endings.ambiguous if token in text[span.start : span.stop - 1]}
        notes += [f"have a reply that goes on after {token}, so that is not made a stop token" for token in mid_turn]
        encoded = self.cut(ids, labels)._replace(
            notes=list(dict.fromkeys(notes)),
            stop_tokens=sorted(stop_tokens),
            mid_turn_tokens=sorted(map(self._id_of, mid_turn)),
            losses=losses,
            unused=[*chat.unused, *unused],
        )
        return self._with_images(encoded, expanded, starts, stops) if expanded else encoded

    def _with_images(self, encoded: Encoded, expanded: Expanded, starts: np.ndarray, stops: np.ndarray) -> Encoded:
        assert encoded.row is not None
        if (row := expanded.cut(encoded.row, starts, stops)) is None:
            note = f"were dropped, since their images do not fit in data.seq_len={self.seq_len}"
            note += ". Raise that, or give images fewer tokens with data.processor"
            return Encoded(None, encoded.length, [note])
        return encoded._replace(row=row)

    def _id_of(self, token: str) -> int:
        ids = np.array([self.tokenizer().convert_tokens_to_ids(token)])
        return int(self.checked("the template's tokens", ids)[0])

    def _continuation(self, prompt: str, completion: str) -> Encoded:
        """Tokenises a prompt and its completion as one text, with no chat template, and labels the completion."""
        body, _, stops = self._with_offsets(prompt + completion)
        labels = body.copy()
        labels[np.flatnonzero(stops <= len(prompt))] = IGNORE
        head, tail = self._head(body), self._tail(body)
        ids = _joined([head, body, tail])
        labels = _joined([[IGNORE] * len(head), labels, tail])
        ends = [] if self._eos is None else [self._eos]
        return self.cut(self.checked("the text's tokens", ids), labels)._replace(stop_tokens=ends)

    def document(self, parts: Iterable[TextPiece]) -> np.ndarray:
        """Tokenises a text piece by piece. The BOS, if the tokenizer uses one, and the EOS are added unless present."""
        runs: list[Any] = []
        for piece in parts:
            ids = self._piece(piece)
            head = [] if piece.before else self._head(ids)
            tail = self._tail(ids) if piece.last else []
            runs.append(np.array(head + ids + tail, np.int32))
        return self.checked("the text's tokens", _joined(runs))

    def as_tokenizer_does(self, text: str) -> np.ndarray:
        """Returns the ids that `tokenizer(text)` gives, but works a piece at a time."""
        before, after = self._around
        return self.checked("the text's tokens", _joined([before, *map(self._piece, pieces([text])), after]))

    def _piece(self, piece: TextPiece) -> list[int]:
        ids = self._ids(piece.before + piece.text)
        if not piece.before:
            return ids
        context = self._ids(piece.before)
        return ids[len(context) :] if ids[: len(context)] == context else self._ids(piece.text)

    def _with_offsets(self, text: str, in_pieces: bool = True) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the text's token ids, and the characters at which each token starts and stops.

        Offsets end with the piece that reaches `seq_len`, since later tokens are cut off. An image's long run of
        tokens has no safe place for a cut, so a text with images is not taken `in_pieces`.
        """
        runs: list[np.ndarray] = []
        tokenizer, offsets, done = self.tokenizer(), [np.empty((0, 2), np.int64)], 0
        require(tokenizer.is_fast, "finding the replies needs a tokenizer that gives offsets (a tokenizer.json)")
        text.encode()  # raises for a surrogate, for which the tokenizer has only a TypeError
        for piece in pieces([text]) if in_pieces else [TextPiece(text, "", True)]:
            found = tokenizer(
                piece.before + piece.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            )
            places = np.array(found["offset_mapping"], np.int64).reshape(-1, 2) - len(piece.before)
            own = places[:, 1] > 0 if piece.before else slice(None)
            if sum(map(len, runs)) < self.seq_len:
                offsets.append(places[own] + done)
            runs.append(np.array(found["input_ids"], np.int32)[own])
            done += len(piece.text)
        starts, stops = np.concatenate(offsets).T
        return self.checked("the row's tokens", _joined(runs)), starts, stops

    def _ids(self, text: str) -> list[int]:
        text.encode()
        if self._backend:
            return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self.tokenizer().encode(text, add_special_tokens=False, verbose=False)

    def _head(self, ids: Any) -> list[int]:
        """Returns the BOS to put before these tokens, or nothing if they have it or the tokenizer uses none."""
        return [] if list(ids[:1]) == self._opening else self._opening

    def _tail(self, ids: Any) -> list[int]:
        """Returns the EOS to put after these tokens, or nothing if they end with one."""
        if self._eos is None:
            return []
        last = [int(token) for token in ids[-_TAIL:]]
        if self._eos in last:
            # Blank space may follow it, as the line break at the end of a rendered chat does.
            after = last[len(last) - last[::-1].index(self._eos) :]
            if not self.tokenizer().decode(after).strip():
                return []
        return [self._eos]

    def cut(self, ids: np.ndarray, labels: np.ndarray) -> Encoded:
        """Makes a row of the first `seq_len` tokens."""
        kept = ids[: self.seq_len]
        return Encoded(Row(kept, kept if labels is ids else labels[: self.seq_len].astype(np.int32)), len(ids))

    def checked(self, what: str, ids: np.ndarray, also: int = 0) -> np.ndarray:
        """Returns the ids as int32, and refuses any outside the vocabulary, other than `also`."""
        is_outside = (ids < 0) | (ids >= self.vocabulary)
        if len(outside := ids[is_outside & (ids != also)]):
            problem = f"{what} hold {outside[0]}, but the model's token ids run from 0 to {self.vocabulary - 1}"
            raise HeadraceError(f"{problem}. {_PAST_THE_EMBEDDING}" if outside[0] > 0 else problem)
        return ids.astype(np.int32, copy=False)

    @cached_property
    def _backend(self) -> Any:
        """The fast tokenizer's back end, if any. It can skip the offsets, which are a third of the work."""
        tokenizer = self.tokenizer()
        tokenizer("a")  # turns off any truncation and padding that it was saved with
        return tokenizer.backend_tokenizer if tokenizer.is_fast else None

    @cached_property
    def _opening(self) -> list[int]:
        return opening_of(self.tokenizer())

    @cached_property
    def _lacking_bos(self) -> Callable[[str], list[int]]:
        return lacking_bos(self.tokenizer())

    @cached_property
    def _around(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and those that it puts after it."""
        encoded = self.tokenizer()("a", return_special_tokens_mask=True)
        own = [at for at, is_special in enumerate(encoded["special_tokens_mask"]) if not is_special]
        return encoded["input_ids"][: own[0]], encoded["input_ids"][own[-1] + 1 :]

    @cached_property
    def _eos(self) -> int | None:
        return self.tokenizer().eos_token_id

    @cached_property
    def _renderer(self) -> ChatRenderer:
        return ChatRenderer(self.tokenizer())


def opening_of(tokenizer: Any) -> list[int]:
    """Returns the special token that the tokenizer puts before a text, usually the BOS, as a list of one or none."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    return encoded["input_ids"][:1] if encoded["special_tokens_mask"][:1] == [1] else []


def lacking_bos(tokenizer: Any) -> Callable[[str], list[int]]:
    """Returns a function that gives the BOS which a processor puts before a rendered chat, unless the chat has it."""
    opening, bos = opening_of(tokenizer), tokenizer.bos_token
    return lambda text: [] if bos and text.startswith(bos) else opening


def lacks_text(example: Example) -> bool:
    """Tells whether an example's text, prompt or reply is empty. A prompt that has images needs no words."""

    def blank(key: str) -> bool:
        if key in ("prompt", "instruction") and "images" in example.fields:
            return False
        value = example.fields.get(key, "")
        if isinstance(value, str):
            return not value.strip()
        return value != value or (value == [] and key == "completion")  # pandas writes an empty cell as NaN

    if example.shape == ALPACA:
        return blank("output") or (blank("instruction") and blank("input"))
    return any(map(blank, example.shape.needs))


def _inside(span: ReplySpan, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Returns the indexes of the tokens that overlap a span of characters."""
    stops_after_start = span.start < stops
    # The offsets of a token of spaces may have been trimmed to no width, so that it starts where it stops.
    starts_before_stop = (starts < span.stop) | (stops == span.stop)
    return np.flatnonzero(stops_after_start & starts_before_stop)


def _joined(runs: Iterable[Any]) -> np.ndarray:
    return np.concatenate([np.asarray(run, np.int32) for run in runs])


def _mask(fields: dict[str, Any], key: str) -> np.ndarray:
    values = integers(fields, key)
    # Other tools write weights in a mask, or the numbers of the documents that are packed into the row.
    require(((values == 0) | (values == 1)).all(), f"{key} must hold only 0 and 1")
    return values != 0


def integers(fields: dict[str, Any], key: str) -> np.ndarray:
    """Returns a field that lists whole numbers as an array, which is empty if the field is missing."""
    values = listed(fields, key)
    kinds = set(map(type, values))
    allowed = {int, float, bool} if key in MASKS else {int, float}
    whole = kinds <= allowed and (float not in kinds or all(value % 1 == 0 for value in values))
    require(whole, f"{key} must be a list of whole numbers")
    with contextlib.suppress(OverflowError):
        return np.array(values if float not in kinds else list(map(int, values)), np.int64)
    return np.array(values, object)
