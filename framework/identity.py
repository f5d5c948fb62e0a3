"""What makes two launches the same run. Layouts, budgets, paths and the number of steps may differ."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.errors import require
from framework.model.source import config_values
from framework.prepare import Prepared

_MODEL = "the model's "
_TUNING = (*(f"optimizer.{key}" for key in ("lr", "betas", "eps", "weight_decay")), "lr_schedule.", "train.clip_norm")
_DIGESTS = ("data.train", "model.path")
_SHOWN = 4


def identity_of(job: Prepared) -> dict[str, Any]:
    config, router = job.config, job.chain.router
    sections = {name: vars(getattr(config, name)) for name in ("lora", "optimizer", "lr_schedule")}
    facts = {
        "model.path": job.origin.fingerprint(),
        "model.router_loss": router.coefficient if router else 0,
        **_flat(_MODEL, config_values(job.origin.base)),
        "data.train": job.corpus.train.digest,
        "data.shuffle": config.data.shuffle,
        "data.pack": job.batching.documents is not None,
        "data.seq_len": config.data.seq_len,
        **{
            f"train.{key}": getattr(config.train, key)
            for key in ("batch_size", "seed", "precision", "clip_norm", "freeze")
        },
        **{f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()},
    }
    del facts["lora.merge"]
    return json.loads(json.dumps(facts, default=str))


def changed_keys(then: Mapping[str, Any], now: Mapping[str, Any], retune: bool) -> list[str]:
    """A key that only one side has comes from another release, of this package or of transformers."""
    changed = [key for key in now if key in then and then[key] != now[key]]
    return [key for key in changed if not (retune and key.startswith(_TUNING))]


def require_same_run(folder: Path, then: Mapping[str, Any], now: Mapping[str, Any], retune: bool) -> None:
    changed = changed_keys(then, now, retune)
    changed.sort(key=lambda key: key in _DIGESTS)  # a setting says more than the digest that follows from it
    told = [_difference(key, then[key], now[key]) for key in changed[:_SHOWN]]
    if len(changed) > _SHOWN:
        told.append(f"and {len(changed) - _SHOWN} more")
    only_tuning = all(key.startswith(_TUNING) for key in changed)
    way = ", or checkpoint.retune=true to go on with the change" if only_tuning else ""
    require(not changed, f"{folder} holds another run: {'; '.join(told)}. Give another output_dir{way}.")


def _difference(key: str, then: Any, now: Any) -> str:
    if key in _DIGESTS:
        return "data.train gives other tokens" if key == "data.train" else "the model starts from other weights"
    return f"{key} was {json.dumps(then):.60}, and is {json.dumps(now):.60}"


def _flat(prefix: str, values: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat |= _flat(f"{prefix}{key}.", value)
        elif key not in ("transformers_version", "architectures", "dtype") and not str(key).startswith("_"):
            flat[f"{prefix}{key}"] = value
    return flat
