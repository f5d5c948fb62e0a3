"""The shapes that a row may have, for each kind of objective, and the example that a row is read into."""

from functools import lru_cache
from typing import Any, NamedTuple

from framework.objectives import config as kinds

MASKS = ("attention_mask", "completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
OPTIONS = ("enable_thinking", "reasoning_effort", "documents")  # of a chat template, in fields of their own
_CHAT = ("system", "tools", "functions", "chat_template_kwargs", *OPTIONS, "images")
SIDES = ("chosen", "rejected")


class Shape(NamedTuple):
    """A kind of row: the fields that it needs, and those that it takes if they are there."""

    name: str
    needs: tuple[str, ...]
    takes: tuple[str, ...] = ()
    kind: str = kinds.TEXT  # of the objectives that read it
    base: "Shape | None" = None  # the shape that it adds a label or a second reply to

    @property
    def plain(self) -> "Shape":
        """The shape by which each of its sequences is tokenised."""
        return self.base or self


def _paired(name: str, base: Shape, *prompt: str) -> Shape:
    return Shape(name, (*prompt, *SIDES), base.takes, kinds.PAIRS, base)


def _labelled(base: Shape, kind: str) -> Shape:
    takes = ("attention_mask",) if base == TOKENS and kind == kinds.CLASSES else base.takes
    return Shape(f"{base.name} with a label", (*base.needs, "label"), takes, kind, base)


TOKENS = Shape("token ids", ("input_ids",), ("labels", *MASKS))
MESSAGES = Shape("messages", ("messages",), _CHAT)
SHAREGPT = Shape("ShareGPT", ("conversations",), _CHAT)
ALPACA = Shape("Alpaca", ("instruction", "output"), ("input", "history", *_CHAT))
COMPLETION = Shape("prompt and completion", ("prompt", "completion"), _CHAT)
TEXT = Shape("text", ("text",))
PLAIN = Shape("plain text", ())  # a piece of a file that is one document

TOKEN_PAIR = Shape("pairs of token ids", ("chosen_ids", "rejected_ids"), ("prompt_ids",), kinds.PAIRS, TOKENS)
IMPLICIT_PAIR = _paired("chosen and rejected", COMPLETION)
_PAIRS = (
    TOKEN_PAIR,
    _paired("prompt, chosen and rejected", COMPLETION, "prompt"),
    _paired("messages, chosen and rejected", MESSAGES, "messages"),
    _paired("ShareGPT pairs", SHAREGPT, "conversations"),
    _paired("Alpaca pairs", ALPACA, "instruction"),
    IMPLICIT_PAIR,
)

# The first that fits wins: data sets often carry a rendered `text` or a `prompt` beside the fields it was made from.
SHAPES = (
    *(TOKENS, MESSAGES, SHAREGPT, ALPACA, COMPLETION, TEXT),
    *_PAIRS,
    *(_labelled(base, kinds.VERDICTS) for base in (TOKENS, MESSAGES, SHAREGPT, ALPACA, COMPLETION)),
    *(_labelled(base, kinds.CLASSES) for base in (TOKENS, MESSAGES, SHAREGPT, TEXT)),
)
FIELDS = tuple(dict.fromkeys(field for shape in SHAPES for field in shape.needs + shape.takes))


class Example(NamedTuple):
    """A row of a known shape, ready to be tokenised."""

    where: str
    shape: Shape
    fields: dict[str, Any]  # under their usual names, with no nulls
    size: int  # in characters
    left_out: tuple[str, ...] = ()  # fields that look like a part of the prompt, and are not used
    unused: tuple[str, ...] = ()  # the other fields that are not used
    dropped_by: str | None = None  # a label or a weight that says not to learn the row
    folder: str = ""  # of its file, where the paths of its images start
    images_field: str | None = None  # what the data calls `images`, if the row has that


@lru_cache(1024)
def folded(name: str) -> str:
    """Normalises a field's name, so that letter case, spaces and a byte-order mark do not matter."""
    return "_".join(name.replace("\ufeff", "").casefold().split())
