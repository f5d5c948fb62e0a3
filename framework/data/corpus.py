"""A job's data, as the rest of the program sees it."""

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
from framework.data.encoder import Encoder, opening_of
from framework.data.preparation import write_rows
from framework.data.reading.sources import Source, find_source
from framework.data.rows import Rows, RowWriter
from framework.data.tally import Tally
from framework.errors import require
from framework.model.hf.source import position_limit

log = logging.getLogger(__name__)

_SEQ_LEN = 2048


@dataclass(frozen=True)
class Corpus:
    train: Rows
    held_out: Rows
    stop_tokens: tuple[int, ...] = ()  # those that end the replies which are learned
    tallies: tuple[Tally, ...] = ()  # of data.train and data.eval


def open_corpus(config: DataConfig, tokenizer: Callable[[], Any], vocabulary: int, seq_len: int) -> Corpus:
    """With no `config.train`, it is empty. `tokenizer` gives the same object each time, which gets the template."""
    sources = [config.train and find_source(config.train), config.eval and find_source(config.eval, held_out=True)]
    if config.chat_template:
        set_template(tokenizer(), config.chat_template)
    (train, learned), (held_out, measured) = (
        _open(source, config, tokenizer, vocabulary, seq_len) if source else (Rows.empty(), None) for source in sources
    )
    if config.eval_fraction and config.train:
        total = int(train.learned.sum())
        require(total > 1, f"data.eval_fraction needs two rows with targets, but {config.train} has one")
        train, held_out = train.split(min(max(round(config.eval_fraction * total), 1), total - 1))
        log.info("%s rows are held out, which leaves %s", f"{len(held_out):,}", f"{len(train):,}")
    stop_tokens = tuple(sorted(set(learned.stop_tokens) - set(learned.mid_turn_tokens))) if learned else ()
    return Corpus(train, held_out, stop_tokens, tuple(filter(None, (learned, measured))))


def row_limit(config: DataConfig, model: Any) -> int:
    """`data.seq_len`, or its default for this model."""
    return config.seq_len or min(_SEQ_LEN, position_limit(model) or _SEQ_LEN)


def _open(source: Source, config: DataConfig, tokenizer: Callable[[], Any], vocabulary: int, seq_len: int) -> Stored:
    identity = source.identity()
    asked = functools.cache(lambda: tokenizer())  # its cache tells whether the rows needed a tokenizer

    def write(writer: RowWriter) -> Tally:
        tally = write_rows(source, config, Encoder(asked, vocabulary, seq_len), writer)
        require(source.identity() == identity, f"{source.name} changed while it was being read")
        return tally

    settings = config.encoding, config.separator, config.columns, config.ignore, vocabulary, seq_len
    tokenizer_key = functools.cache(lambda: _tokenizer_key(tokenizer()))
    maker = Maker(_key(identity, settings, _code()), tokenizer_key, lambda: asked.cache_info().currsize > 0, write)
    rows, tally = cached(maker)
    tally.has_losses |= source.skips_files  # not stored, since such files are no part of the cache's key
    tally.announce()
    return rows, tally


def _tokenizer_key(tokenizer: Any) -> str:
    """By what it does, not by where it came from."""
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
    """Another release of this package may give other rows."""
    return _key([file.read_text("utf-8") for file in sorted(Path(__file__).parent.rglob("*.py"))])


def _key(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:KEY_LENGTH]
