"""Byte counts and durations as people write them."""

import math
import re

from framework.errors import HeadraceError

_UNITS = {"b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def parse_size(key: str, text: str) -> int:
    """A unit is required: a bare 24 could mean bytes or gigabytes."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*", text.lower())
    if not match or match[2] not in _UNITS:
        raise HeadraceError(f"{key} is {text!r}, but must be a size with a unit, such as 24GiB or 500MB")
    return int(float(match[1]) * _UNITS[match[2]])


def parse_duration(key: str, text: str | None) -> float:
    """In seconds. None is for ever."""
    if text is None:
        return math.inf
    part = r"(\d+(?:\.\d+)?)\s*(min|[smhd])\s*"
    if not re.fullmatch(f"(?:{part})+", text.strip().lower()):
        raise HeadraceError(f"{key} is {text!r}, but must be a time with units, such as 30min or 3h45min")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(part, text.lower()))


def format_size(count: float) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if abs(count) >= _UNITS[unit.lower()]:
            return f"{count / _UNITS[unit.lower()]:.1f} {unit}"
    return f"{count:.0f} B"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
