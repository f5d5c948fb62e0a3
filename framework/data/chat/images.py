"""Finds a chat's images, and where each one stands.

A row places its `images` by `<image>` marks, as LLaMA-Factory and LLaVA do, or by parts of type `image`, as TRL does.
A part may also hold its image itself. Each place becomes `PLACE` in the message's text, so that the rest of this
package sees only text, and becomes a part again when the chat template is called.
"""

from typing import Any, NamedTuple

from framework.data.chat.parts import is_image, text_in
from framework.data.images.files import given_in, listed_in
from framework.errors import require
from framework.sizes import count_of

MARK = "<image>"
PLACE = "\ufdd0image\ufdd1"  # between noncharacters, which Unicode keeps for a program's own use
MAX_IMAGES = 256  # in a row

_UNPLACED = f"have images but no {MARK} mark or image part, so the images open the first user turn, as in TRL"


class PlacedImages(NamedTuple):
    """A chat's turns with a `PLACE` for each image, and the images in that order."""

    turns: list[dict[str, Any]]
    images: tuple[str | bytes, ...] = ()  # each a path, or a file's bytes
    notes: tuple[str, ...] = ()


def has_image_parts(turns: list[dict[str, Any]]) -> bool:
    """Whether any of the turns has a part that is an image."""
    return bool(_image_parts(turns))


def place_images(turns: list[dict[str, Any]], roles: list[str | None], field: Any) -> PlacedImages:
    """Matches the images of a row's `images` field with their places. Without any, a mark is ordinary text."""
    listed = listed_in(field)
    places: list[str | bytes | None] = []  # None takes the next one that is listed
    placed = []
    for turn, role in zip(turns, roles, strict=True):
        count = len(places)
        placed.append(
            turn | {"content": _with_places(turn["content"], places, bool(listed))} if "content" in turn else turn
        )
        require(role != "assistant" or len(places) == count, "a reply has an image, but a model can only write text")
    notes: tuple[str, ...] = ()
    if listed and not places and "user" in roles:
        first = roles.index("user")
        content = placed[first].get("content", "")
        content = [*[{"type": "image"}] * len(listed), *(content if isinstance(content, list) else [content])]
        placed[first] = placed[first] | {"content": _with_places(content, places, False)}
        notes = (_UNPLACED,)
    if places == listed:  # the parts hold the images, and the field repeats them
        listed = []
    wanted = places.count(None)
    given = count_of(len(listed), "image", "images")
    require(wanted == len(listed), f"the row lists {given}, but its {MARK} marks and image parts ask for {wanted}")
    require(len(places) <= MAX_IMAGES, f"a row may have {MAX_IMAGES} images, and this one has {len(places):,}")
    indexes = [part.get("index", -1) for part in _image_parts(turns) if not given_in(part)]
    is_numbered = all(number in indexes for number in range(wanted))
    following = iter([listed[int(index)] for index in indexes] if is_numbered else listed)
    return PlacedImages(placed, tuple(place or next(following) for place in places), notes)


def as_parts(content: str) -> list[dict[str, str]]:
    """Returns a message's text as the parts that a chat template reads, with an image for each `PLACE`."""
    parts = []
    for at, text in enumerate(content.split(PLACE)):
        parts += [{"type": "image"}] * bool(at) + [{"type": "text", "text": text}] * bool(text)
    return parts


def _image_parts(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    contents = (turn["content"] for turn in turns if isinstance(turn.get("content"), list))
    return [part for content in contents for part in content if is_image(part)]


def _with_places(content: Any, places: list[str | bytes | None], has_marks: bool) -> Any:
    """Returns a content with `PLACE` for each image, and adds those to `places`."""
    if isinstance(content, str):
        places += [None] * (content.count(MARK) if has_marks else 0)
        return content.replace(MARK, PLACE) if has_marks else content
    if not isinstance(content, list) or not any(is_image(part) or MARK in (text_in(part) or "") for part in content):
        return content
    parts: list[Any] = []
    for part in content:
        if is_image(part):
            places.append(given_in(part))
            text = PLACE
        elif (words := text_in(part)) is not None:
            text = _with_places(words, places, has_marks)
        else:
            parts.append(part)
            continue
        # Parts of text may later be joined by a line break, but nothing may come between an image and its neighbours.
        earlier = text_in(parts[-1]) if parts else None
        if earlier is not None and (text == PLACE or earlier.endswith(PLACE)):
            parts.pop()
            text = earlier + text
        parts.append({"type": "text", "text": text})
    return parts
