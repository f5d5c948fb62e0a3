"""Honours or refuses the fields that are no part of a row's shape, and yet change what the row means."""

import enum
import itertools
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from framework.data.reading.values import is_blank, truth_of
from framework.errors import HeadraceError, require


class Meaning(enum.Enum):
    """What an extra field can mean. Each value is a pattern for the names of such fields, in lower case."""

    MEDIA = (
        r"(input_|decoded_|question_)?(image|img|screenshot|video|audio|speech|wav|media)s?"
        r"(_?(url|uri|path|file|filepath|file_?name|name|list|array|bytes|base64|b64|data)s?|_?\d+)?"
        r"|(video_)?frames|multi_?modal_(data|inputs)|pixel_values(_videos)?|input_features|input_values"
    )
    PREFERENCE = (
        r"(chosen|rejected)(_(response|messages?|conversations?|completion|answer|output|text|input_ids|ids))?"
        r"|(response|messages|completion|answer|output|text|input_ids)_(chosen|rejected)"
        r"|(non_|dis)?preferred_(output|response|completion)|negative_messages"
    )
    LABEL = r"label|kto_tag|kto_label|(is_)?(un)?desirable|(is_)?preferred|(is|if)_(chosen|rejected)"
    WEIGHT = r"weight|loss_weight|sample_weight|loss_scale"
    MASK = r"mask|(completion|assistant|assistant_tokens|loss|labels?|response|action|target)_masks?|loss_weights"
    PACKING = r"position_ids|seq_lengths|seq_lens"
    TEMPLATE = r"chat_template"


ONLY_TEXT_AND_IMAGES = "only text and images can be trained on"
WHERE_IMAGES_GO = (
    "Images are read from a message's parts, and from a field `images` (or the one that data.columns.images names) "
    "beside a chat or a prompt and its completion."
)

_NOT_TRAINED = {"video": "video|frames", "sound": "audio|speech|wav|input_features|input_values"}
_BAD_LABELS = ("-1", "-1.0", "bad", "rejected", "undesirable")
_GOOD_LABELS = ("good", "chosen", "desirable")
_FLAGS = ("chosen", "rejected")  # they hold a reply, or say which of the two the row's own is
_FILE = re.compile(r"[/\\]|\.\w{2,4}\s*$|^\s*[\[{]")  # a path, a URL, or a list that a cell spells


@lru_cache(1024)
def meaning_of(name: str) -> Meaning | None:
    """Looks up what a field means by its folded name. Most fields mean nothing, and give None."""
    return next((meaning for meaning in Meaning if re.fullmatch(meaning.value, name)), None)


def holds_media(value: Any) -> bool:
    """Tells whether a field with such a name holds images, sound or video, and not a count, a flag or a description."""
    is_count = isinstance(value, int | float) or truth_of(value) is not None  # or a flag, as in "video": false
    is_prose = isinstance(value, str) and " " in value.strip() and not _FILE.search(value)
    return not (is_count or is_prose or is_blank(value))


def check_media(name: str, value: Any) -> None:
    """Refuses a field that holds sound or video, or images where they are not read."""
    if not holds_media(value):
        return
    for medium, pattern in _NOT_TRAINED.items():
        require(not re.search(pattern, name.lower()), f"{name!r} holds {medium}, but {ONLY_TEXT_AND_IMAGES}.")
    raise HeadraceError(f"{name!r} holds images or other media, which the text would lack. {WHERE_IMAGES_GO}")


def verdict(name: str, key: str, value: Any, used: Mapping[str, Any], names: Collection[str]) -> bool | None:
    """Tells whether a field lets its row be learned, or None if it has no say. Raises if it cannot be honoured.

    `key` is the field's folded name. `used` has the fields of the row's shape, and `names` the data's names for them.
    """
    try:
        return _verdict(name, key, value, used, names)
    except HeadraceError as error:
        raise HeadraceError(f"{error} To train as if the field were not there, give data.ignore=[{key}].") from None


