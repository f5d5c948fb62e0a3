"""Turns a data file into rows of token ids and labels."""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from framework.data.chat import ChatEncoder
from framework.data.files import holds_records, read_text, records
from framework.errors import HeadraceError, require
from framework.model.batch import IGNORE

log = logging.getLogger(__name__)

_PIECE = 1 << 20  # in characters. A tokenizer needs over a hundred bytes for each that it takes at once
_LINE_START = re.compile(r"\S\n(?=\S)")  # a cut here changes no token of a byte-level tokenizer
_MASKS = ("attention_mask", "completion_mask", "assistant_masks", "loss_mask")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Row(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray  # unshifted

    @property
    def has_targets(self) -> bool:
        return bool((self.labels[1:] != IGNORE).any())


@dataclass(frozen=True)
class RowReader:
    tokenizer: Callable[[], Any]  # not called for rows of token ids
    vocabulary: int
    seq_len: int
    encoding: str | None = None

    def __call__(self, name: str) -> list[Row]:
        text = read_text(name, self.encoding)
        require(text.strip(), f"{name} is empty")
        rows, cut, is_json = [], 0, holds_records(name, text)
        for row in self._records(name, text) if is_json else self._windows(name, text):
            cut += len(row.input_ids) > self.seq_len
            rows.append(Row(row.input_ids[: self.seq_len].copy(), row.labels[: self.seq_len].copy()))
        without = sum(not row.has_targets for row in rows)
        advice = f"Raise data.seq_len from {self.seq_len}." if cut else "Chats need a reply, and rows two tokens."
        require(without < len(rows), f"{name} has no token to learn from. {advice}")
        form, tokens = "JSON" if is_json else "plain text", sum(len(row.input_ids) for row in rows)
        log.info("%s: %s, %s rows, %s tokens", name, form, f"{len(rows):,}", f"{tokens:,}")
        if cut:
            log.warning("%s: %d of %d rows were cut short to data.seq_len=%d", name, cut, len(rows), self.seq_len)
        if without:
            log.warning("%s: %d of %d rows have no token to learn from", name, without, len(rows))
        return rows

    def _windows(self, name: str, text: str) -> Iterator[Row]:
        """The file is one document. Blank space at its ends depends on the editor, and is left out."""
        try:
            ids = self._checked("the text's tokens", self._document(text.strip("\n").rstrip()))
        except HeadraceError as error:
            raise HeadraceError(f"{name}: {error}") from error
        for start in range(0, len(ids) - 1, self.seq_len):
            yield Row(ids[start : start + self.seq_len], ids[start : start + self.seq_len])

    def _records(self, name: str, text: str) -> Iterator[Row]:
        for where, fields in records(name, text):
            try:
                yield self._record({key.strip().lower(): value for key, value in fields.items() if value is not None})
            except HeadraceError as error:
                raise HeadraceError(f"{where}: {error}") from error

    def _record(self, fields: dict[str, Any]) -> Row:
        if "input_ids" in fields:
            return self._token_row(fields)
        if "messages" in fields:
            _require_unicode(fields["messages"])
            ids, in_reply = self._chat(fields["messages"], fields.get("tools") or None)
            checked = self._checked("the chat's tokens", ids)
            return Row(checked, np.where(in_reply, checked, IGNORE).astype(np.int32))
        found = ", ".join(list(fields)[:8])[:200] or "no fields"
        require("text" in fields, f"a row needs messages, text or input_ids, but this one has {found}")
        require(isinstance(fields["text"], str), "text must be a string")
        _require_unicode(fields["text"])
        checked = self._checked("the text's tokens", self._document(fields["text"]))
        return Row(checked, checked)

    def _token_row(self, fields: dict[str, Any]) -> Row:
        ids = self._checked("input_ids", _integers(fields, "input_ids"))
        labels = self._checked("labels", _integers(fields, "labels"), IGNORE) if "labels" in fields else ids
        require(len(labels) == len(ids), f"there are {len(ids)} input_ids but {len(labels)} labels")
        masks = {key: np.array(_integers(fields, key)) != 0 for key in _MASKS if key in fields}
        for key, mask in masks.items():
            require(len(mask) == len(ids), f"there are {len(ids)} input_ids, but {key} has {len(mask)} values")
            labels = np.where(mask, labels, IGNORE)
        real = masks.get("attention_mask", slice(None))
        return Row(ids[real], labels[real])

    def _document(self, text: str) -> np.ndarray:
        """With the tokenizer's BOS, if it uses one, and its EOS, each once."""
        tokenizer, parts, start = self.tokenizer(), [], 0
        while start < len(text):
            line = _LINE_START.search(text, start + _PIECE, start + 2 * _PIECE)
            stop = line.end() if line else start + 2 * _PIECE
            piece = tokenizer.encode(text[start:stop], add_special_tokens=False, verbose=False)
            parts.append(np.array(piece, np.int32))
            start = stop
        ids = np.concatenate([np.empty(0, np.int32), *parts])
        head = [] if ids[:1].tolist() == self._opening else self._opening
        tail = [] if tokenizer.eos_token_id in (None, *ids[-1:].tolist()) else [tokenizer.eos_token_id]
        return np.concatenate([np.array(head, np.int32), ids, np.array(tail, np.int32)])

    def _checked(self, what: str, values: Any, also: int = 0) -> np.ndarray:
        ids = np.asarray(values)
        if len(outside := ids[((ids < 0) | (ids >= self.vocabulary)) & (ids != also)]):
            raise HeadraceError(
                f"{what} hold {outside[0]}, but the model's token ids run from 0 to {self.vocabulary - 1}"
            )
        return ids.astype(np.int32)

    @cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text."""
        encoded = self.tokenizer()("a", return_special_tokens_mask=True)
        return encoded["input_ids"][:1] if encoded["special_tokens_mask"][0] else []

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer())


def _integers(fields: dict[str, Any], key: str) -> list[int]:
    values = fields[key]
    whole = isinstance(values, list) and all(type(v) is int or (type(v) is float and v.is_integer()) for v in values)
    require(whole, f"{key} must be a list of whole numbers")
    return [int(value) for value in values]


def _require_unicode(value: Any) -> None:
    if isinstance(value, str):
        require(not _SURROGATE.search(value), "the text holds half of a surrogate pair, as left by a cut emoji")
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            _require_unicode(part)
