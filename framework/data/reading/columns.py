"""Tells from the names of a row's fields which shape it has, and so what example it is."""

import difflib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from framework.data.reading.fields import (
    WHERE_IMAGES_GO,
    Meaning,
    flags_bad_replies,
    holds_media,
    meaning_of,
    preference_problem,
    verdict,
)
from framework.data.reading.shapes import (
    ALPACA,
    COMPLETION,
    FIELDS,
    IMPLICIT_PAIR,
    SHAPES,
    TEXT,
    Example,
    Shape,
    folded,
)
from framework.data.reading.values import is_blank, parsed, truth_of
from framework.errors import HeadraceError, require
from framework.objectives import config as kinds

_CONTEXT = ("input", "context")
_PROMPTS = ("question", "query", "problem", *_CONTEXT)  # what a pair's prompt is called, if not `prompt`
_SECOND_TEXTS = ("text_pair", "text2", "text_b", "sentence2", "hypothesis")  # in tasks that compare two
_VERDICTS = ("kto_tag", "kto_label")  # other names for a verdict's `label`

# For each kind of rows: what they are, the objective that reads them, and an example of `data.columns`.
_KINDS = {
    kinds.PAIRS: ("pairs", "dpo", "prompt=question data.columns.chosen=better data.columns.rejected=worse"),
    kinds.VERDICTS: ("replies with a verdict", "kto", "completion=answer data.columns.label=liked"),
    kinds.CLASSES: ("texts with a class", "classify", "text=review data.columns.label=stars"),
    kinds.TEXT: ("plain examples", "sft", "prompt=question data.columns.completion=answer"),
}


@dataclass(frozen=True)
class Columns:
    """Matches the data's field names to the usual ones, following `data.columns` and `data.ignore`."""

    mapping: Mapping[str, str]  # from usual names to those of the data
    ignored: Collection[str] = ()  # names that are read as if they were not there
    kind: str = kinds.TEXT  # of the rows that the objective reads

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
        may_be_prompt = self.kind == kinds.PAIRS and folded(name) in _PROMPTS
        return (may_be_prompt or meaning_of(folded(name)) is not None) and not self.ignores(name)

    def example(self, where: str, row: dict[str, Any], size: int) -> Example:
        """Turns a row into an example. Raises if it has no known shape, or a field that cannot be honoured."""
        found = self.find(row)
        fields = {field: row[name] for field, name in found.items() if row[name] is not None}
        if "images" in fields and not self._holds_images(fields["images"]):
            del fields["images"]
        filled = any(value is not None for value in row.values())
        shape = self.shape_of(fields) or self.shape_of(found) or (None if filled else TEXT)
        if shape == IMPLICIT_PAIR:
            shape = self.shape_of(found)  # a prompt that is null is missing, and not implicit
        if shape is None:
            raise self.unknown(where, list(row))
        if "images" in fields and "images" in self.mapping and "images" not in shape.takes:
            raise HeadraceError(
                f"{where}: {found['images']!r} holds images, but the row is {shape.name}. {WHERE_IMAGES_GO}"
            )
        used = {key: fields[key] for key in shape.needs + shape.takes if key in fields}
        if shape.kind == kinds.VERDICTS and flags_bad_replies(folded(found["label"])):
            is_bad = truth_of(used.get("label"))
            used |= {} if is_bad is None else {"label": not is_bad}
        names = {found[key] for key in used}
        example = Example(where, shape, used, size, images_field=found["images"] if "images" in used else None)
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
        if preferences and self.kind == kinds.TEXT and not any(map(_is_preference, self.mapping.values())):
            return HeadraceError(f"{where}: {preference_problem(preferences[0])}")
        needs = "; ".join(" and ".join(self.mapping.get(key, key) for key in shape.needs) for shape in self._shapes)
        found = ", ".join(repr(name)[1:-1][:40] for name in names[:12]) or "no fields"
        is_alpaca = self.kind == kinds.TEXT and "instruction" in map(folded, names)
        hint = "output=response" if is_alpaca else _KINDS[self.kind][2]
        others = (kind for kind in _KINDS if kind != self.kind and Columns({}, self.ignored, kind)._fits(names))
        return HeadraceError(
            f"{where}: a row needs one of: {needs}. This one has {found}. "
            f"Other names can be given, as in data.columns.{hint}.{_advice(others)}"
        )

    def _holds_images(self, value: Any) -> bool:
        return not is_blank(value) if "images" in self.mapping else holds_media(value)

    def _fits(self, names: list[str]) -> bool:
        return self.shape_of(self.find(names)) is not None

    @cached_property
    def _fields_by_name(self) -> dict[str, list[str]]:
        fields: dict[str, list[str]] = {folded(name): [] for name in self.mapping.values()}
        for field, name in self.mapping.items():
            fields[folded(name)].append(field)
        own = (field for shape in SHAPES if shape.kind == self.kind for field in shape.needs + shape.takes)
        usual = {field: field for field in own}
        usual["image"] = "images"
        if self.kind == kinds.VERDICTS:
            usual |= dict.fromkeys(_VERDICTS, "label")
        free = {name: [field] for name, field in usual.items() if field not in self.mapping and not self.ignores(name)}
        return free | fields

    @cached_property
    def _ignored(self) -> frozenset[str]:
        return frozenset(map(folded, self.ignored))

    @cached_property
    def _shapes(self) -> list[Shape]:
        """The shapes that a row may have. Naming a field that a shape needs chooses that shape."""
        mapped = [shape for shape in SHAPES if self.mapping.keys() <= {*shape.needs, *shape.takes}]
        own = [shape for shape in mapped if shape.kind == self.kind]
        others = (kind for kind in _KINDS if any(shape.kind == kind for shape in mapped))
        what = _KINDS[self.kind][0]
        require(
            own, f"data.columns names {' and '.join(self.mapping)}, but the objective reads {what}.{_advice(others)}"
        )
        if self.kind != kinds.TEXT:
            return own
        plain = [shape for shape in SHAPES if shape.kind == kinds.TEXT]
        return [shape for shape in plain if self.mapping.keys() & set(shape.needs)] or plain


