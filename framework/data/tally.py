"""What became of a source's rows. It is kept with them, so that a cached launch says the same as the first."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

log = logging.getLogger(__name__)

NO_TARGET = "have no token to learn from"

_MOST_UNUSED = 40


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
    tokens_alone: int = 0  # the last of a plain text, where no other is left to make a row with
    longest: int = 0  # before any cut
    stop_tokens: list[int] = field(default_factory=list)
    mid_turn_tokens: list[int] = field(default_factory=list)  # those of them that a reply also goes on after
    notes: dict[str, Note] = field(default_factory=dict)
    asides: dict[str, str] = field(default_factory=dict)  # on how files were read, each with its first place
    unused: dict[str, str] = field(default_factory=dict)  # fields, each with its first place
    has_losses: bool = False  # whether a note or an aside tells of text that is not in the rows

    def note(self, text: str, where: str, is_loss: bool = False) -> None:
        self.notes.setdefault(text, Note(0, where)).count += 1
        self.has_losses |= is_loss

    def name_unused(self, names: Iterable[str], where: str) -> None:
        for name in names:
            if len(self.unused) <= _MOST_UNUSED:  # one more is kept, to show that there are others
                self.unused.setdefault(name, where)

    @property
    def is_whole(self) -> bool:
        """Whether all the text of the fields in use is in the rows."""
        return not (self.dropped or self.tokens_cut or self.tokens_alone or self.has_losses)

    @property
    def unused_fields(self) -> str | None:
        """A line that names them, if there are any."""
        if not self.unused:
            return None
        names = ", ".join(f"{name[:60]!r}" for name in list(self.unused)[:_MOST_UNUSED])
        others = " and others" if len(self.unused) > _MOST_UNUSED else ""
        return f"fields that are not used: {names}{others} (first: {next(iter(self.unused.values()))})"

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
        if self.unused_fields:
            log.info("%s: %s", self.name, self.unused_fields)
        for remark in self.remarks:
            log.warning("%s: %s", self.name, remark)
