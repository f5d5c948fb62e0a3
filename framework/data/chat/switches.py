"""Reads the fields by which other training tools say whether to learn a turn, such as OpenAI's `"weight": 0`."""

from typing import Any

from framework.data.reading.values import truth_of
from framework.errors import HeadraceError, require

# OpenAI's weight, LLaMA-Factory's loss_weight, ms-swift's loss and loss_scale, Axolotl's train and training.
_ON = (
    *("weight", "loss_weight", "loss", "loss_scale", "train", "training", "trainable", "loss_mask", "step_loss_mask"),
    *("sample_weight", "has_loss", "compute_loss", "calculate_loss", "learn"),
)
_OFF = ("masked", "no_loss")  # the first is torchtune's
# Axolotl's switches for ranges of characters.
_RANGES = ("train_detail", "train_details", "training_detail", "training_details", "reasoning_training_detail")

SWITCHES = frozenset((*_ON, *_OFF, *_RANGES))


def switches_of(turn: dict[str, Any]) -> dict[str, bool]:
    """Returns each switch that the turn or its parts have, and whether it asks for the turn to be learned."""
    content = turn.get("content")
    found = {key: _switch(key, value, content) for key, value in _set_in(turn).items()}
    parts = content if isinstance(content, list) and turn.get("role") != "tool" else []
    own = [_set_in(part) if isinstance(part, dict) else {} for part in parts]
    if any(own):
        learned = {all(_switch(key, value, None) for key, value in each.items()) for each in own}
        key = next(key for each in own for key in each)
        require(len(learned) == 1, _only_whole(f"a part's {key}"))
        found[key] = found.get(key, True) and learned.pop()
    return found


def _set_in(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key in SWITCHES and value not in (None, "", [])}


def _switch(key: str, value: Any, content: Any) -> bool:
    if key in _RANGES:
        return _ranges(key, value, content)
    truth = truth_of(value)
    require(
        truth is not None,
        f"a message's {key} must be 0 or 1, or true or false, not {value!r:.40}. All targets weigh the same.",
    )
    return truth != (key in _OFF)


def _ranges(key: str, ranges: Any, content: Any) -> bool:
    """Returns whether Axolotl's ranges of characters ask to learn the content. They must say the same of all of it."""
    try:
        learned = sorted((each["begin_offset"], each["end_offset"]) for each in ranges if each["train"])
        covered = 0
        for begin, end in learned:
            if begin <= covered:
                covered = max(covered, end + 1)  # a range includes its end_offset
    except (KeyError, TypeError):
        raise HeadraceError(f"a message's {key} must list objects with begin_offset, end_offset and train") from None
    is_uniform = len(learned) in (0, len(ranges)) and not key.startswith("reasoning")
    is_whole = not learned or (isinstance(content, str) and covered >= len(content))
    require(is_uniform and is_whole, _only_whole(f"a message's {key}"))
    return bool(learned)


def _only_whole(what: str) -> str:
    return f"{what} asks to learn only some of a message, but a reply is learned whole or not at all. Remove it."