def _advice(fitting: Iterable[str]) -> str:
    """Names the objectives that read these kinds of rows, in a sentence to append to an error."""
    ways = [f"for {_KINDS[kind][0]}, give objective={_KINDS[kind][1]}" for kind in fitting]
    return f" If the objective is wrong: {'; '.join(ways)}." if ways else ""


def _with_others(example: Example, others: dict[str, Any], names: set[str]) -> Example:
    """Sorts the fields that are not the shape's own. `names` are those that are, as the data spells them."""
    taken = {folded(name) for name in names}
    # A preference set that was made for fine-tuning too repeats the chosen reply in the usual fields.
    chosen = [value for name, value in others.items() if folded(name) == "chosen" and value]
    shape = example.shape
    if shape.kind == kinds.PAIRS or (chosen and chosen[0] == example.fields.get(shape.plain.needs[-1])):
        taken.add("chosen")
    left_out, unused, dropped_by = [], [], None
    for name, value in others.items():
        if is_blank(value):
            continue
        key = folded(name)
        # A label that drops a row from plain examples has no such meaning beside a pair, or another label.
        has_a_say = meaning_of(key) and (shape.kind == kinds.TEXT or meaning_of(key) != Meaning.LABEL)
        is_learned = verdict(name, key, value, example.fields, taken) if has_a_say and example.fields else None
        if shape == IMPLICIT_PAIR and key in _PROMPTS:
            _check_implicit(name, value, example.fields)
        if shape.kind == kinds.CLASSES and key in _SECOND_TEXTS:
            raise HeadraceError(
                f"{name!r} looks like a second text, but a classifier reads one. Join the two in one field, or give "
                f"data.ignore=[{key}]."
            )
        if is_learned is False:
            dropped_by = name
        elif key in _CONTEXT and shape.plain in (ALPACA, COMPLETION) and shape != IMPLICIT_PAIR:
            left_out.append(name)
        elif is_learned is None:
            unused.append(name)
    return example._replace(left_out=tuple(left_out), unused=tuple(unused), dropped_by=dropped_by)


def _check_implicit(name: str, value: Any, fields: dict[str, Any]) -> None:
    """Refuses a pair of bare replies whose prompt is in a field of another name, since it would be left out."""
    chosen = parsed(fields.get("chosen", ""))
    is_whole = len(chosen) > 1 if isinstance(chosen, list) else str(value).strip() in str(chosen)
    require(
        is_whole or is_blank(chosen),
        f"{name!r} looks like the prompt, which chosen and rejected lack. Give data.columns.prompt={folded(name)}, "
        f"or else data.ignore=[{folded(name)}].",
    )


def _is_preference(name: str) -> bool:
    return meaning_of(folded(name)) == Meaning.PREFERENCE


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
