"""Splits long text into pieces to tokenise one at a time.

A tokenizer needs over a hundred bytes of memory for each character. The cuts are where no token is likely to cross.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PIECE = 1 << 17  # the least characters in a piece that is not the last, and half the most

_CONTEXT = 16
_CUTS = (re.compile(r"\S\n(?=\S)"), re.compile(r"\S(?= \S)"), re.compile(r"\w(?=[^\w\s'<|>])"))  # the safest first


class TextPiece(NamedTuple):
    """A part of a text, with what is needed to tokenise it as it would be within the whole."""

    text: str
    before: str  # the end of the previous piece, without which many tokenizers would start with a space
    last: bool


def pieces(chunks: Iterable[str], trim: bool = False) -> Iterator[TextPiece]:
    """Joins the chunks of a text, and yields it in pieces. The cuts do not depend on how it was chunked.

    With `trim`, blank space at the text's ends is left out, since editors differ in what they put there.
    """
    text, before = "", ""
    for chunk in chunks:
        at_start = not text and not before
        text += chunk.lstrip("\n") if trim and at_start else chunk
        start = 0
        while len(text) - start > 2 * PIECE:
            found = (cut.search(text, start + PIECE, start + 2 * PIECE) for cut in _CUTS)
            stop = next((match.end() for match in found if match), start + 2 * PIECE)
            yield TextPiece(text[start:stop], before, False)
            before, start = text[max(stop - _CONTEXT, start) : stop], stop
        text = text[start:]
    yield TextPiece(text.rstrip() if trim else text, before, True)
