"""Says what to give in place of a config key that does not exist, or of another tool's recipe."""

import difflib
import shlex
from collections.abc import Iterable
from pathlib import Path

from framework.errors import HeadraceError, require
from framework.importing.reading import TITLES, read_keys, tool_of
from framework.importing.vocabulary import TERMS, Term, term_of

# How alike two names must be, from 0 to 1. A suggestion that is further off misleads.
_NEAR = 0.75
_NEAR_A_FOREIGN_KEY = 0.9  # there are hundreds, so a name is often somewhat like one
_LISTING = "`headrace keys` lists the keys."
# What is most likely meant by a value for a whole section.
_SECTIONS = {"data": "For the rows to learn, give data.train.", "lora": "A rank, as in lora.rank=16, turns LoRA on."}


def unknown_key(key: str, known: list[str]) -> str:
    """Returns the error for `key`, with what to give in its place. `known` has the keys that exist."""
    return f"There is no key {key}. {advice_on(key, known)}"


def advice_on(key: str, known: list[str]) -> str:
    """Returns a sentence or two on a key that is another tool's, in the wrong section, or misspelt."""
    flat = key.lower().replace("-", "_").replace(".", "_")  # so that wandb.project is wandb_project
    section, _, name = key.lower().replace("-", "_").rpartition(".")
    if term := TERMS.get(flat):
        return _explained(term)
    if inner := [other for other in known if other.startswith(f"{key}.")]:
        return f"It is a section, with the keys {', '.join(inner)}. {_SECTIONS.get(key, '')}".strip()
    if ours := _nearest_key(section, name, known):
        return f"Did you mean {ours}?"
    misspelt = _nearest(name, TERMS, _NEAR_A_FOREIGN_KEY)
    term = TERMS.get(name) or term_of(flat) or term_of(name) or TERMS.get(misspelt or "")
    return _explained(term) if term else _LISTING


def require_own_recipe(recipe: Path) -> None:
    """Refuses a recipe that was written for Axolotl, LLaMA-Factory or TRL, and says how to import it."""
    try:
        keys = read_keys(recipe)
    except HeadraceError:
        return  # composing it gives the cause
    if tool := tool_of(keys):
        require(
            any(isinstance(keys.get(section), dict) for section in ("model", "data", "train")),
            f"{recipe} is a recipe for {TITLES[tool]}. To turn it into one for Headrace, run: "
            f"headrace import {shlex.quote(str(recipe))} recipe.yaml",
        )


def _explained(term: Term) -> str:
    return f"Did you mean {term.ours}? {term.note}".strip() if term.ours else term.note


def _nearest_key(section: str, name: str, known: list[str]) -> str | None:
    """Finds the key with a name like `name` in a section like `section`, or else with that very name in another."""
    parts = {key: (key.rpartition(".")[0], key.rpartition(".")[2]) for key in known}
    home = _nearest(section, {own for own, _ in parts.values()}) if section else ""
    siblings = {own_name: key for key, (own, own_name) in parts.items() if own == home}
    if sibling := _nearest(name, siblings):
        return siblings[sibling]
    # `name` is in several sections, and says nothing by itself.
    names = {own_name: key for key, (_, own_name) in reversed(parts.items()) if own_name != "name"}
    if section:
        return names.get(name) if home else None
    return {key.replace(".", "_"): key for key in known}.get(name) or names.get(_nearest(name, names) or "")


def _nearest(word: str, others: Iterable[str], least: float = _NEAR) -> str | None:
    return next(iter(difflib.get_close_matches(word, others, 1, least)), None)
