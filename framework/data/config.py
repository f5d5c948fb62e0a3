"""What to train on."""

import codecs
from dataclasses import dataclass, field

from framework.errors import HeadraceError, require


@dataclass(frozen=True)
class DataConfig:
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

    def __post_init__(self) -> None:
        require(self.seq_len is None or self.seq_len >= 2, f"data.seq_len is {self.seq_len}, but must be 2 or more")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise HeadraceError(f"data.encoding is {self.encoding!r}, which is not a text encoding") from None
