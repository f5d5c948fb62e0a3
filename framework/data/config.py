"""The `data` section of the config."""

import codecs
import difflib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from framework.data.reading.columns import check_mapping
from framework.data.reading.slices import split_off_slice
from framework.errors import HeadraceError, require

MAX_SOURCES = 256

_SEPARATORS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
# The keys of the section that a source may have for itself.
_READING = ("columns", "ignore", "separator", "encoding", "image_folder")


@dataclass(frozen=True)
class SourceConfig:
    """One entry of `data.train` or `data.eval`. Where it has None, the section's own key holds."""

    path: str
    name: str | None = None  # in reports and in the keys of metrics
    weight: float | None = None
    max_rows: int | None = None
    subset: str | None = None  # of a hub data set
    split: str | None = None  # of a hub data set, a slice, or both, as in train[:10%]
    columns: dict[str, str] | None = None
    ignore: list[str] | None = None
    separator: str | None = None
    encoding: str | None = None
    image_folder: str | None = None

    def __post_init__(self) -> None:
        for key in ("path", "name", "subset", "split", "separator", "encoding", "image_folder"):
            value = getattr(self, key)
            require(value is None or isinstance(value, str), f"{key} is read as {value!r}. Put it in quotes.")
            require(value != "", f"{key} is empty")
        is_short = self.name is None or re.fullmatch(r"[\w-]{1,40}", self.name)
        require(is_short, f"name is {self.name!r}, but must be up to 40 letters, digits, - and _")
        is_weight = self.weight is None or (type(self.weight) in (int, float) and 0 < self.weight < math.inf)
        require(is_weight, f"weight is {self.weight!r}, but must be a number above 0")
        is_count = self.max_rows is None or (type(self.max_rows) is int and self.max_rows > 0)
        require(is_count, f"max_rows is {self.max_rows!r}, but must be a whole number above 0")
        is_mapping = isinstance(self.columns, dict) and _all_text([*self.columns, *self.columns.values()])
        require(self.columns is None or is_mapping, "columns must map fields to names, as in {prompt: question}")
        is_list = isinstance(self.ignore, list) and _all_text(self.ignore)
        require(self.ignore is None or is_list, "ignore must be a list of names, as in [images, label]")
        split_off_slice(self.split or "")


@dataclass(frozen=True)
class DataConfig:
    """Which data to train on and how to read it. docs/configuration.md describes each key."""

    train: Any = None  # a path, a mapping with the keys of `SourceConfig`, or a list of those
    eval: Any = None  # likewise
    eval_fraction: float | None = None
    encoding: str | None = None
    separator: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    chat_template: str | None = None
    seq_len: int | None = None
    shuffle: bool = True
    pack: bool = False
    ignore: list[str] = field(default_factory=list)
    weights: list[float] | None = None
    max_rows: int | None = None
    image_folder: str | None = None
    processor: dict[str, Any] = field(default_factory=dict)  # settings that replace those of the model's processor

    def __post_init__(self) -> None:
        require(self.seq_len is None or self.seq_len >= 2, f"data.seq_len is {self.seq_len}, but must be 2 or more")
        for key in ("train", "eval", "chat_template", "image_folder"):
            require(getattr(self, key) not in ("", [], {}), f"data.{key} is empty")
        if (share := self.eval_fraction) is not None:
            require(0 < share < 1, f"data.eval_fraction is {share}, but must be above 0 and below 1")
            require(self.eval is None, "Give data.eval or data.eval_fraction, and set the other to null")
        require(
            self.delimiter is None or (len(self.delimiter) == 1 and self.delimiter not in '"\r\n'),
            f"data.separator is {self.separator!r}, but must be one character, or `tab`",
        )
        check_mapping(self.columns)
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise HeadraceError(f"data.encoding is {self.encoding!r}, which is not a text encoding") from None
        require(self.max_rows is None or self.max_rows > 0, f"data.max_rows is {self.max_rows}, but must be above 0")
        self._check_weights()
        require(
            all(source.weight is None for source in self.eval_sources),
            "A source of data.eval has a weight, but an evaluation takes each row once. Its max_rows can limit it.",
        )

    @property
    def delimiter(self) -> str | None:
        """The character that `separator` names."""
        return self.separator and _SEPARATORS.get(self.separator.lower(), self.separator)

    @property
    def train_sources(self) -> tuple[SourceConfig, ...]:
        """The sources of `data.train`, with what `data.weights` and `data.max_rows` say of each."""
        sources = self._sources("train")
        weights: Sequence[float | None] = self.weights or [source.weight for source in sources]
        return tuple(
            replace(source, weight=weight, max_rows=source.max_rows or self.max_rows)
            for source, weight in zip(sources, weights, strict=False)
        )

    @property
    def eval_sources(self) -> tuple[SourceConfig, ...]:
        """The sources of `data.eval`."""
        return self._sources("eval")

    def for_reading(self, source: SourceConfig) -> "DataConfig":
        """Returns the settings by which one source is read: its own where it has any, and otherwise the section's."""
        own = {key: value for key in _READING if (value := getattr(source, key)) is not None}
        return replace(self, train=None, eval=None, weights=None, **own)

    def _sources(self, key: str) -> tuple[SourceConfig, ...]:
        given = getattr(self, key)
        entries = [] if given is None else given if isinstance(given, list | tuple) else [given]
        require(len(entries) <= MAX_SOURCES, f"data.{key} has {len(entries):,} sources, but may have {MAX_SOURCES}")
        sources = []
        for number, entry in enumerate(entries, start=1):
            try:
                sources.append(_source(entry))
                self.for_reading(sources[-1])  # which checks its keys as it does the section's
            except HeadraceError as error:
                raise HeadraceError(f"Source {number} of data.{key}: {error}") from None
        names = [source.name for source in sources if source.name]
        for name in names:
            require(names.count(name) == 1, f"Two sources of data.{key} have the name {name}")
        return tuple(sources)

    def _check_weights(self) -> None:
        sources = self._sources("train")
        if self.weights:
            require(
                all(type(weight) in (int, float) and 0 < weight < math.inf for weight in self.weights),
                f"data.weights is {self.weights}, but each must be a number above 0",
            )
            require(
                len(self.weights) == len(sources) or not sources,  # a plan may have no data
                f"data.weights needs one weight for each source of data.train, but has {len(self.weights)} for "
                f"{len(sources)}. With data.weights=null, each row is taken once an epoch.",
            )
        lacking = [source.path for source in sources if source.weight is None]
        if len(lacking) < len(sources):
            require(not self.weights, "Give data.weights or a weight in each source of data.train, not both")
            require(not lacking, f"Give every source of data.train a weight, or none. {''.join(lacking[:1])} has none.")


def _source(entry: Any) -> SourceConfig:
    entry = entry if isinstance(entry, dict) else {"path": entry}
    known = [each.name for each in fields(SourceConfig)]
    for key in entry:
        if key not in known:
            nearest = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(str(key), known, 1))
            raise HeadraceError(f"there is no key {key}.{nearest} A source may have {', '.join(known)}.")
    require(entry.get("path") is not None, "it needs a path")
    return SourceConfig(**entry)


def _all_text(values: list[Any]) -> bool:
    return all(isinstance(value, str) for value in values)
