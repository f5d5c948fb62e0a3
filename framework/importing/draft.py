"""A recipe for Headrace while it is being made from another tool's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from framework.importing.keys import Keys
from framework.importing.vocabulary import TERMS


@dataclass
class Draft:
    """Their keys, and ours so far. `gpus` and `objective` are what the user said of their run, if anything."""

    theirs: Keys
    title: str  # of their tool
    defaults: Mapping[str, Any]  # the tool's, by its own keys, where they matter
    gpus: int | None = None
    objective: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # by our dotted keys
    origins: dict[str, str] = field(default_factory=dict)  # for each setting, a comment on where it is from
    template: str | None = None  # a chat template's text, which goes into a file beside the recipe

    @property
    def has_adapters(self) -> bool:
        return "lora.rank" in self.settings or "lora.adapter" in self.settings

    def set(self, key: str, value: Any, origin: str) -> None:
        """Gives one of our keys its value."""
        self.settings[key], self.origins[key] = value, origin

    def take(self, name: str, kind: type) -> Any:
        """Takes one of their keys, or returns their default for it."""
        return self.theirs.take(name, kind, self.defaults.get(name))

    def origin(self, name: str) -> str:
        """Says whether a value is that of their key, or their default."""
        return name if self.theirs.has(name) else f"{self.title}'s default for {name}"

    def carry(self, names: str, kind: type) -> None:
        """Copies a key, or their default for it, to its counterpart in the vocabulary. `names` are its spellings."""
        name = self.theirs.spelling(*names.split())
        value = self.theirs.names(name) or None if kind is list else self.take(name, kind)
        if value is not None:
            self.set(str(TERMS[name].ours), value, self.origin(name))
