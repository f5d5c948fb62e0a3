"""Reads a message's content when it is a list of parts, as OpenAI, Anthropic, LLaMA-Factory and torchtune write it."""

import json
from typing import Any

from framework.data.reading.fields import ONLY_TEXT_AND_IMAGES, Meaning, meaning_of
from framework.data.reading.values import is_blank
from framework.errors import HeadraceError, require

_TEXT = ("text", "input_text", "output_text")
_IMAGE = ("image", "image_url", "input_image")
_THOUGHT = ("reasoning", "thinking")
_TEXT_KEYS = ("text", "value", "content")
_MEDIA_KEYS = (
    "url",
    "path",
    "source",
    "data",
    "value",
    "content",
    "mimeType",
    "detail",
    "index",
    "image_url",
    "base64",
    "bytes",
)


def content_of(content: Any, is_result: bool) -> str | list[str]:
    """Returns a message's content as a string, or as the text of each part. Parts that are not text are refused.

    A tool's result (`is_result`) may also be any other JSON value, which is returned as JSON text.
    """
    if isinstance(content, str):
        return content
    has_parts = isinstance(content, list) and any(_text(part) is not None or _is_media(part) for part in content)
    if is_result and content is not None and not has_parts:
        return json.dumps(content, ensure_ascii=False)
    require(isinstance(content, list), f"a message's content must be a string or a list of parts, not {content!r:.40}")
    return [part if isinstance(part, str) else _required_text(part) for part in content]


def split_parts(parts: list[Any]) -> tuple[list[Any], list[str], list[Any]]:
    """Sorts a reply's parts into three lists: ordinary parts, reasoning, and tool calls."""
    others, thoughts, calls = [], [], []
    for part in parts:
        if (thought := _text(part, _THOUGHT, _THOUGHT + _TEXT_KEYS)) is not None:
            thoughts.append(thought)
        elif _kind(part) in ("tool_call", "tool_use"):
            calls.append(part.get("value") or part)
        else:
            others.append(part)
    return others, thoughts, calls


def is_image(part: Any) -> bool:
    """Returns whether a part is an image, or the place of one."""
    return _kind(part) in _IMAGE and _is_media(part)


def text_in(part: Any) -> str | None:
    """Returns the text of a part that has nothing else, and None for any other part."""
    if isinstance(part, str):
        return part
    is_plain = isinstance(part, dict) and not any(meaning_of(key) and not is_blank(part[key]) for key in part)
    return _text(part) if is_plain else None


def _required_text(part: Any) -> str:
    text = _text(part)
    if text is None:
        require(_kind(part) not in _TEXT, "a message has a part of type 'text' with no string under `text` or `value`")
        kind = _kind(part) if isinstance(part, dict) else part
        if isinstance(part, dict) and kind in _IMAGE and not is_image(part):
            others = sorted(_filled_keys(part) - {"type", kind, *_MEDIA_KEYS})
            raise HeadraceError(f"an image part has {others[0]!r:.40}, which is not read. data.processor sets sizes.")
        require(kind is not None or not isinstance(part, dict), "a message has a part with no `type`, such as 'image'")
        raise HeadraceError(f"a message has a part of type {kind!r:.40}, but {ONLY_TEXT_AND_IMAGES}")
    for key, value in part.items():
        is_media = meaning_of(key) == Meaning.MEDIA and not is_blank(value)
        require(
            not is_media,
            f"a message has a part of text with {key!r}. An image needs a part of its own, of type 'image'",
        )
    return text


def _text(part: Any, kinds: tuple[str, ...] = _TEXT, keys: tuple[str, ...] = _TEXT_KEYS) -> str | None:
    if _kind(part) not in kinds:
        return None
    texts = [part[key] for key in keys if isinstance(part.get(key), str)]
    return max(texts, key=bool, default=None)  # the first that is not empty


def _is_media(part: Any) -> bool:
    """Returns whether the part is an image, a sound or a video."""
    kind = _kind(part)
    if not isinstance(kind, str) or meaning_of(kind) != Meaning.MEDIA:
        return False
    # A search's result may say `"type": "video"` too, but it then has other keys, such as a title.
    return _filled_keys(part) <= {"type", kind, *_MEDIA_KEYS}


def _filled_keys(part: dict[str, Any]) -> set[str]:
    return {key for key, value in part.items() if value not in (None, "")}


def _kind(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None
