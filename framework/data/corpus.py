"""A job's data, as the rest of the program sees it."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from framework.data.config import DataConfig
from framework.data.rows import Row, RowReader


class Rows(Sequence[Row]):
    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows
        self.lengths = np.array([len(row.input_ids) for row in rows], np.int64)
        self.learned = np.array([row.has_targets for row in rows], bool)
        self.digest = hashlib.blake2b(b"".join(part.tobytes() for row in rows for part in row)).hexdigest()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]


@dataclass(frozen=True)
class Corpus:
    train: Rows
    held_out: Rows
    stop_tokens: tuple[int, ...] = ()  # those that end the replies which are learned


def open_corpus(config: DataConfig, tokenizer: Callable[[], Any], vocabulary: int, seq_len: int) -> Corpus:
    """With no `config.train`, it is empty."""
    read = RowReader(tokenizer, vocabulary, seq_len, config.encoding)
    return Corpus(*(Rows(read(name) if name else []) for name in (config.train, config.eval)))  # type: ignore[arg-type]
