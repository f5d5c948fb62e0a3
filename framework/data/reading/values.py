"""Reads the values that a table can only spell as text."""

import ast
import contextlib
import json
import warnings
from typing import Any

_NOTHING = ("", "[]", "{}", "null", "none", "nan")
_SPELLINGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def parsed(value: Any) -> Any:
    """Parses a string that spells a list or an object, in JSON or as pandas writes it. Other values are unchanged."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):  # it raises five kinds
            return json.loads(json.dumps(ast.literal_eval(value.strip()))) if len(value) < 1 << 20 else value
    return value


def is_blank(value: Any) -> bool:
    """Tells whether a value holds nothing, in any of the ways that tables and pandas write that."""
    if isinstance(value, str):
        return len(value) < 100 and value.strip().lower() in _NOTHING
    if isinstance(value, list | dict):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return value is None or value != value or value == b""


def is_empty(value: Any) -> bool:
    """Tells whether a prompt or a reply has nothing in it. Words such as "None" are text here."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or value != value


def truth_of(value: Any) -> bool | None:
    """Reads true or false from a bool, a number or a table's cell. Any other value gives None."""
    is_scalar = isinstance(value, str | int | float)
    return _SPELLINGS.get(str(value).strip().lower()) if is_scalar else None
