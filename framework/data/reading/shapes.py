"""Tells from the names of a row's fields what kind of example it is."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from framework.data.reading.fields import Meaning, meaning_of, preference_problem, verdict
from framework.data.reading.values import is_blank
from framework.errors import HeadraceError, require

MASKS = ("attention_mask", "completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
OPTIONS = ("enable_thinking", "reasoning_effort", "documents")  # of a chat template, in fields of their own
_CHAT = ("system", "tools", "functions", "chat_template_kwargs", *OPTIONS)
_CONTEXT = ("input", "context")


class Shape(NamedTuple):
    """A kind of row: the fields that it needs, and those that it takes if they are there."""

    name: str
    needs: tuple[str, ...]
    takes: tuple[str, ...] = ()


TOKENS = Shape("token ids", ("input_ids",), ("labels", *MASKS))
MESSAGES = Shape("messages", ("messages",), _CHAT)
SHAREGPT = Shape("ShareGPT", ("conversations",), _CHAT)
ALPACA = Shape("Alpaca", ("instruction", "output"), ("input", "history", *_CHAT))
COMPLETION = Shape("prompt and completion", ("prompt", "completion"), _CHAT)
TEXT = Shape("text", ("text",))
PLAIN = Shape("plain text", ())  # a piece of a file that is one document

# The first that fits wins: data sets often carry a rendered `text` or a `prompt` beside the fields it was made from.
SHAPES = (TOKENS, MESSAGES, SHAREGPT, ALPACA, COMPLETION, TEXT)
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


@dataclass(frozen=True)
class Columns:
    """Matches the data's field names to the usual ones, following `data.columns` and `data.ignore`."""

    mapping: Mapping[str, str]  # from usual names to those of the data
    ignored: Collection[str] = ()  # names that are read as if they were not there

    def ignores(self, name: str) -> bool:
        """Tells whether `data.ignore` lists this field."""
        return folded(name) in self._ignored

    def find(self, names: Iterable[str]) -> dict[str, str]:
        """Maps each usual field to the name that stands for it, if any. Letter case only settles a tie."""
        found: dict[str, str] = {}
        for name in names:
            for field in self._fields_by_name.get(folded(name), ()):
                if field not in found or name == self.mapping.get(field, field):
                    found[field] = name
        return found

    def shape_of(self, fields: Iterable[str]) -> Shape | None:
        """Gives the first shape whose needs these usual fields meet."""
        present = set(fields)
        return next((shape for shape in self._shapes if present.issuperset(shape.needs)), None)

    def used(self, found: dict[str, str]) -> list[str]:
        """Lists the names among `found` that some row could need."""
        shapes = [shape for shape in self._shapes if found.keys() >= set(shape.needs)]
        wanted = {*self.mapping, *(field for shape in shapes for field in shape.needs + shape.takes)}
        return list(dict.fromkeys(name for field, name in found.items() if field in wanted))

    def has_a_say(self, name: str) -> bool:
        """Tells whether a field that no shape uses can change what a row means."""
        return meaning_of(folded(name)) is not None and not self.ignores(name)

    def example(self, where: str, row: dict[str, Any], size: int) -> Example:
        """Turns a row into an example. Raises if it has no known shape, or a field that cannot be honoured."""
        found = self.find(row)
        fields = {field: row[name] for field, name in found.items() if row[name] is not None}
        filled = any(value is not None for value in row.values())
        shape = self.shape_of(fields) or self.shape_of(found) or (None if filled else TEXT)
        if shape is None:
            raise self.unknown(where, list(row))
        used = {key: fields[key] for key in shape.needs + shape.takes if key in fields}
        names = {found[key] for key in used}
        example = Example(where, shape, used, size)
        if len(names) == len(row):
            return example
        others = {name: value for name, value in row.items() if name not in names and not self.ignores(name)}
        try:
            return _with_others(example, others, names)
        except HeadraceError as error:
            raise HeadraceError(f"{where}: {error}") from error
        except RecursionError:
            raise HeadraceError(f"{where}: the row is nested too deeply") from None

    def unknown(self, where: str, names: list[str]) -> HeadraceError:
        """Makes the error for a row of no known shape, with a hint at the setting that would help."""
        preferences = [name for name in names if self.has_a_say(name) and _is_preference(name)]
        if preferences and not any(map(_is_preference, self.mapping.values())):
            return HeadraceError(f"{where}: {preference_problem(preferences[0])}")
        needs = "; ".join(" and ".join(self.mapping.get(key, key) for key in shape.needs) for shape in self._shapes)
        found = ", ".join(repr(name)[1:-1][:40] for name in names[:12]) or "no fields"
        hint = (
            "output=response"
            if "instruction" in map(folded, names)
            else "prompt=question data.columns.completion=answer"
        )
        return HeadraceError(
            f"{where}: a row needs one of: {needs}. This one has {found}. "
            f"Other names can be given, as in data.columns.{hint}."
        )

    @cached_property
    def _fields_by_name(self) -> dict[str, list[str]]:
        fields: dict[str, list[str]] = {folded(name): [] for name in self.mapping.values()}
        for field, name in self.mapping.items():
            fields[folded(name)].append(field)
        usual = [field for field in FIELDS if field not in self.mapping and field not in self._ignored]
        return {field: [field] for field in usual} | fields

    @cached_property
    def _ignored(self) -> frozenset[str]:
        return frozenset(map(folded, self.ignored))

    @cached_property
    def _shapes(self) -> list[Shape]:
        """The shapes that a row may have. Naming a field that a shape needs chooses that shape."""
        return [shape for shape in SHAPES if self.mapping.keys() & set(shape.needs)] or list(SHAPES)


