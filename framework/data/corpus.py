"""Opens a job's training and validation data as tokenised rows, through the cache."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from framework.data.cache import KEY_LENGTH, Maker, Stored, cached
from framework.data.chat.template_choice import set_template
from framework.data.config import DataConfig, SourceConfig
from framework.data.encoder import Encoder
from framework.data.images.expansion import Expander
from framework.data.images.sources import ImagesFound, ImageSources
from framework.data.labels import MAX_CLASSES, VERDICT_NAMES, doubts, in_order
from framework.data.preparation import write_rows
from framework.data.reading.sources import Source, find_source
from framework.data.rows import Rows, RowWriter
from framework.data.sections import SourceSection, announce, hold_out, join, short_names
from framework.data.sequences import opening_of
from framework.data.tally import Note, Tally
from framework.errors import HeadraceError, require, warn_once
from framework.model.hf.source import position_limit
from framework.model.images.processing import Processor
from framework.objectives.config import CLASSES, TEXT

_SEQ_LEN = 2048


@dataclass(frozen=True)
class Corpus:
    """A job's tokenised rows: those to train on, and those held out for evaluation.

    Each side has its sources' rows one after the other, and each row once, whatever the weights.
    """

    train: Rows
    held_out: Rows
    stop_tokens: tuple[int, ...] = ()  # those that end the replies which are learned
    tallies: tuple[Tally, ...] = ()  # of each source of data.train, and then of data.eval
    classes: tuple[str, ...] = ()  # their names, in the order of their numbers
    train_sections: tuple[SourceSection, ...] = ()
    held_out_sections: tuple[SourceSection, ...] = ()
    processor: Processor | None = None  # the model's, if any row that is learned has images

    @property
    def shares(self) -> list[float]:
        """Each source's share of the rows that are trained on. It is empty unless a mix has weights."""
        return [float(section.share) for section in self.train_sections if section.share]

    @property
    def mix(self) -> dict[str, list[Any]]:
        """What decides the order of a mix with weights, besides its rows and the seed. It is empty for other data."""
        sizes = [(section.stop - section.start) // self.train.group_size for section in self.train_sections]
        return {"data.weights": self.shares, "the size of each weighted source": sizes} if self.shares else {}


def open_corpus(
    config: DataConfig,
    tokenizer: Callable[[], Any],
    vocabulary: int,
    seq_len: int,
    kind: str = TEXT,
    processor: Callable[[], Processor] | None = None,
) -> Corpus:
    """Reads and tokenises `data.train` and `data.eval`, or finds them in the cache.

    `tokenizer` is called only if the data needs one. It must return the same object each time, since
    `data.chat_template` is set on that. With no `config.train`, there are no training rows. `kind` is that of the
    rows which the objective reads. `processor` loads that of a model that reads images, and is called if a row has one.
    """
    # All are found first, so that a misspelt path does not wait for the others to be tokenised.
    configs = config.train_sources, config.eval_sources
    sources = [find_source(each) for each in configs[0]], [find_source(each, held_out=True) for each in configs[1]]
    if config.chat_template:
        set_template(tokenizer(), config.chat_template)
    images = ImageSources(processor, tokenizer, bool(config.chat_template)) if processor else None
    for source_config, source in zip([*configs[0], *configs[1]], [*sources[0], *sources[1]], strict=True):
        if images:
            images.look_at(source, config.for_reading(source_config), kind)

    def read(own: Sequence[SourceConfig], found: list[Source]) -> list[Stored]:
        stored = []
        for source_config, source in zip(own, found, strict=True):
            with _advising(source_config, is_alone=len(configs[0]) < 2 and len(own) < 2):
                reading = config.for_reading(source_config)
                stored.append(_open(source, reading, Encoder(tokenizer, vocabulary, seq_len), kind, images))
        _announce([tally for _, tally in stored])
        return stored

    while True:  # each turn but the last finds one more source with images
        with contextlib.suppress(ImagesFound):
            trained, evaluated = map(read, configs, sources)
            break
    tallies = [tally for _, tally in trained]
    classes = _classes(tallies, [tally for _, tally in evaluated]) if kind == CLASSES else ()
    train, held_out = ([_numbered(*each, classes or VERDICT_NAMES) for each in side] for side in (trained, evaluated))
    names, held_out_names = map(short_names, configs, sources)
    if config.eval_fraction and train:
        train, held_out = hold_out(train, [tally.name for tally in tallies], config.eval_fraction)
        held_out_names = names
    rows, sections = join(train, names, kind, [each.weight for each in configs[0] if each.weight])
    held_out_rows, held_out_sections = join(held_out, held_out_names, kind)
    announce(rows, sections)
    stop_tokens = {token for tally in tallies for token in tally.stop_tokens}
    stop_tokens -= {token for tally in tallies for token in tally.mid_turn_tokens}
    all_tallies = tuple(tally for _, tally in trained + evaluated)
    has_images = any(each.image_work[each.learned].any() for each in (rows, held_out_rows)) if images else False
    used = images.processor if images and has_images else None
    if not used and config.train and (config.processor or config.image_folder):
        warn_once("data.processor and data.image_folder have no effect, since no row has an image.")
    stops = tuple(sorted(stop_tokens))
    return Corpus(rows, held_out_rows, stops, all_tallies, classes, sections, held_out_sections, used)


def row_limit(config: DataConfig, model: Any) -> int:
    """Returns the most tokens in a row: `data.seq_len`, or its default for this model."""
    return config.seq_len or min(_SEQ_LEN, position_limit(model) or _SEQ_LEN)


@contextlib.contextmanager
def _advising(source: SourceConfig, is_alone: bool) -> Iterator[None]:
    """Adds to an error that advises a key of the section, which holds for all sources, how to give it for one."""
    try:
        yield
    except HeadraceError as error:
        key = re.search(r"data\.(columns|ignore|separator|encoding|image_folder)\b", str(error))
        if key is None or (is_alone and getattr(source, key[1]) is None):
            raise
        own = f"{{path: {source.path}, {key[1]}: ...}}"
        raise HeadraceError(f"{str(error).rstrip('.')}. A source's own key replaces data.{key[1]}: {own}.") from error


def _announce(tallies: list[Tally]) -> None:
    """Logs what was read. Labels are judged over all sources together, since each may hold just one of them."""
    if tallies:
        tallies[-1].asides.update(doubts(_together(tallies)))
    for tally in tallies:
        tally.announce()


def _together(tallies: list[Tally]) -> Tally:
    """Adds up the rows and the labels of several sources."""
    whole = Tally("the sources" if len(tallies) > 1 else tallies[0].name, tallies[0].kind)
    for tally in tallies:
        whole.rows += tally.rows
        for label, note in tally.labels.items():
            whole.labels.setdefault(label, Note(0, note.where)).count += note.count
    return whole


def _classes(trained: list[Tally], evaluated: list[Tally]) -> tuple[str, ...]:
    """Returns the classes of the training rows, or else those of the held-out ones, of which one may be enough."""
    if not (trained or evaluated):
        return ()
    whole = _together(trained or evaluated)
    classes = in_order(whole.labels)
    if trained and len(classes) == 1:
        raise HeadraceError(f"Every row of {whole.name} has the class {classes[0]!r}, but there must be two or more")
    require(len(classes) <= MAX_CLASSES, f"The sources have {len(classes):,} classes, but there may be {MAX_CLASSES:,}")
    return classes


def _numbered(rows: Rows, tally: Tally, names: tuple[str, ...]) -> Rows:
    """Numbers the rows' labels by their places in `names`. The cache has them in the order in which they appear."""
    if rows.labels is None:
        return rows
    numbers = {name: number for number, name in enumerate(names)}
    for name, first in tally.labels.items():
        require(name in numbers, f"{first.where}: the class is {name!r}, which no row of data.train has")
    return rows.relabelled([numbers[name] for name in tally.labels])


def _open(source: Source, config: DataConfig, encoder: Encoder, kind: str, images: ImageSources | None) -> Stored:
    identity, tokenizer = source.identity(), encoder.tokenizer
    asked = functools.cache(lambda: tokenizer())  # its cache tells whether the rows needed a tokenizer
    encoder, of_images = replace(encoder, tokenizer=asked), None
    if images and images.labels:
        processor = images.processor
        encoder = replace(encoder, reserved=processor.reserved_tokens)
        if source.label in images.labels:
            encoder = replace(encoder, expander=Expander(processor, config.image_folder))
            of_images = processor.values, processor.backend, config.image_folder

    def write(writer: RowWriter) -> Tally:
        tally = write_rows(source, config, encoder, writer, kind)
        require(source.identity() == identity, f"{source.name} changed while it was being read")
        return tally

    reading = config.encoding, config.separator, config.columns, config.ignore
    settings = *reading, encoder.vocabulary, encoder.seq_len, kind, encoder.reserved, of_images
    tokenizer_key = functools.cache(lambda: _tokenizer_key(tokenizer()))
    maker = Maker(
        key=_key(identity, source.label, settings, _code()),
        tokenizer_key=tokenizer_key,
        used_tokenizer=lambda: asked.cache_info().currsize > 0,
        write=write,
    )
    try:
        rows, tally = cached(maker)
    except HeadraceError as error:
        if images:
            images.reconsider(source, error)
        raise
    tally.has_losses |= source.skips_files  # not stored, since such files are no part of the cache's key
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
