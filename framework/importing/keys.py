"""Hands out another tool's keys, and accounts for each that is not carried over."""

import contextlib
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from framework.errors import HeadraceError
from framework.importing.vocabulary import term_of

_KINDS = {
    float: "a number",
    int: "a whole number",
    bool: "true or false",
    str: "text, in quotes",
    list: "a list",
    dict: "keys and values",
}
_OFF = "Empty, or off."


class Remark(NamedTuple):
    """Why a key was not carried over as it was. It never holds the key's value, which might be a secret."""

    key: str
    reason: str
    matters: bool  # whether the result may differ


class Keys:
    """A recipe, or a mapping inside one. `finish` remarks on each key that nothing has taken."""

    def __init__(self, values: Mapping[Any, Any], prefix: str = "", remarks: list[Remark] | None = None) -> None:
        self.values = {str(name): value for name, value in values.items()}
        self.prefix = prefix
        self.remarks = [] if remarks is None else remarks  # shared with the mappings inside
        self._settled: set[str] = set()
        self._inner: list[Keys] = []

    def has(self, name: str) -> bool:
        """Whether the key is there, with a value."""
        return self.values.get(name) not in (None, "")

    def spelling(self, *names: str) -> str:
        """Returns the first of a key's names that is there, or else the first."""
        return next(filter(self.has, names), names[0])

    def take(self, name: str, kind: type, default: Any = None) -> Any:
        """Returns a key's value as `kind`, or `default`. A `list` may be written with commas, and `object` is any."""
        if not self.has(name):
            return default
        self._settled.add(name)
        value = _as(kind, self.values[name])
        if value is None:
            raise HeadraceError(f"{self.prefix}{name} is {reprlib.repr(self.values[name])}, but must be {_KINDS[kind]}")
        return value

    def names(self, name: str) -> list[str]:
        """Takes a list of names."""
        return self.list_of(name, str)

    def list_of(self, name: str, kind: type) -> list[Any]:
        """Takes a list, with each entry as `kind`."""
        entries = (Keys({name: entry}, self.prefix) for entry in self.take(name, list, []))
        return [entry.take(name, kind) for entry in entries if entry.has(name)]

    def within(self, name: str) -> "Keys":
        """Takes a mapping, whose own keys are then accounted for too."""
        return self.including(self.take(name, dict, {}), f"{self.prefix}{name}.")

    def each(self, name: str) -> list["Keys"]:
        """Takes a list of mappings. An entry that is only text stands for its `path`."""
        entries = (entry if isinstance(entry, dict) else {"path": entry} for entry in self.take(name, list, []))
        return [self.including(entry, f"{self.prefix}{name}[{at}].") for at, entry in enumerate(entries)]

    def including(self, values: Mapping[Any, Any], prefix: str) -> "Keys":
        """Accounts for the keys of another mapping together with these."""
        self._inner.append(Keys(values, prefix, self.remarks))
        return self._inner[-1]

    def differs(self, name: str, reason: str) -> None:
        """Notes that the result will differ because of this key, or of its default."""
        self._settled.add(name)
        self.remarks.append(Remark(self.prefix + name, reason, matters=True))

    def lost(self, names: str, reason: str) -> None:
        """Leaves out those of these keys that are on, though they change the result."""
        for name in names.split():
            if self.values.get(name):
                self.differs(name, reason)
            else:
                self.needless(name, _OFF)

    def needless(self, names: str, reason: str) -> None:
        """Leaves out those of these keys that are there, since they have no effect on the result."""
        for name in filter(self.has, names.split()):
            self._settled.add(name)
            self.remarks.append(Remark(self.prefix + name, reason, matters=False))

    def finish(self) -> None:
        """Remarks on every key that is left. One that is not known counts as changing the result."""
        for name in (name for name in self.values if name not in self._settled):
            term = None if self.prefix else term_of(name)
            if not self.has(name) or (term and not self.values[name]):
                reason, matters = _OFF, False
            elif term is None:
                reason, matters = "The importer does not know this key.", True
            elif term.ours:
                reason, matters = f"Not carried over. The nearest key is {term.ours}. {term.note}".strip(), True
            else:
                reason, matters = term.note, term.matters
            self.remarks.append(Remark(self.prefix + name, reason, matters))
        for inner in self._inner:
            inner.finish()


def _as(kind: type, value: Any) -> Any:
    """Converts a value as the other tools' parsers do. Returns None if it is of another kind."""
    if kind in (int, float):
        with contextlib.suppress(ValueError, OverflowError):
            if type(value) in (str, int, float) and (kind is float or float(value).is_integer()):
                return value if type(value) is int else kind(float(value))
        return None
    if kind is bool:
        return {"true": True, "false": False}.get(str(value).lower())
    if kind is str:
        # YAML reads a bare `no` as false. What it reads as a float, such as a commit 12e34, has lost its spelling.
        return "no" if value is False else str(value) if type(value) in (str, int) else None
    if kind is list and isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    return value if isinstance(value, kind) else None
