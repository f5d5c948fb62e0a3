"""Counts what was kept, cut and dropped of a source's rows, to tell the user.

The counts are cached with the rows, so a later launch gives the same warnings as the first.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from framework.objectives.config import PAIRS, TEXT

log = logging.getLogger(__name__)

_MOST_UNUSED = 40


@dataclass
class Note:
    """How many rows one remark applies to."""

    count: int
    where: str  # of the first such row


@dataclass
class Tally:
    """The counts and remarks for one source, such as `data.train`."""

    name: str
    kind: str = TEXT  # of its rows. A pair counts as one row here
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
    labels: dict[str, Note] = field(default_factory=dict)  # verdicts or classes, in the order in which they appear
    has_losses: bool = False  # whether a note or an aside tells of text that is not in the rows
    image_rows: int = 0  # the rows that have images
    images: int = 0
    image_tokens: int = 0
    image_token_range: list[int] = field(default_factory=list)  # the fewest and the most that an image takes
    left_out_images: dict[str, list[int]] = field(default_factory=dict)  # files that were cut or dropped, with stamps

    def count_images(self, tokens: list[int]) -> None:
        """Counts one more row with images, each of which takes so many tokens."""
        self.image_rows += 1
        self.images += len(tokens)
        self.image_tokens += sum(tokens)
        self.image_token_range = [extreme(tokens + self.image_token_range) for extreme in (min, max)]

    def note(self, text: str, where: str, is_loss: bool = False) -> None:
        """Counts one more row under a remark. `is_loss` says that some of the row's text was left out."""
        self.notes.setdefault(text, Note(0, where)).count += 1
        self.has_losses |= is_loss

    def name_unused(self, names: Iterable[str], where: str) -> None:
        """Records fields that have no effect, each with the first place where it was seen."""
        for name in names:
            if len(self.unused) <= _MOST_UNUSED:  # one more is kept, to show that there are others
                self.unused.setdefault(name, where)

    @property
    def unit(self) -> str:
        """What `rows` counts."""
        return "pairs" if self.kind == PAIRS else "rows"

    @property
    def no_target(self) -> str:
        """The remark on rows that add nothing to the loss."""
        return "have no token to learn from" + (" on one side or both" if self.kind == PAIRS else "")

    @property
    def is_whole(self) -> bool:
        """Whether all the text of the fields in use is in the rows."""
        return not (self.dropped or self.tokens_cut or self.tokens_alone or self.has_losses)

    @property
    def unused_fields(self) -> str | None:
        """A line that names the unused fields, or None if there are none."""
        if not self.unused:
            return None
        names = ", ".join(f"{name[:60]!r}" for name in list(self.unused)[:_MOST_UNUSED])
        others = " and others" if len(self.unused) > _MOST_UNUSED else ""
        return f"fields that are not used: {names}{others} (first: {next(iter(self.unused.values()))})"

    @property
    def headline(self) -> str:
        """A line with the source's name, shapes and size."""
        images = f", {self.images:,} images" if self.images else ""
        return f"{self.name}: {' and '.join(self.shapes)}, {self.rows:,} {self.unit}, {self.tokens:,} tokens{images}"

    @property
    def remarks(self) -> list[str]:
        """A line for each warning, with the first place that it applies to."""
        total = self.rows + self.dropped
        counted = {f"{note.count:,} of {total:,} {self.unit} {text}": note.where for text, note in self.notes.items()}
        return [f"{text} (first: {where})" for text, where in (self.asides | counted).items()]

    def announce(self) -> None:
        """Logs the headline, the unused fields and the warnings."""
        log.info("%s", self.headline)
        if self.unused_fields:
            log.info("%s: %s", self.name, self.unused_fields)
        for remark in self.remarks:
            log.warning("%s: %s", self.name, remark)
