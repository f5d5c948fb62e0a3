"""Chooses parts of a model by name, and freezes them."""

import difflib
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any

from framework.errors import require


def matches(pattern: str, name: str) -> bool:
    """Whether a glob pattern matches whole parts of a dotted name, so that `layers.1` is not found in `layers.10`."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")


def matching(key: str, patterns: Sequence[str], names: Collection[str], what: str) -> set[str]:
    """Returns the names that match any of the glob patterns, and refuses a pattern that matches none.

    `key` and `what` are for the message: the config key, and the kind of thing that is named.
    """
    chosen = set()
    for pattern in patterns:
        found = {name for name in names if matches(pattern, name)}
        parts = sorted({part for name in names for part in name.split(".") if not part.isdigit()})
        near = difflib.get_close_matches(pattern, parts, 3, 0)
        require(found, f"{key} has {pattern!r}, which names no {what}. The nearest names are {', '.join(near)}.")
        chosen |= found
    return chosen


def freeze(model: Any, patterns: Sequence[str]) -> None:
    """Freezes the parameters that match the patterns. A tied parameter is frozen under any of its names."""
    named = model.named_parameters(remove_duplicate=False)
    # An expert's adapter is then named as a linear layer's is, so that one pattern finds both.
    parameters = {name.replace("_proj_lora_", "_proj.lora_"): weight for name, weight in named}
    for name in matching("train.freeze", patterns, parameters, "parameter"):
        parameters[name].requires_grad_(False)
