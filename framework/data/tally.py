"""What became of a source's rows. It is kept with them, so that a cached launch says the same as the first."""

import logging
from dataclasses import dataclass, field

log = logging.getLogger(__name__)

NO_TARGET = "have no token to learn from"


@dataclass
class Note:
    count: int
    where: str  # of the first such row


@dataclass
class Tally:
    name: str
    shapes: list[str] = field(default_factory=list)
    rows: int = 0  # that were kept
    dropped: int = 0
    tokens: int = 0
    tokens_cut: int = 0
    longest: int = 0  # before any cut
    stop_tokens: list[int] = field(default_factory=list)
    notes: dict[str, Note] = field(default_factory=dict)
    asides: dict[str, str] = field(default_factory=dict)  # on how files were read, each with its first place

    def note(self, text: str, where: str) -> None:
        self.notes.setdefault(text, Note(0, where)).count += 1

    @property
    def headline(self) -> str:
        return f"{self.name}: {' and '.join(self.shapes)}, {self.rows:,} rows, {self.tokens:,} tokens"

    @property
    def remarks(self) -> list[str]:
        total = self.rows + self.dropped
        counted = {f"{note.count:,} of {total:,} rows {text}": note.where for text, note in self.notes.items()}
        return [f"{text} (first: {where})" for text, where in (self.asides | counted).items()]

    def announce(self) -> None:
        log.info("%s", self.headline)
        for remark in self.remarks:
            log.warning("%s: %s", self.name, remark)
