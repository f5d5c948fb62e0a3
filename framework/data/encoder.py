"""Tokenises examples of every kind: plain ones, pairs, and those with a verdict or a class.

Worker processes run this too, so nothing here imports torch.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from framework.data.chat.messages import Chat, chat_of, text_of
from framework.data.images.expansion import NEEDS_PROCESSOR, Expander, refuse_reserved
from framework.data.labels import class_of, verdict_of
from framework.data.pairs import encode_pair
from framework.data.reading.fields import Meaning, meaning_of
from framework.data.reading.shapes import (
    COMPLETION,
    PLAIN,
    TEXT,
    TOKENS,
    Example,
    folded,
)
from framework.data.rows import IGNORE, ImageRow, Row, images_of
from framework.data.sequences import EMPTY, Encoded, SequenceEncoder, lacks_text
from framework.errors import HeadraceError
from framework.objectives.config import CLASSES, PAIRS, VERDICTS

_UNLEARNED_CLASS = (
    "have a label, which only objective=classify learns. To learn just the text, give data.ignore=[label]"
)


@dataclass(frozen=True)
class Encoder:
    """Turns each example into its row, or a pair into its two."""

    tokenizer: Callable[[], Any]  # not called for rows of token ids
    vocabulary: int
    seq_len: int
    reserved: Mapping[str, int] | None = None  # in a run with images, the tokens that stand for them, and their ids
    expander: Expander | None = None  # of a source that has images

    def __call__(self, examples: Iterable[Example]) -> list[Encoded]:
        """Encodes each example. An error names the place of the example that caused it."""
        encoded = []
        for example in examples:
            try:
                encoded.append(self._example(example))
                for row, _ in encoded[-1].sequences if self.reserved else ():
                    refuse_reserved(row, self.reserved or {})
            except HeadraceError as error:
                raise HeadraceError(f"{example.where}: {error}") from error
            except UnicodeEncodeError:
                problem = "the text holds half of a surrogate pair, as left by a cut emoji"
                raise HeadraceError(f"{example.where}: {problem}") from None
            except RecursionError:
                raise HeadraceError(f"{example.where}: the row is nested too deeply") from None
        return encoded

    def _example(self, example: Example) -> Encoded:
        shape = example.shape
        if shape == PLAIN:
            ids = self._sequence.document([example.fields["piece"]])
            return Encoded(Row(ids, ids), len(ids))
        if name := example.dropped_by:
            note = f"were dropped, since their {name!r} says not to learn them. data.ignore=[{folded(name)}] keeps them"
            is_verdict = meaning_of(folded(name)) is not Meaning.WEIGHT
            return Encoded(None, notes=[note + ", as good examples. objective=kto learns to avoid them" * is_verdict])
        if (name := example.images_field) and not self.expander:
            way = f"To train as if the field were not there, give data.ignore=[{folded(name)}]."
            raise HeadraceError(f"{name!r} holds {NEEDS_PROCESSOR}. {way}")
        if shape.kind == PAIRS:
            return encode_pair(example, self._sequence)
        if shape.kind in (VERDICTS, CLASSES):
            return self._labelled(example)
        encoded = self._sequence(example)
        has_class = shape == TEXT and "label" in map(folded, example.unused)
        return encoded._replace(notes=[*encoded.notes, _UNLEARNED_CLASS]) if has_class else encoded

    def _labelled(self, example: Example) -> Encoded:
        plain, label = example._replace(shape=example.shape.plain), example.fields.get("label")
        if lacks_text(plain):
            return Encoded(None, notes=[EMPTY])
        if example.shape.kind == VERDICTS:
            return self._judged(plain)._replace(label=verdict_of(label))
        encoded = self._classified(plain)
        if encoded.row is None:
            return encoded
        if not encoded.length:
            return Encoded(None, notes=[EMPTY])
        ids = encoded.row.input_ids
        row = ImageRow.of(ids, np.full_like(ids, IGNORE), images_of(encoded.row))
        return encoded._replace(row=row, label=class_of(label))

    def _judged(self, example: Example) -> Encoded:
        """Tokenises a reply that has a verdict. In a chat that is the last one, and earlier ones are context."""
        if example.shape in (TOKENS, COMPLETION):
            return self._sequence(example)
        chat = chat_of(example)
        # A reply that calls tools has several messages, all after the last request.
        requests = [at for at, message in enumerate(chat.messages) if message["role"] == "user"]
        return self._sequence.chat(_as_context(chat, max(requests, default=0)))

    def _classified(self, example: Example) -> Encoded:
        """Tokenises what has a class just as the trained classifier will be given it, so with no EOS added."""
        if example.shape == TOKENS:
            return self._sequence(example)
        if example.shape == TEXT:
            ids = self._sequence.as_tokenizer_does(text_of(example.fields, "text"))
            return self._sequence.cut(ids, ids)
        chat = chat_of(example)
        return self._sequence.chat(_as_context(chat, len(chat.messages)))

    @cached_property
    def _sequence(self) -> SequenceEncoder:
        return SequenceEncoder(self.tokenizer, self.vocabulary, self.seq_len, self.reserved is not None, self.expander)


def _as_context(chat: Chat, count: int) -> Chat:
    """Returns the chat with no targets in its first `count` messages."""
    context = [message | {"weight": 0} for message in chat.messages[:count]]
    return chat._replace(messages=context + chat.messages[count:])
