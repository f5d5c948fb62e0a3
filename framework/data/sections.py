"""Joins the rows of several sources into one sequence, in which each source has a named section."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import PurePosixPath

from framework.data.config import SourceConfig
from framework.data.reading.sources import DATA_SUFFIXES, Source
from framework.data.rows import Rows
from framework.errors import require
from framework.sizes import count_of

log = logging.getLogger(__name__)

_LONGEST_NAME = 40
_MANY_PASSES = 4  # over one source in an epoch, past which a warning is given


@dataclass(frozen=True)
class SourceSection:
    """Where one source's rows lie among the joined ones."""

    name: str  # short and unique, for reports and the keys of metrics
    start: int
    stop: int
    share: Fraction | None = None  # of the rows that are trained on, if the sources have weights

    def of(self, rows: Rows) -> Rows:
        """Returns this source's part of the joined rows."""
        return rows if self.stop - self.start == len(rows) else rows[self.start : self.stop]

    def passes(self, rows: Rows) -> Fraction:
        """Returns how often an epoch goes through this source. An epoch is as long as the joined rows are."""
        return Fraction(1) if self.share is None else self.share * len(rows) / (self.stop - self.start)

    def describe(self, rows: Rows) -> str:
        """Tells the source's share of an epoch, and how much of the source that takes."""
        count, passes = (self.stop - self.start) // rows.group_size, self.passes(rows)
        taken = count_of(round(count * passes), rows.unit[:-1], rows.unit)
        share = f"{float(passes * (self.stop - self.start) / len(rows)):.1%} of an epoch"
        if passes == 1:
            return f"{share}: its {taken}, once"
        if passes > 1:
            return f"{share}: {taken} from its {count:,}, so they repeat ({float(passes):,.2f} passes)"
        return f"{share}: {taken} of its {count:,}, and the next epoch goes on with the rest"


def join(
    parts: Sequence[Rows], names: Sequence[str], kind: str, weights: Sequence[float] = ()
) -> tuple[Rows, tuple[SourceSection, ...]]:
    """Joins sources' rows, and returns their sections. Tokens are not copied. One source alone needs no weight."""
    exact = [Fraction(str(weight)) for weight in weights] if len(parts) > 1 else []  # so 0.3 to 0.1 is 3 to 1
    sections, start = [], 0
    for at, (rows, name) in enumerate(zip(parts, names, strict=True)):
        sections.append(SourceSection(name, start, start + len(rows), exact[at] / sum(exact) if exact else None))
        start += len(rows)
    return Rows.joined(parts, kind), tuple(sections)


def announce(rows: Rows, sections: Sequence[SourceSection]) -> None:
    """Logs each source's share of a mix. Many repeats get a warning, since a model may learn such rows by heart."""
    for section in sections if len(sections) > 1 else ():
        level = logging.WARNING if section.passes(rows) > _MANY_PASSES else logging.INFO
        log.log(level, "%s is %s", section.name, section.describe(rows))


def hold_out(parts: Sequence[Rows], names: Sequence[str], fraction: float) -> tuple[list[Rows], list[Rows]]:
    """Holds out a fraction of each source. Returns what is left of each, and what is held out of each."""
    left, held, unit = [], [], parts[0].unit
    for rows, name in zip(parts, names, strict=True):
        total = int(rows.learned.sum()) // rows.group_size
        require(total > 1, f"data.eval_fraction needs two {unit} with targets, but {name} has one")
        own_left, own_held = rows.split(min(max(round(fraction * total), 1), total - 1))  # each gets at least one
        left.append(own_left)
        held.append(own_held)
    for at, name in enumerate(names if len(parts) > 1 else ()):
        # Sources may overlap, and what one holds out must not be learned from another.
        rows = left[at].without(held[:at] + held[at + 1 :])
        require(rows.learned.any(), f"{name} has nothing left to train on, since other sources hold out its {unit}")
        if copies := (len(left[at]) - len(rows)) // rows.group_size:
            some = count_of(copies, f"{unit[:-1]} is", f"{unit} are")
            log.warning("%s: %s left out, since another source holds out the same", name, some)
        left[at] = rows
    held_count, left_count = (sum(len(rows) // rows.group_size for rows in side) for side in (held, left))
    log.info("%s %s are held out, which leaves %s", f"{held_count:,}", unit, f"{left_count:,}")
    return left, held


def short_names(configs: Sequence[SourceConfig], sources: Sequence[Source]) -> list[str]:
    """Names each source that has no name by the end of its path, with the part before it where that tells two apart."""
    words = [_words(source) for source in sources]
    taken, names = {config.name for config in configs}, []
    for config, own in zip(configs, words, strict=True):
        is_unclear = any(other[-1] == own[-1] and other[-2:] != own[-2:] for other in words)
        base = "_".join(own[-2:] if is_unclear else own[-1:])[-_LONGEST_NAME:]
        choices = [base, *(f"{base[: _LONGEST_NAME - 4]}_{number}" for number in range(2, len(words) + 2))]
        names.append(config.name or next(choice for choice in choices if choice not in taken))
        taken.add(names[-1])
    return names


def _words(source: Source) -> list[str]:
    """Lists the parts of a source's path, in the characters that any tracker takes in a metric's key."""
    path = PurePosixPath(source.name.removesuffix(".gz"))
    if path.suffix.lower() in DATA_SUFFIXES:
        path = path.with_suffix("")
    words = ["_".join(re.findall(r"[\w-]+", part)).strip("_-") for part in path.parts]
    return [word for word in words if word] or ["data"]