def _with_others(example: Example, others: dict[str, Any], names: set[str]) -> Example:
    """Sorts the fields that are not the shape's own. `names` are those that are, as the data spells them."""
    taken = {folded(name) for name in names}
    # A preference set that was made for fine-tuning too repeats the chosen reply in the usual fields.
    chosen = [value for name, value in others.items() if folded(name) == "chosen" and value]
    if chosen and chosen[0] == example.fields.get(example.shape.needs[-1]):
        taken.add("chosen")
    left_out, unused, dropped_by = [], [], None
    for name, value in others.items():
        if is_blank(value):
            continue
        key = folded(name)
        is_learned = verdict(name, key, value, example.fields, taken) if meaning_of(key) and example.fields else None
        if is_learned is False:
            dropped_by = name
        elif key in _CONTEXT and example.shape in (ALPACA, COMPLETION):
            left_out.append(name)
        elif is_learned is None:
            unused.append(name)
    return example._replace(left_out=tuple(left_out), unused=tuple(unused), dropped_by=dropped_by)


def _is_preference(name: str) -> bool:
    return meaning_of(folded(name)) == Meaning.PREFERENCE


@lru_cache(1024)
def folded(name: str) -> str:
    """Normalises a field's name, so that letter case, spaces and a byte-order mark do not matter."""
    return "_".join(name.replace("\ufeff", "").casefold().split())


def check_mapping(mapping: Mapping[str, str]) -> None:
    """Refuses a `data.columns` with an unknown key, or with keys that no shape has together."""
    for field, name in mapping.items():
        nearest = difflib.get_close_matches(field, FIELDS, 1, 0)[0]
        hint = f"data.columns.{name}={field}" if name in FIELDS else f"data.columns.{nearest}"
        require(field in FIELDS, f"There is no key data.columns.{field}. Did you mean {hint}?")
        require(name.strip(), f"data.columns.{field} is empty")
    require(
        any(mapping.keys() <= {*shape.needs, *shape.takes} for shape in SHAPES),
        f"data.columns names {' and '.join(mapping)}, which no kind of row has together. See docs/data.md.",
    )
