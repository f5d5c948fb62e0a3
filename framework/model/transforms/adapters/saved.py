"""Reads the peft folder that `lora.adapter` names, and refuses one that a run could not go on from exactly."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from framework.errors import HeadraceError, first_line, require
from framework.model.config import LoraConfig
from framework.model.hf.source import find_file
from framework.model.hf.tensor_files import TensorHeader, read_headers, tensor_reader

SETTINGS, TENSORS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."  # of each key in the file
ROWS_KEY = ".token_adapter.trainable_tokens_delta"
MERGE_IT = "Merge it with peft's merge_and_unload(), and give the result as model.path."

_MOST_SETTINGS_BYTES = 16 << 20
# Settings that are followed, that only chose the modules or first values which the file now has, or that apply only
# together with another. Any other that is set changes what the adapter computes, also in a later release of peft.
_UNDERSTOOD = {
    *("r", "lora_alpha", "lora_dropout", "use_dora", "use_rslora", "fan_in_fan_out", "trainable_token_indices"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
    *("modules_to_save", "modules_to_tie", "ensure_weight_tying", "init_lora_weights", "eva_config"),
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "megatron_core", "qalora_group_size", "runtime_config"),
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base model's weights


@dataclass(frozen=True)
class SavedAdapter:
    """A LoRA adapter's settings and the headers of its tensors. Keys are the file's, without `PREFIX`."""

    path: str
    settings: dict[str, Any]
    headers: dict[str, TensorHeader]

    @staticmethod
    def open(path: str) -> "SavedAdapter":
        """Opens a folder or a hub repository."""
        try:
            settings_file = find_file(path, SETTINGS)
        except HeadraceError as error:
            raise HeadraceError(f"lora.adapter must be a folder with an {SETTINGS}. {error}") from error
        if settings_file is None:
            inside = f" Did you mean {Path(path, 'adapter')}?" if Path(path, "adapter", SETTINGS).exists() else ""
            raise HeadraceError(f"lora.adapter is {path}, which has no {SETTINGS}.{inside}")
        file = find_file(path, TENSORS)
        if file is None:
            raise HeadraceError(f"{path} has no {TENSORS}. Pickled weights are never opened: save it again with peft.")
        headers = {key.removeprefix(PREFIX): header for key, header in read_headers([file]).items()}
        require(headers, f"{file} holds no tensor")
        return SavedAdapter(path, _read_settings(settings_file), headers)

    @cached_property
    def digest(self) -> str:
        """A digest of all of its tensors' bytes, and of which tokens its rows are for."""
        with next(iter(self.headers.values())).file.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(json.dumps(self.settings.get("trainable_token_indices"), sort_keys=True).encode())
        return digest.hexdigest()[:16]

    def read(self, key: str) -> Tensor:
        with tensor_reader({PREFIX + key: self.headers[key]}) as read:
            return read(PREFIX + key)

    def filled(self, config: LoraConfig) -> LoraConfig:
        """Returns the config with this adapter's rank, alpha and kind, and refuses one that gives others."""
        own = {
            "rank": self.settings["r"],
            "alpha": self.settings["lora_alpha"],
            "dora": bool(self.settings.get("use_dora")),
            "rslora": bool(self.settings.get("use_rslora")),
            "experts": bool(self.settings.get("target_parameters")),
        }
        for key, value in own.items():
            given = getattr(config, key)
            require(
                not given or given == value,
                f"lora.{key} is {json.dumps(given)}, but the adapter in {self.path} has {json.dumps(value)}. "
                f"Leave lora.{key} out.",
            )
        return replace(config, **own)

    def tokens_of(self, table: str) -> list[int]:
        """Returns the tokens whose rows of this table it holds, in the order of those rows."""
        if table + ROWS_KEY not in self.headers:
            return []
        listed = self.settings.get("trainable_token_indices")
        if isinstance(listed, dict):
            listed = next((ids for name, ids in listed.items() if f".{table}".endswith(f".{name}")), None)
        are_ids = isinstance(listed, list) and all(type(token) is int and token >= 0 for token in listed)
        require(
            are_ids and (len(listed or ()),) == self.headers[table + ROWS_KEY].shape[:1],
            f"The trainable_token_indices in {self.path}/{SETTINGS} do not list the rows that it has for {table}",
        )
        return list(listed or ())

    def saves(self, module: str) -> bool:
        """Whether it holds this module's own weights, as one of its `modules_to_save` or a part of one."""
        names = [*(self.settings.get("modules_to_save") or ()), *(self.settings.get("modules_to_tie") or ())]
        # Releases of peft differ in whether `norm` also means `input_layernorm`, so the file decides.
        return module in self._holders and any(f"{name}." in f"{module}." for name in names)

    @cached_property
    def _holders(self) -> set[str]:
        return {key.rpartition(".")[0] for key in self.headers}


def _read_settings(file: Path) -> dict[str, Any]:
    try:
        require(file.stat().st_size <= _MOST_SETTINGS_BYTES, f"{file} is past {_MOST_SETTINGS_BYTES >> 20} MiB")
        settings = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise HeadraceError(f"Cannot read {file} as JSON: {first_line(error)}") from error
    require(isinstance(settings, dict), f"{file} must hold keys and values")
    kind = settings.get("peft_type")
    require(kind == "LORA", f"{file} has the peft_type {kind!r}, but only LORA can go on training. {MERGE_IT}")
    has_sizes = type(settings.get("r")) is int and type(settings.get("lora_alpha")) in (int, float)
    require(has_sizes, f"{file} must give r and lora_alpha as numbers")
    for key in ("modules_to_save", "modules_to_tie"):
        require(isinstance(settings.get(key) or [], list), f"{file} must give {key} as a list of names")
    others = [key for key, value in settings.items() if key not in _UNDERSTOOD and value and value != "none"]
    if settings.get("init_lora_weights", True) not in _PLAIN_STARTS:
        others.append("init_lora_weights")
    require(not others, f"{file} sets {', '.join(others)}, which Headrace's adapters do not have. {MERGE_IT}")
    return settings
