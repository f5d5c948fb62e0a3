"""Reads lists of paths and of users' text just as they were written.

Hydra's grammar refuses characters such as `<` and `?`, OmegaConf takes `${` for an interpolation, and YAML reads `no`
as false. So these values go around all three.
"""

import contextlib
import glob
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from framework.errors import HeadraceError, require

_QUOTED = re.compile(r"""(['"])((?:\\\1|(?!\1).)*)\1""", re.DOTALL)
_STR, _NULL, _SEQ = (f"tag:yaml.org,2002:{kind}" for kind in ("str", "null", "seq"))
_NUMBERS = {"weight": float, "max_rows": int}  # the keys of a source that are not text


def texts_in(key: str, value: str, is_prose: bool) -> list[str]:
    """Reads `[a,"b, c"]` from the command line. Without the brackets, prose is one text, whatever commas it has."""
    if value == "null":
        return []
    if _is_enclosed(value, "[]"):
        return [_unquoted(item) for item in _items(value[1:-1])]
    pairs = _pairs(value)
    is_broken_list = value[:1] + value[-1:] == "[]" and not (0 in pairs and len(value) - 1 in pairs.values())
    require(not is_broken_list, f"{key} has a bracket without its pair. Put that entry in quotes.")
    return [_unquoted(value)] if is_prose and value else [_unquoted(item) for item in _items(value)]


def sources_in(key: str, value: str) -> Any:
    """Reads `[a,{path:b,weight:2}]` from the command line. Returns None if the value is the name of one source."""
    # Brackets and commas may also be a part of a file's name or of a glob.
    if os.path.lexists(value):
        return None
    if _is_enclosed(value, "[]") and ("," in value or not glob.glob(value)):
        return [_source(key, item) if _is_mapping(item) else _unquoted(item) for item in _items(value[1:-1])]
    return _source(key, value) if _is_mapping(value) else None


def take_texts(recipe: Path, keys: Collection[str]) -> tuple[bytes, dict[str, list[str]]]:
    """Returns a recipe's YAML without the lists of text that `keys` name, and those lists."""
    with recipe.open("rb") as file:
        # With libyaml, since PyYAML's own scanner ends an entry of [a, b] at a question mark.
        root: Any = yaml.compose(file, yaml.CSafeLoader)
    texts = {}
    for key, section, at in list(_places(root, keys)):
        name, node = section.value[at]
        entries = node.value if isinstance(node, yaml.SequenceNode) else [] if node.tag == _NULL else [node]
        for entry in entries:
            where = f"{recipe}, line {entry.start_mark.line + 1}"
            require(isinstance(entry, yaml.ScalarNode), f"{where}: YAML does not read this as text. Put it in quotes.")
        texts[key] = [entry.value for entry in entries]
        section.value[at] = name, yaml.SequenceNode(_SEQ, [])
    return yaml.serialize(root, encoding="utf-8") if texts else recipe.read_bytes(), texts


def put_texts(recipe: str, texts: Mapping[str, list[str]]) -> str:
    """Returns a recipe's YAML with these lists in place of those that it has, as `take_texts` reads them."""
    root: Any = yaml.compose(recipe, yaml.SafeLoader)
    for key, section, at in _places(root, texts):
        entries = [yaml.ScalarNode(_STR, text, style='"') for text in texts[key]]
        section.value[at] = section.value[at][0], yaml.SequenceNode(_SEQ, entries)
    return yaml.serialize(root, allow_unicode=True)


def _places(root: Any, keys: Collection[str]) -> Iterator[tuple[str, yaml.MappingNode, int]]:
    """Yields each of the dotted keys that a recipe has, with its section and its index there."""
    for outer, section in root.value if isinstance(root, yaml.MappingNode) else ():
        for at, (inner, _) in enumerate(section.value if isinstance(section, yaml.MappingNode) else ()):
            if (key := f"{outer.value}.{inner.value}") in keys:
                yield key, section, at


def _source(key: str, text: str) -> dict[str, Any]:
    source: dict[str, Any] = {}
    for name, value in _entries(key, text):
        if value == "null":
            source[name] = None
        elif name == "columns" and _is_enclosed(value, "{}"):
            source[name] = {field: _unquoted(column) for field, column in _entries(key, value)}
        elif name == "ignore":
            source[name] = texts_in(key, value, is_prose=False)
        else:
            source[name] = _unquoted(value)
            with contextlib.suppress(KeyError, ValueError):  # the config refuses what is no number
                source[name] = _NUMBERS[name](value)
    return source


def _entries(key: str, mapping: str) -> Iterator[tuple[str, str]]:
    for item in _items(mapping[1:-1]):
        name, colon, value = item.partition(":")
        if not colon:
            raise HeadraceError(f"{key} has {item!r} where key:value belongs. Put a value that has a comma in quotes.")
        yield _unquoted(name.strip()), value.strip()


def _items(text: str) -> list[str]:
    """Splits text at the commas that are in no quotes or brackets."""
    pairs = _pairs(text).items()
    commas = [at for at in _marks(text) if text[at] == "," and not any(start < at < end for start, end in pairs)]
    items = [text[start + 1 : stop].strip() for start, stop in zip([-1, *commas], [*commas, len(text)], strict=True)]
    return items if items[-1] else items[:-1]


def _marks(text: str) -> Iterator[int]:
    """Yields the index of each comma and bracket that is in no quotes."""
    at, may_quote = 0, True
    while at < len(text):
        # A quotation mark counts only where a value starts, so that an apostrophe is text.
        if may_quote and (quoted := _QUOTED.match(text, at)):
            at, may_quote = quoted.end(), False
            continue
        if text[at] in "[]{},":
            yield at
        may_quote = text[at] in "[{,:" or (may_quote and text[at].isspace())
        at += 1


def _pairs(text: str) -> dict[int, int]:
    """Maps the index of each opening bracket to that of its closing one. A bracket without its pair is text."""
    pairs = {}
    unclosed: dict[str, list[int]] = {"]": [], "}": []}  # by the bracket that they wait for
    for at in _marks(text):
        if text[at] in "[{":
            unclosed["]" if text[at] == "[" else "}"].append(at)
        elif unclosed.get(text[at]):
            pairs[unclosed[text[at]].pop()] = at
    return pairs


def _is_enclosed(text: str, brackets: str) -> bool:
    """Tells whether the text opens with a bracket that its last character closes."""
    return text[:1] + text[-1:] == brackets and _pairs(text).get(0) == len(text) - 1


def _is_mapping(text: str) -> bool:
    return _is_enclosed(text, "{}") and ":" in text


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text)
    return quoted[2].replace(f"\\{quoted[1]}", quoted[1]) if quoted else text
