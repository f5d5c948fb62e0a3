"""Applies `model.config` to a transformers config. That would take any key, and keep a misspelt one unused."""

import copy
import difflib
import inspect
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

from framework.errors import HeadraceError, require, require_choice

_ROPE, _TEXT = "rope_parameters", "text_config"
_SET_ELSEWHERE = {
    "dtype": "Use train.precision.",
    "torch_dtype": "Use train.precision.",
    "quantization_config": "It says how the weights are stored. To pack them, use model.quantize.",
    "attn_implementation": "Headrace chooses the attention's kernel. model.kernels=false keeps transformers' own.",
    "model_type": "It says what the weights are for.",
    "auto_map": "It says what the weights are for.",
}
_UNSCALED_ROPE = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"}

_Path = tuple[str, ...]


def overridden(config: Any, changes: Mapping[str, Any]) -> Any:
    """Returns a config with the changes merged in, at any depth. A text model's keys need no `text_config.`."""
    if not changes:
        return config
    values = copy.deepcopy(config.to_dict())
    wanted = {place: value for path, value in _leaves(changes) for place in _places(config, path)}
    wanted = {place: _put(values, place, value) for place, value in wanted.items()}
    try:
        changed = type(config).from_dict(values)
    except Exception as error:  # configs refuse with errors of many types
        cause = " ".join(str(error).split())[:300]
        raise HeadraceError(f"transformers refuses model.config: {cause}") from error
    read = changed.to_dict()
    for place, value in wanted.items():
        _require_effect(read, place, value)
    return changed


def is_read_by_model(config: Any, key: str) -> bool:
    """Whether the model's code looks for a key that its config does not declare, as many do for `head_dim`."""
    files = Path(inspect.getfile(type(config))).parent.glob("modeling_*.py")
    return any(f'config, "{key}"' in file.read_text(encoding="utf-8") for file in files)


def _put(values: dict[str, Any], place: _Path, value: Any) -> Any:
    """Sets one value in a config's nested values, and returns what it has set."""
    name, (*above, key) = ".".join(("model.config", *place)), place
    for inner in above:
        values = values[inner]
    before = values.get(key)
    if key == _ROPE and value is None and "rope_theta" in (before or ()):  # as `rope_scaling: null`
        value = {own: values[key][own] for own in _UNSCALED_ROPE & values[key].keys()} | {"rope_type": "default"}
        value.pop("type", None)
    elif isinstance(before, dict):
        raise HeadraceError(f"{name} has keys of its own: {', '.join(map(str, before))}")
    elif key == "rope_type":
        require_choice(name, value, ("default", *ROPE_INIT_FUNCTIONS))
        values.pop("type", None)  # its older name
    values[key] = value
    return value


def _leaves(changes: Mapping[str, Any], above: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    for key, value in changes.items():
        path = (*above, str(key))
        if isinstance(value, Mapping) and key not in _SET_ELSEWHERE:
            yield from _leaves(value, path)
        else:
            yield path, value


def _places(config: Any, path: _Path, above: _Path = ()) -> list[_Path]:
    """Returns where a key is in the config: at the top, in the text model's config, or in both."""
    name = ".".join(("model.config", *above, *path))
    require(path[0] not in _SET_ELSEWHERE, f"{name} cannot be changed. {_SET_ELSEWHERE.get(path[0])}")
    if path[0] in config.sub_configs and len(path) > 1 and getattr(config, path[0], None) is not None:
        return _places(getattr(config, path[0]), path[1:], (*above, path[0]))
    parts = {above: config}
    if _TEXT in config.sub_configs and getattr(config, _TEXT, None) is not None:
        parts[*above, _TEXT] = getattr(config, _TEXT)
    places, known = [], set[str]()
    for at, part in parts.items():
        values, own = part.to_dict(), _as_version_5(part, path)
        known |= values.keys()
        if own[0] in values:
            _require_nested(values, own, above)
            places.append((*at, *own))
    at, text = list(parts.items())[-1]
    if not places and len(path) == 1 and is_read_by_model(text, path[0]):
        places.append((*at, *path))
    require(places, _unknown(above, path[0], known))
    return places


def _as_version_5(config: Any, path: _Path) -> _Path:
    """Translates the names that transformers 4 had for rotary settings, and a family's aliases."""
    first = config.attribute_map.get(path[0], path[0])
    if first in ("rope_scaling", _ROPE) and hasattr(config, _ROPE):
        return _ROPE, *("rope_type" if key == "type" else key for key in path[1:])
    if first in ("rope_theta", "partial_rotary_factor") and getattr(config, _ROPE, None):
        return _ROPE, *path
    return first, *path[1:]


def _require_nested(values: Any, path: _Path, above: _Path) -> None:
    """Refuses a path that leads through a key which the values lack. Rotary settings may gain keys."""
    for depth, key in enumerate(path):
        at = (*above, *path[:depth])
        require(isinstance(values, dict), f"{'.'.join(('model.config', *at))} has no keys, such as {key}")
        known = set(map(str, values))
        if path[0] == _ROPE and depth and not any(isinstance(value, dict) for value in values.values()):
            known |= RopeParameters.__annotations__.keys()
        require(key in known, _unknown(at, key, known))
        values = values.get(key)


def _unknown(above: _Path, key: str, known: Collection[str]) -> str:
    prefix = ".".join(("model.config", *above))
    near = difflib.get_close_matches(key, [name for name in known if not name.startswith("_")], 3, 0)
    return f"The model's config has no key for {prefix}.{key}. The nearest are {', '.join(near)}."


def _require_effect(read: Any, place: _Path, value: Any) -> None:
    """Refuses a value that the config's class has replaced, or that the model would not look at."""
    name = ".".join(("model.config", *place))
    for key in place[:-1]:
        read = read[key]
    found = read.get(place[-1])
    found = list(found) if isinstance(found, tuple) else found
    require(found == value, f"{name}={value} would have no effect, since the config's other keys make it {found}")
    if _ROPE in place[:-1] and place[-1] not in _UNSCALED_ROPE:
        scaled = read.get("rope_type", "default") != "default"
        require(scaled, f"{name} would have no effect without a rope_type beside it, such as linear or yarn")
