"""Opens a job's training and validation data as tokenised rows, through the cache."""

import functools
import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from framework.data.cache import KEY_LENGTH, Maker, Stored, cached
from framework.data.chat.template_choice import set_template
from framework.data.config import DataConfig
from framework.data.encoder import Encoder
from framework.data.labels import VERDICT_NAMES, in_order
from framework.data.preparation import write_rows
from framework.data.reading.sources import Source, find_source
from framework.data.rows import Rows, RowWriter
from framework.data.sequences import opening_of
from framework.data.tally import Tally
from framework.errors import require
from framework.model.hf.source import position_limit
from framework.objectives.config import CLASSES, TEXT, VERDICTS

log = logging.getLogger(__name__)

_SEQ_LEN = 2048


@dataclass(frozen=True)
class Corpus:
    """A job's tokenised rows: those to train on, and those held out for evaluation."""

    train: Rows
    held_out: Rows
    stop_tokens: tuple[int, ...] = ()  # those that end the replies which are learned
    tallies: tuple[Tally, ...] = ()  # of data.train and data.eval
    classes: tuple[str, ...] = ()  # their names, in the order of their numbers


def open_corpus(
    config: DataConfig, tokenizer: Callable[[], Any], vocabulary: int, seq_len: int, kind: str = TEXT
) -> Corpus:
    """Reads and tokenises `data.train` and `data.eval`, or finds them in the cache.

    `tokenizer` is called only if the data needs one. It must return the same object each time, since
    `data.chat_template` is set on that. With no `config.train`, there are no training rows. `kind` is that of the
    rows which the objective reads.
    """
    train_source = find_source(config.train) if config.train else None
    eval_source = find_source(config.eval, held_out=True) if config.eval else None
    if config.chat_template:
        set_template(tokenizer(), config.chat_template)

    def rows_of(source: Source | None) -> tuple[Rows, Tally | None]:
        return _open(source, config, tokenizer, vocabulary, seq_len, kind) if source else (Rows.empty(kind), None)

    train, train_tally = rows_of(train_source)
    held_out, eval_tally = rows_of(eval_source)
    classes = _classes(train_tally or eval_tally) if kind == CLASSES else ()
    if kind in (VERDICTS, CLASSES):
        names = classes or VERDICT_NAMES
        train, held_out = _numbered(train, train_tally, names), _numbered(held_out, eval_tally, names)
    if config.eval_fraction and train_tally:
        size, unit = train.group_size, train_tally.unit
        total = int(train.learned.sum()) // size
        require(total > 1, f"data.eval_fraction needs two {unit} with targets, but {config.train} has one")
        wanted = round(config.eval_fraction * total)
        train, held_out = train.split(min(max(wanted, 1), total - 1))  # each side gets at least one
        log.info("%s %s are held out, which leaves %s", f"{len(held_out) // size:,}", unit, f"{len(train) // size:,}")
    stop_tokens = set(train_tally.stop_tokens) - set(train_tally.mid_turn_tokens) if train_tally else set()
    tallies = tuple(tally for tally in (train_tally, eval_tally) if tally)
    return Corpus(train, held_out, tuple(sorted(stop_tokens)), tallies, classes)


def row_limit(config: DataConfig, model: Any) -> int:
    """Returns the most tokens in a row: `data.seq_len`, or its default for this model."""
    return config.seq_len or min(_SEQ_LEN, position_limit(model) or _SEQ_LEN)


def _classes(tally: Tally | None) -> tuple[str, ...]:
    if tally is None:
        return ()
    classes = in_order(tally.labels)
    require(len(classes) > 1, f"Every row of {tally.name} has the class {classes[0]!r}, but there must be two or more")
    return classes


def _numbered(rows: Rows, tally: Tally | None, names: tuple[str, ...]) -> Rows:
    """Numbers the rows' labels by their places in `names`. The cache has them in the order in which they appear."""
    if tally is None:
        return rows
    numbers = {name: number for number, name in enumerate(names)}
    for name, first in tally.labels.items():
        require(name in numbers, f"{first.where}: the class is {name!r}, which no row of data.train has")
    return rows.relabelled([numbers[name] for name in tally.labels])


def _open(
    source: Source, config: DataConfig, tokenizer: Callable[[], Any], vocabulary: int, seq_len: int, kind: str
) -> Stored:
    identity = source.identity()
    asked = functools.cache(lambda: tokenizer())  # its cache tells whether the rows needed a tokenizer

    def write(writer: RowWriter) -> Tally:
        tally = write_rows(source, config, Encoder(asked, vocabulary, seq_len), writer, kind)
        require(source.identity() == identity, f"{source.name} changed while it was being read")
        return tally

    settings = config.encoding, config.separator, config.columns, config.ignore, vocabulary, seq_len, kind
    tokenizer_key = functools.cache(lambda: _tokenizer_key(tokenizer()))
    maker = Maker(
        key=_key(identity, settings, _code()),
        tokenizer_key=tokenizer_key,
        used_tokenizer=lambda: asked.cache_info().currsize > 0,
        write=write,
    )
    rows, tally = cached(maker)
    tally.has_losses |= source.skips_files  # not stored, since such files are no part of the cache's key
    tally.announce()
    return rows, tally


def _tokenizer_key(tokenizer: Any) -> str:
    """Returns a hash of how the tokenizer behaves, which does not depend on where it was loaded from."""
    opening = opening_of(tokenizer)  # first, since a call resets the truncation and padding that are described below
    if tokenizer.is_fast:
        rules = tokenizer.backend_tokenizer.to_str()
    else:
        files = [tokenizer.init_kwargs.get(name) for name in tokenizer.vocab_files_names]
        contents = [hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files if file]
        options = {key: value for key, value in tokenizer.init_kwargs.items() if isinstance(value, bool)}
        rules = tokenizer.get_vocab(), contents, options
    facts = tokenizer.special_tokens_map, tokenizer.chat_template, tokenizer.split_special_tokens
    return _key(type(tokenizer).__name__, rules, opening, facts, version("transformers"), version("tokenizers"))


@functools.cache
def _code() -> str:
    """Returns a hash of this package's source, since another release may tokenise the same data differently."""
    return _key([file.read_text("utf-8") for file in sorted(Path(__file__).parent.rglob("*.py"))])


def _key(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:KEY_LENGTH]
