"""Writes a model's config.json so that transformers 5 and 4 build the same model from it.

Version 5 keeps all rotary settings in `rope_parameters`. Version 4 passes over that key without a word, and falls back
on its defaults. So the file has both spellings.
"""

import copy
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from framework.errors import warn_once
from framework.model.hf.vocabulary.stopping import token_ids

# Version 4's names for the base and for the rotated share, where they are not the usual ones.
_NEOX_NAMES = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}
_GEMMA_BASES = {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"}
_BERT_BASES = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
# Its name for the base of each type of layer. It has no other model whose layers differ in that.
_BASES = {
    "gemma3_text": _GEMMA_BASES,
    "gemma3n_text": _GEMMA_BASES,
    "modernbert-decoder": _BERT_BASES,
    "olmo3": {"full_attention": "rope_theta"},
}
# The models whose layers it knows by other names, and the key that lists them.
_LAYER_LISTS = {"granitemoehybrid": "layer_types", "zamba2": "layers_block_type"}
_LAYER_NAMES = {"linear_attention": "mamba", "full_attention": "attention"}
_TIED = "tie_word_embeddings"


def write_config(model: Any, stop_tokens: Sequence[int], path: Path) -> None:
    """Writes the model's config to `path`, with these stop tokens added. The model's own config is not changed."""
    config = model.config
    # Not through save_pretrained, which refuses settings that loading accepts.
    values = config._decode_special_floats(json.loads(config.to_json_string()))  # version 4 reads a bare Infinity
    values["architectures"] = [type(model).__name__]
    _add_stop_tokens(type(config), values, stop_tokens)
    if _TIED in values and values.get("text_config"):
        values["text_config"].setdefault(_TIED, values[_TIED])  # which is where version 4 looks
    meaning = _as_read(type(config), values)
    for part in list(_parts(values)):
        before = dict(part)
        part |= _spelled_for_version_4(part)
        if part != before and _as_read(type(config), values) != meaning:
            part.clear()
            part |= before
            warn_once("The export's config.json cannot be put in the form of transformers 4. Open it with version 5.")
    path.write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")


def _add_stop_tokens(kind: Any, values: dict[str, Any], learned: Sequence[int]) -> None:
    """Adds the tokens to `eos_token_id`, at the top and in the text model's config where that has its own."""
    for part in (values, values.get("text_config") or {}):
        if part is not values and "eos_token_id" not in part:
            continue
        known = token_ids(part.get("eos_token_id"))
        if added := [token for token in learned if token not in known]:
            part["eos_token_id"] = [*known, *added]
            if _as_read(kind, values) is None:  # its class takes a single token
                part["eos_token_id"] = learned[0]


def _parts(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields a config, and those nested in it."""
    yield values
    for key, value in values.items():
        if isinstance(value, dict) and ("model_type" in value or key.endswith("_config")):
            yield from _parts(value)


def _as_read(kind: Any, values: dict[str, Any]) -> dict[str, Any] | None:
    """What this version of transformers makes of the values. None if it refuses them."""
    try:
        read = kind.from_dict(copy.deepcopy(values)).to_dict()
    except Exception:  # configs refuse with errors of many types
        return None
    for part in _parts(read):
        if isinstance(rope := part.get("rope_parameters"), dict):
            rope.pop("type", None)  # an alias of rope_type
            # Some classes keep a copy of these beside the ones that they use.
            for key in ("rope_theta", "partial_rotary_factor"):
                if part.get(key) == rope.get(key):
                    part.pop(key, None)
    return read


def _spelled_for_version_4(part: dict[str, Any]) -> dict[str, Any]:
    """The keys that version 4 needs, for one config without those nested in it."""
    kind = part.get("model_type", "")
    keys: dict[str, Any] = {}
    if part.get("dtype"):
        keys["torch_dtype"] = part["dtype"]
    listing = _LAYER_LISTS.get(kind)
    if listing and part.get(listing):
        keys[listing] = [_LAYER_NAMES.get(name, name) for name in part[listing]]
    rope = part.get("rope_parameters") or {}
    if kind in _BASES and rope.get("full_attention"):
        keys |= {name: rope[layer]["rope_theta"] for layer, name in _BASES[kind].items() if rope.get(layer)}
        keys["rope_scaling"] = _scaling(kind, rope["full_attention"])
    elif "rope_theta" in rope:
        names = _NEOX_NAMES if kind.startswith("gpt_neox") else {}
        keys |= {names.get(key, key): rope[key] for key in _NEOX_NAMES if key in rope}
        if rope.get("rope_type") != "axial":  # a vision tower's, which version 4 has built in
            keys["rope_scaling"] = _scaling(kind, rope)
    return keys


def _scaling(kind: str, rope: dict[str, Any]) -> dict[str, Any] | None:
    """Version 4's `rope_scaling`: the rotary settings that have no key of their own."""
    scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
    if scaling.keys() <= {"rope_type", "type"} and scaling.get("rope_type", "default") == "default":
        return None
    if kind in ("phi3", "phi4_multimodal"):  # which take `type` and the two lists of factors, and nothing else
        scaling["type"] = scaling.pop("rope_type")
        scaling.pop("original_max_position_embeddings", None)
    return scaling
