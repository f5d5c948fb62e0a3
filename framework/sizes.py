"""Reads and writes sizes, durations and counts as people do.

The parsers are strict, since a misread budget would go unnoticed. humanfriendly and pydantic both take "24" as 24
bytes. The former also reads "24Gi" as 24 GB and refuses "3h45min", and the latter reads "1,5GB" as one byte.
"""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from framework.errors import HeadraceError, require

_DECIMAL = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS = _DECIMAL | {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def parse_size(key: str, text: str) -> int:
    """Reads a size such as 24GiB as bytes. `key` names the setting, for the error."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*", text.lower())
    if not match or match[2] not in _UNITS:  # a bare 24 could mean bytes or gigabytes
        raise HeadraceError(f"{key} is {text!r}, but must be a size with a unit, such as 24GiB or 500MB")
    return int(float(match[1]) * _UNITS[match[2]])


def parse_duration(key: str, text: str | None) -> float:
    """Reads a time such as 3h45min as seconds. None means no limit, and gives infinity."""
    if text is None:
        return math.inf
    part = r"(\d+(?:\.\d+)?)\s*(min|[smhd])\s*"
    if not re.fullmatch(f"(?:{part})+", text.strip().lower()):
        raise HeadraceError(f"{key} is {text!r}, but must be a time with units, such as 30min or 3h45min")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(part, text.lower()))


@dataclass(frozen=True)
class Period:
    """How often something is done in a run: every so many steps, or epochs."""

    length: Fraction
    in_epochs: bool

    def ends_with(self, step: int, epoch: Fraction, epochs_in_step: Fraction) -> bool:
        """Whether a period ends within this step, after which the run has come as far as `epoch`."""
        now, stride = (epoch, epochs_in_step) if self.in_epochs else (Fraction(step), Fraction(1))
        return now % self.length < stride


def parse_period(key: str, every: float | str) -> Period:
    """Reads a number of steps, or of epochs such as `epoch` or `0.25epoch`."""
    text = str(every).strip().lower()
    match = re.fullmatch(r"(-?\d+)|(\d*\.?\d+)?\s*epochs?", text)
    if not match:
        raise HeadraceError(f"{key} is {every!r}, but must be a number of steps, `epoch`, or epochs such as 0.25epoch")
    length = Fraction(match[1] or match[2] or 1)
    require(length > 0, f"{key} is {every}, but must be above 0")
    return Period(length, in_epochs=not match[1])


def format_size(count: float) -> str:
    """Writes a count of bytes in the largest binary unit that it fills, as in 1.5 GiB."""
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if abs(count) >= _UNITS[unit.lower()]:
            return f"{count / _UNITS[unit.lower()]:.1f} {unit}"
    return f"{count:.0f} B"


def count_of(count: int, one: str, many: str) -> str:
    """Returns a count with the words that agree with it, such as "1 GPU" or "4 GPUs"."""
    return f"{count:,} {one if count == 1 else many}"


def round_up(value: int, multiple: int) -> int:
    """Rounds `value` up to a multiple of `multiple`."""
    return -(-value // multiple) * multiple
