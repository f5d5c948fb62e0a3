"""Decides whether a launch is the same run as the one in its folder, and so may resume it.

Layouts, budgets, paths and the number of steps may differ.
"""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.checkpoint.manifest import HAS_IMAGES
from framework.errors import require
from framework.job.base_model import ADD_TOKENS
from framework.job.prepare import Prepared
from framework.model.hf.source import DTYPES, config_values

log = logging.getLogger(__name__)

_MODEL = "the model's "
_OF_OPTIMIZER = ("lr", "betas", "eps", "weight_decay", "muon_lr", "momentum", "nesterov", "ns_steps", "adjust_lr_fn")
_TUNING = (*(f"optimizer.{key}" for key in _OF_OPTIMIZER), "lr_schedule.", "train.clip_norm")
_OTHER_MODELS = ("objective.reference", "objective.teacher")
_DIGESTS = ("data.train", "model.path", *_OTHER_MODELS)
_ADAPTER = "lora.adapter"
_SHOWN = 4
_RULES = "data.rules"  # the edition of the rules that turn rows into targets. Runs of the first have no such key
_ASKED_TO_PACK = "asked to pack"  # which the model may not have allowed. It is no part of what must be the same
_ADDED = {
    "lora.experts": False,
    "model.quantize": None,
    "objective.name": "sft",
}  # what runs had before there were these keys
_UNUSED: dict[str, Any] = {
    ADD_TOKENS: [],
    "model.config": {},
    "lora.train": [],
    _ADAPTER: None,
    "lora.dora": False,
    "lora.rslora": False,
    "data.weights": None,
    "data.processor": {},
    "model.train_vision": None,
    "lora.vision": False,
    HAS_IMAGES: False,
}  # an identity has these keys only if its run gives them other values
_OLD_RULES = (
    "The run was begun by a release that chose other targets in some chats, such as tools' results, so the same "
    "file may give other tokens now."
)


def identity_of(job: Prepared) -> dict[str, Any]:
    """Returns the settings and digests that a resumed run must share with this one, as JSON values by key."""
    config, router = job.config, job.chain.router
    sections = {name: vars(getattr(config, name)) for name in ("lora", "optimizer", "lr_schedule", "objective")}
    facts = {
        "model.path": job.origin.fingerprint(),
        "model.quantize": config.model.quantize,
        ADD_TOKENS: config.model.add_tokens,
        "model.config": config.model.config,
        "model.train_vision": config.model.train_vision,
        "model.router_loss": router.coefficient if router else 0,
        **_flat(_MODEL, config_values(job.origin.base)),
        "data.train": job.corpus.train.digest,
        **job.corpus.mix,
        HAS_IMAGES: job.chain.takes_images,
        _RULES: 2,
        "data.processor": config.data.processor,
        "data.shuffle": config.data.shuffle,
        "data.pack": job.batching.documents is not None,
        _ASKED_TO_PACK: config.data.pack,
        "data.seq_len": config.data.seq_len,
        **{
            f"train.{key}": getattr(config.train, key)
            for key in ("batch_size", "seed", "precision", "clip_norm", "freeze")
        },
        **{f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()},
    }
    del facts["lora.merge"], facts["objective.plugin"]
    saved = job.origin.adapter and job.origin.adapter.saved
    facts |= {"lora.targets": config.lora.patterns, _ADAPTER: saved.digest if saved else None}
    for key in _OTHER_MODELS:
        facts[key] = facts[key] and job.other_model and job.other_model.origin.fingerprint()
    used = {key: value for key, value in facts.items() if key not in _UNUSED or value != _UNUSED[key]}
    return json.loads(json.dumps(used, default=str))


def could_not_pack(then: Mapping[str, Any]) -> bool:
    """Whether the run began unpacked though it may have asked to pack. It must go on so, even if it now could."""
    return then.get("data.pack") is False and then.get(_ASKED_TO_PACK, True)


def changed_keys(then: Mapping[str, Any], now: Mapping[str, Any], retune: bool) -> list[str]:
    """Returns the keys whose values differ between two identities. `retune` leaves out those that may be retuned."""
    if then:
        then, now = {**_UNUSED, **then}, {**_UNUSED, **now}
    # Any other key that only one side has comes from another release, of this package or of transformers.
    changed = [key for key in now if key in then and then[key] != now[key] and key != _ASKED_TO_PACK]
    return [key for key in changed if not (retune and _may_be_retuned(key, then, now))]


def require_same_run(folder: Path, then: Mapping[str, Any], now: Mapping[str, Any], retune: bool) -> None:
    """Refuses to resume a run whose identity differs, and says how it does."""
    then, now = {**_ADDED, **_UNUSED, **then} if then else then, {**_UNUSED, **now}
    changed = changed_keys(then, now, retune)
    changed.sort(key=lambda key: key in _DIGESTS)  # a setting says more than the digest that follows from it
    told = [_difference(key, then[key], now[key], now[HAS_IMAGES]) for key in changed[:_SHOWN]]
    if len(changed) > _SHOWN:
        told.append(f"and {len(changed) - _SHOWN} more")
    only_tuning = all(_may_be_retuned(key, then, now) for key in changed)
    way = ", or checkpoint.retune=true to go on with the change" if only_tuning else ""
    old_rules = "data.train" in changed_keys(then, now, retune=False) and _RULES not in then
    cause = f" {_OLD_RULES}" if old_rules else ""
    require(not changed, f"{folder} holds another run: {'; '.join(told)}.{cause} Give another output_dir{way}.")
    if old_rules:
        log.warning("data.train gives other tokens than when the run began, and it goes on with these.%s", cause)


def _may_be_retuned(key: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    if key == "train.precision":
        return DTYPES[then[key]] == DTYPES[now[key]]  # bf16 and FP8 have the same state
    return key.startswith(_TUNING) or (key == "data.train" and _RULES not in then)


def _difference(key: str, then: Any, now: Any, has_images: bool) -> str:
    if key == HAS_IMAGES:
        return f"it began {'with' if then else 'without'} images"
    if key == _ADAPTER and not (then and now):
        return f"it began {'with' if then else 'without'} {key}"
    if key in (*_OTHER_MODELS, _ADAPTER):
        return f"{key} has other weights"
    if key == "data.train":
        return "data.train gives other tokens" + " or images" * has_images
    if key in _DIGESTS:
        return "the model starts from other weights"
    return f"{key} was {json.dumps(then):.60}, and is {json.dumps(now):.60}"


def _flat(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flat(f"{prefix}{key}.", value)
        elif key not in ("transformers_version", "architectures", "dtype") and not str(key).startswith("_"):
            flat[f"{prefix}{key}"] = value
    return flat