def label_of(key: str, value: Any) -> bool | None:
    """Tells whether a field calls its reply good, or None if it is no such label. `key` is its folded name."""
    if meaning_of(key) != Meaning.LABEL and key not in _FLAGS:
        return None
    word = str(value).strip().lower() if isinstance(value, str | int | float) else ""
    if word in _BAD_LABELS + _GOOD_LABELS and key not in _FLAGS:
        return word in _GOOD_LABELS
    truth = truth_of(value)
    return None if truth is None else truth != flags_bad_replies(key)


def flags_bad_replies(key: str) -> bool:
    """Tells by its folded name whether a field is true for a bad reply, as `is_rejected` is."""
    return bool(re.fullmatch(r"(is_?|if_|was_)?(rejected|undesirable|disliked|dispreferred|bad)", key))


def preference_problem(name: str) -> str:
    """Explains why a preference row is refused, and how to learn from both replies or from the chosen one."""
    return (
        f"{name!r} makes this a preference row, with a chosen and a rejected reply. To train on such pairs, give "
        "objective=dpo. For objective=sft to learn the chosen replies, name them: data.columns.messages=chosen for "
        "whole chats, or else data.columns.completion=chosen, with data.columns.prompt for what comes before."
    )


def _verdict(name: str, key: str, value: Any, used: Mapping[str, Any], names: Collection[str]) -> bool | None:
    meaning = meaning_of(key)
    has_reply = "text" not in used and "input_ids" not in used
    if meaning == Meaning.MEDIA and not ("text" in used and "url" in key):  # scraped pages list their pictures
        check_media(name, value)
    elif meaning == Meaning.PREFERENCE and isinstance(value, str | list | dict) and truth_of(value) is None:
        require(any(meaning_of(each) == Meaning.PREFERENCE for each in names), preference_problem(name))
    elif key in _FLAGS and not any(meaning_of(each) == Meaning.PREFERENCE for each in names):
        return label_of(key, value) if str(value).lower() in ("true", "false") else None  # a number may be an index
    elif meaning == Meaning.LABEL and (has_reply or key != "label" or ("text" not in used and type(value) is bool)):
        return label_of(key, value)  # beside a plain text, `label` is its class
    elif meaning == Meaning.WEIGHT and (key != "weight" or (has_reply and not _is_words(value))):
        require(truth_of(value) is not None, f"{name!r} is {value!r:.40}, but a row's weight can only be 0 or 1.")
        return truth_of(value)
    elif meaning == Meaning.MASK and _is_list(value):
        raise HeadraceError(
            f"{name!r} looks like a choice of targets, which is honoured only beside input_ids, as a loss_mask with 1 "
            f"for each target (data.columns.loss_mask={key})."
        )
    elif meaning == Meaning.PACKING and "input_ids" in used:
        require(
            not _has_several_documents(key, value),
            f"{name!r} shows several documents in this row, which would see each other. Give each a row of its own, "
            "and data.pack=true.",
        )
    elif meaning == Meaning.TEMPLATE and has_reply:
        raise HeadraceError(f"{name!r} gives this row a template of its own, but data.chat_template is for all rows.")
    return None


def _is_words(value: Any) -> bool:
    """Tells whether a value is text and no number, as in "weight": "70 kg"."""
    return isinstance(value, str) and truth_of(value) is None and bool(re.search(r"[^\W\deE]", value))


def _is_list(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.startswith("["))


def _has_several_documents(key: str, value: Any) -> bool:
    numbers = [int(each) for each in re.findall(r"\d{1,9}", value)] if isinstance(value, str) else value
    if not isinstance(numbers, list):
        return False
    if key != "position_ids":
        return len(numbers) > 1
    # Each document counts 0, 1, and so on. Padding repeats one number.
    return sum(pair == (0, 1) for pair in itertools.pairwise(numbers)) > 1
