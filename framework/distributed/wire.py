"""Exchanges small values between ranks, as JSON.

torch's own object collectives use pickle, which runs whatever code its sender chooses. Ranks do not authenticate each
other, so reading a message must run none. Beside plain values and containers, it gives only this package's own
records, enums and errors, and fills them in without calling their code.
"""

import dataclasses
import json
import sys
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from framework.errors import HeadraceError

Value = TypeVar("Value")

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def all_gather(value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
    """Returns every rank's value, on every rank of a gloo group."""
    data, ranks = encode(value), dist.get_world_size(group)
    sizes = torch.zeros(ranks, 1, dtype=torch.int64)
    dist.all_gather(list(sizes), torch.tensor([len(data)]), group)
    longest = int(sizes.max())
    messages = torch.empty(ranks, longest, dtype=torch.uint8)
    padded = bytearray(data.ljust(longest))  # with spaces, which JSON ignores
    dist.all_gather(list(messages), torch.frombuffer(padded, dtype=torch.uint8), group)
    return [decode(message.numpy().tobytes()) for message in messages]


def encode(value: object) -> bytes:
    """Writes a value as JSON that keeps its types.

    It may hold scalars, paths, plain containers, and this package's enums, errors, named tuples and frozen dataclasses.
    """
    return json.dumps(_plain(value), separators=(",", ":")).encode()


def decode(data: bytes) -> Any:
    """Rebuilds what `encode` wrote, and refuses a class from outside this package."""
    return _built(json.loads(data))


def _plain(value: Any) -> Any:
    """A scalar stays as it is. All else becomes a list of its type's name and its parts."""
    kind = type(value)
    parts: list[Any]
    own_name = f"{kind.__module__}:{kind.__qualname__}"
    if isinstance(value, Enum):
        name, parts = own_name, [value.name]
    elif isinstance(value, bool | int | float | str | None):
        return value
    elif isinstance(value, Path):
        name, parts = "path", [str(value)]
    elif isinstance(value, dict):
        name, parts = "dict", [part for item in value.items() for part in item]
    elif kind in _COLLECTIONS.values():
        name, parts = kind.__name__, list(value)
    elif isinstance(value, HeadraceError):
        name, parts = own_name, [str(value), vars(value)]
    elif _is_named_tuple(kind):
        name, parts = own_name, list(value)
    elif _is_frozen_dataclass(kind):
        name, parts = own_name, [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        raise TypeError(f"A {kind.__qualname__} cannot be sent to other ranks")
    return [name, *map(_plain, parts)]


def _built(plain: Any) -> Any:
    if not isinstance(plain, list):
        return plain
    name, parts = plain[0], [_built(part) for part in plain[1:]]
    if name == "path":
        return Path(*parts)
    if name == "dict":
        return dict(zip(parts[::2], parts[1::2], strict=True))
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](parts)
    return _instance(_own_class(name), parts)


def _own_class(name: str) -> Any:
    """Finds one of this package's classes by name, only in a module that is imported already."""
    module, _, attribute = name.partition(":")
    kind = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
    if not isinstance(kind, type) or not kind.__module__.startswith("framework."):
        raise HeadraceError(f"Another rank sent a {name!r:.80}, which this one does not know. Use one release on all.")
    return kind


def _instance(kind: Any, parts: list[Any]) -> Any:
    if issubclass(kind, Enum):
        return kind[parts[0]]
    if _is_named_tuple(kind):
        return kind._make(parts)
    if issubclass(kind, HeadraceError):
        message, attributes = parts
        instance = Exception.__new__(kind, message)
    elif _is_frozen_dataclass(kind):
        attributes = dict(zip((field.name for field in dataclasses.fields(kind)), parts, strict=True))
        instance = object.__new__(kind)
    else:
        raise HeadraceError(f"Another rank sent a {kind.__qualname__}, which is no plain record")
    for attribute, value in attributes.items():
        object.__setattr__(instance, attribute, value)
    return instance


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _is_frozen_dataclass(kind: Any) -> bool:
    return hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.frozen
