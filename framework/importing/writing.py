"""Writes a draft as a YAML recipe, and its remarks as lines for the console and for the recipe's comments."""

import math
import re
import textwrap
from typing import Any

import yaml

from framework.importing.draft import Draft
from framework.report.printable import printable

_SECTIONS = ("model", "lora", "objective", "data", "train", "optimizer", "lr_schedule", "checkpoint", "report")
_HEADINGS = {True: "Check these, since the result may differ:", False: "Left out, with no effect on what is learned:"}
_FIRST = ("lora.rank", "lora.alpha", "data.train", "data.eval", "optimizer.lr")  # in their sections
_NOT_INTERPOLATED = ("model.add_tokens",)
_WIDTH = 118


def remarks_of(draft: Draft) -> list[str]:
    """Lists the keys that were not carried over as they were. Keys with one reason share an entry."""
    lines = []
    for matters, heading in _HEADINGS.items():
        keys_by_reason: dict[str, dict[str, None]] = {}
        for remark in draft.theirs.remarks:
            if remark.matters == matters:
                keys_by_reason.setdefault(remark.reason, {})[remark.key] = None
        if keys_by_reason:
            lines += ["", heading]
        for reason, keys in keys_by_reason.items():
            entry = printable(f"- {', '.join(keys)}: {reason}")
            lines += textwrap.wrap(entry, _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    return lines


def recipe_of(draft: Draft, source: str) -> str:
    """Returns the recipe's text. `source` names the file that it was made from."""
    comments = [printable(f"Imported from {source}, a recipe for {draft.title}."), *remarks_of(draft)]
    lines = [f"# {comment}".rstrip() for comment in comments]
    for section in _SECTIONS:
        if keys := [key for key in draft.settings if key.startswith(f"{section}.")]:
            keys.sort(key=lambda key: (*_FIRST, key).index(key))
            lines += ["", f"{section}:", *(f"  {line}" for key in keys for line in _entry(draft, key))]
    for key in (key for key in draft.settings if "." not in key):
        lines += ["", *_entry(draft, key)]
    return "\n".join(lines) + "\n"


def _entry(draft: Draft, key: str) -> list[str]:
    name, value, origin = key.rpartition(".")[2], draft.settings[key], draft.origins[key]
    comment = "" if origin == name else f"  # {printable(origin)}"
    escapes = key not in _NOT_INTERPOLATED
    if isinstance(value, list) and key in ("data.train", "data.eval"):
        return [f"{name}:{comment}", *(f"  - {_flow(source, escapes)}" for source in value)]
    return [f"{name}: {_flow(value, escapes)}{comment}"]


def _flow(value: Any, escapes: bool) -> str:
    """Writes a value on one line. With `escapes`, OmegaConf will not take any of its text for an interpolation."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key, False)}: {_flow(each, escapes)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(_flow(each, escapes) for each in value) + "]"
    if not isinstance(value, str):
        return yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]
    if (
        re.fullmatch(r"([A-Za-z]|\.{0,2}/|[\d.]+epoch|8bit)[\w./-]*", value, re.ASCII)
        and yaml.safe_load(value) == value
    ):
        return value
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if escapes else value
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=math.inf).strip()
