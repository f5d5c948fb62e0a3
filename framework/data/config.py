"""The `data` section of the config."""

import codecs
from dataclasses import dataclass, field

from framework.data.reading.columns import check_mapping
from framework.errors import HeadraceError, require

_SEPARATORS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


@dataclass(frozen=True)
class DataConfig:
    """Which data to train on and how to read it. docs/configuration.md describes each key."""

    train: str | None = None
    eval: str | None = None
    eval_fraction: float | None = None
    encoding: str | None = None
    separator: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    chat_template: str | None = None
    seq_len: int | None = None
    shuffle: bool = True
    pack: bool = False
    ignore: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        require(self.seq_len is None or self.seq_len >= 2, f"data.seq_len is {self.seq_len}, but must be 2 or more")
        for key in ("train", "eval", "chat_template"):
            require(getattr(self, key) != "", f"data.{key} is empty")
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

    @property
    def delimiter(self) -> str | None:
        """The character that `separator` names."""
        return self.separator and _SEPARATORS.get(self.separator.lower(), self.separator)
