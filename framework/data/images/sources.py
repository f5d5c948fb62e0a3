"""Decides which of a job's sources have images, and loads the model's processor only if one has.

A run of text alone thus needs neither Pillow nor the processor's files, and keeps its tokenizer's chat template.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from framework.data.chat.images import MARK, has_image_parts
from framework.data.chat.messages import holds_messages, side_of
from framework.data.config import DataConfig
from framework.data.images.expansion import NEEDS_PROCESSOR
from framework.data.reading.formats import read_examples
from framework.data.reading.shapes import PLAIN, SIDES, Example
from framework.data.reading.sources import Source
from framework.data.tally import Tally
from framework.errors import HeadraceError, warn_once
from framework.model.images.processing import Processor

log = logging.getLogger(__name__)

_FIRST_ROWS = 256
_CHATS = ("messages", "conversations", "prompt", *SIDES)


class ImagesFound(Exception):
    """A source that was read as text has images after all, so all sources must be opened again."""


@dataclass
class ImageSources:
    """The sources that are known to have images, in a job whose model reads them."""

    load: Callable[[], Processor]
    tokenizer: Callable[[], Any]
    keeps_template: bool  # whether data.chat_template has chosen one
    labels: set[str] = field(default_factory=set)

    @cached_property
    def processor(self) -> Processor:
        """The model's processor. Loading it gives the tokenizer its chat template, since only that places images."""
        processor, tokenizer = self.load(), self.tokenizer()
        if processor.chat_template not in (None, tokenizer.chat_template) and not self.keeps_template:
            log.info("The data has images, so all chats use the processor's chat template, and not the tokenizer's.")
            tokenizer.chat_template = processor.chat_template
        return processor

    def look_at(self, source: Source, config: DataConfig, kind: str) -> None:
        """Reads a source's first rows, which mostly tell that it has images before anything is tokenised in vain."""
        if source.part.needs_count:
            return
        examples = read_examples(source, config, lambda share: None, Tally(source.label, kind))
        rows = itertools.takewhile(lambda example: example.shape != PLAIN, itertools.islice(examples, _FIRST_ROWS))
        marked = None  # the first row with a mark
        with contextlib.suppress(HeadraceError, RecursionError):  # the real reading reports it
            for example in rows:
                if _has_images(example):
                    self.labels.add(source.label)
                    return
                if not marked and not example.dropped_by and MARK in str(example.fields):
                    marked = example.where
        if marked:
            warn_once(
                f"{marked} has an {MARK} mark, but no image, so the mark is taken as text. If a field holds the "
                "images, name it with data.columns.images."
            )

    def reconsider(self, source: Source, error: HeadraceError) -> None:
        """Raises `ImagesFound` if a source failed only because it was taken for text."""
        # The words tell, since the error may come from a worker, or through the cache from another rank.
        if NEEDS_PROCESSOR in str(error) and source.label not in self.labels:
            self.labels.add(source.label)
            raise ImagesFound from error


def _has_images(example: Example) -> bool:
    fields = example.fields
    chats = (side_of(fields, key, "user") for key in _CHATS if holds_messages(fields.get(key)))
    return not example.dropped_by and ("images" in fields or any(map(has_image_parts, chats)))
