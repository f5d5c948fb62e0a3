"""Gives each image of a rendered chat the tokens that the model's processor would, and keeps those whole.

    rendered:   User: <image> What is it? Assistant: A cat.
    expanded:   User: <start><image><image><image><end> What is it? Assistant: A cat.

Worker processes import this too, so nothing here imports torch.
"""

import bisect
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from framework.data.chat.images import MARK
from framework.data.chat.messages import Chat
from framework.data.images.files import MAX_BYTES, MAX_PIXELS, inspect_image
from framework.data.rows import IGNORE, ImageRow, Row, RowImages, StoredImage
from framework.errors import HeadraceError, require

# A source that was taken for text is read again if its error has these words.
NEEDS_PROCESSOR = "images, but the model reads only text"
MAX_ROW_PIXELS = 4 * MAX_PIXELS
MAX_ROW_BYTES = 4 * MAX_BYTES  # of embedded images

_ANIMATED = "have an animated image, of which only the first frame is used"
_KEPT_SIZES = 4096


@dataclass(frozen=True)
class Expanded:
    """A rendered chat in which each image has its tokens."""

    text: str
    rendered: str  # the text before that
    places: list[int]  # of the images in `rendered`
    spans: list[tuple[int, int]]  # their characters in `text`
    growth: list[int]  # by how much `text` is longer, before the first image and after each
    images: list[StoredImage]
    work: int
    notes: list[str]

    def moved(self, place: int) -> int:
        """Returns where a character of `rendered` is in `text`."""
        return place + self.growth[bisect.bisect_left(self.places, place)]

    def cut(self, row: Row, starts: np.ndarray, stops: np.ndarray) -> Row | None:
        """Adds the images to a row, which is the start of the tokens whose characters are `starts` to `stops`.

        If an image does not fit, the row ends with its last target before that image. With none, there is no row.
        """
        ids, labels = row
        images: list[StoredImage] = []
        for image, (start, stop) in zip(self.images, self.spans, strict=True):
            tokens = np.flatnonzero((start < stops) & (starts < stop))
            first = max(int(tokens[0]), images[-1].stop if images else 0)  # line breaks around two may be one token
            images.append(image._replace(start=first, stop=int(tokens[-1]) + 1))
            labels[tokens[0] : tokens[-1] + 1] = IGNORE
        if images[-1].stop > len(ids):
            targets = np.flatnonzero(labels != IGNORE)
            if not len(targets):
                return None
            ids, labels = ids[: targets[-1] + 1], labels[: targets[-1] + 1]
        kept = tuple(image for image in images if image.stop <= len(ids))
        if not kept:
            return Row(ids, labels)
        text = self.rendered[: self.places[len(kept)]] if len(kept) < len(images) else self.rendered
        work = self.work * _tokens(kept) // _tokens(images)
        return ImageRow.of(ids, labels, RowImages(text, kept, work))


class Expander:
    """Expands the images of one source's chats. Several threads may call it at once."""

    def __init__(self, processor: Any, folder: str | None) -> None:
        """`processor` is a `Processor`. Paths start at `folder`, or without one at that of each row's file."""
        self._token, self._folder = processor.image_token, folder
        self._others = [token for token in processor.reserved_tokens if token != self._token]
        # An image's tokens follow from its size, and processing it would take many times as long as decoding it.
        self._expansions = functools.lru_cache(_KEPT_SIZES)(processor.expansions)
        self.left_out: dict[str, list[int]] = {}  # the stamps of the files that were read, and that no row has kept

    def note_kept(self, row: Row) -> None:
        """Takes the files of a stored row off `left_out`, since the row has their stamps."""
        for image in row.images.images if isinstance(row, ImageRow) else ():
            self.left_out.pop(image.path or "", None)

    def __call__(self, rendered: str, given: Sequence[str | bytes], folder: str) -> Expanded:
        places = [found.start() for found in re.finditer(re.escape(self._token), rendered)]
        require(
            len(places) >= len(given),
            f"the chat template shows {len(places)} of the row's {len(given)} images. It may leave out those of some "
            "roles, or be a template for text alone. data.chat_template names another.",
        )
        for token in [self._token] * (len(places) > len(given)) + [each for each in self._others if each in rendered]:
            raise reserved_error(token)
        images, notes = self._inspected(given, self._folder or folder)
        expansions, work = self._expansions(tuple((image.width, image.height) for image in images))
        spans, growth = [], [0]
        for place, expansion in zip(places, expansions, strict=True):
            spans.append((place + growth[-1], place + growth[-1] + len(expansion)))
            growth.append(growth[-1] + len(expansion) - len(self._token))
        between = rendered.split(self._token)
        text = "".join(words + expansion for words, expansion in zip(between, [*expansions, ""], strict=True))
        return Expanded(text, rendered, places, spans, growth, images, work, notes)

    def _inspected(self, given: Sequence[str | bytes], folder: str) -> tuple[list[StoredImage], list[str]]:
        images, notes = [], []
        for each in given:
            image, is_animated = inspect_image(each, folder)
            images.append(image)
            if image.path:
                self.left_out[image.path] = image.stamp
            notes += [_ANIMATED] * is_animated
            pixels, size = sum(one.width * one.height for one in images), sum(len(one.content) for one in images)
            require(pixels <= MAX_ROW_PIXELS, f"a row's images may have {MAX_ROW_PIXELS:,} pixels together")
            require(size <= MAX_ROW_BYTES, f"a row's embedded images may have {MAX_ROW_BYTES >> 20} MiB together")
        return images, notes


def check_chat(chat: Chat, has_expander: bool) -> None:
    """Refuses images in a source that is read as text, and a mark with no image in one that is not."""
    require(has_expander or not chat.images, f"a message's parts hold {NEEDS_PROCESSOR}")
    if has_expander:
        requests = ("".join(message["content"]) for message in chat.messages if message["role"] == "user")
        require(not any(MARK in text for text in requests), f"the row has an {MARK} mark, but no image for it")


def refuse_reserved(row: Row, reserved: Mapping[str, int]) -> None:
    """Refuses a row with no images that has a token in whose place the model would put one."""
    for token, number in reserved.items():
        if not isinstance(row, ImageRow) and number in row.input_ids:
            raise reserved_error(token)


def reserved_error(token: str) -> HeadraceError:
    return HeadraceError(
        f"the text has {token}, which this model keeps for an image, a sound or a video, but the row gives none for it"
    )


def _tokens(images: Sequence[StoredImage]) -> int:
    return sum(image.stop - image.start for image in images)
