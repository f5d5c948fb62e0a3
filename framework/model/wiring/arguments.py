"""Walks through a block's arguments and results, and notes its use of the dicts that it shares with other blocks."""

from collections import UserDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from torch import Tensor

from framework.model.tracing.standins import Side
from framework.model.tracing.structure import Argument, Traits


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """Copies nested tuples, lists and dicts, with `change` applied to all else. The compiler can trace it."""
    kind = type(value)
    if kind is dict:
        return {key: mapped(item, change) for key, item in value.items()}
    if kind is tuple or kind is list:
        return kind([mapped(item, change) for item in value])
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return kind(*[mapped(item, change) for item in value])
    return change(value)


def leaves(value: Any) -> list[Any]:
    """Lists what `mapped` would change, in its order."""
    found: list[Any] = []
    mapped(value, lambda leaf: found.append(leaf))
    return found


def by_argument(side: Side) -> dict[Argument, Any]:
    """Returns the side arguments by position, from 1, or by keyword."""
    return dict([*enumerate(side.args, start=1), *side.kwargs.items()])


def tensors_among(side: Side) -> list[Tensor]:
    """Returns the tensors among the side arguments, with those in shared dicts."""
    values = [dict(value) if isinstance(value, Mapping) else value for value in by_argument(side).values()]
    return [leaf for leaf in leaves(values) if isinstance(leaf, Tensor)]


def with_arguments(side: Side, changed: Mapping[Argument, Any]) -> Side:
    """Returns the side arguments with some of them replaced."""
    args = tuple(changed.get(place, value) for place, value in enumerate(side.args, start=1))
    return Side(args, {key: changed.get(key, value) for key, value in side.kwargs.items()})


def narrowed(side: Side, traits: Traits) -> Side:
    """Replaces each shared dict by a new one, which has only the entries that this block reads."""
    arguments = by_argument(side)
    own: dict[Argument, dict[Hashable, Any]] = {argument: {} for argument in traits.shared if argument in arguments}
    for argument, key in traits.reads:
        if argument in own and key in arguments[argument]:
            own[argument][key] = arguments[argument][key]
    return with_arguments(side, own)


class WatchedDict(UserDict[Hashable, Any]):
    """A copy of a shared dict, which notes the keys that a block looks for and those that it sets."""

    def __init__(self, entries: Mapping[Hashable, Any]) -> None:
        self.data = dict(entries)
        self.read: dict[Hashable, None] = {}  # in order, so that all ranks agree
        self.written: dict[Hashable, None] = {}

    def __contains__(self, key: object) -> bool:
        if key not in self.written:
            self.read[key] = None
        return key in self.data

    def __getitem__(self, key: Hashable) -> Any:
        if key not in self:
            raise KeyError(key)
        return self.data[key]

    def __iter__(self) -> Iterator[Hashable]:
        return iter([key for key in self.data if key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, key: Hashable, value: Any) -> None:
        self.written[key] = None
        self.data[key] = value

    def __delitem__(self, key: Hashable) -> None:
        raise LookupError("a block removes an entry from a dict that it shares with others")
