"""Reads another tool's YAML and JSON files, and tells which tool a recipe is for."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from framework.errors import HeadraceError, first_line, require

AXOLOTL, LLAMA_FACTORY, TRL = "axolotl", "llamafactory", "trl"
TITLES = {AXOLOTL: "Axolotl", LLAMA_FACTORY: "LLaMA-Factory", TRL: "TRL"}
_MOST_BYTES = 1 << 20
_MOST_VALUES = 100_000  # YAML's aliases can make a small file stand for billions
_ONLY_IN_LLAMA_FACTORY = {"stage", "finetuning_type", "template", "cutoff_len", "dataset", "dataset_dir", "lora_target"}


class _Loader(yaml.SafeLoader):
    """Reads 1e-4 as a number, as all three tools do, and a date as text."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_keys(file: Path) -> dict[str, Any]:
    """Returns the keys and values of a YAML or JSON file of up to 1 MiB."""
    try:
        with file.open("rb") as stream:
            content = stream.read(_MOST_BYTES + 1)
        require(len(content) <= _MOST_BYTES, f"{file} is larger than 1 MiB, which is too large for a recipe")
        keys = json.loads(content) if file.suffix.lower() == ".json" else yaml.load(content, _Loader)
    except OSError as error:
        raise HeadraceError(f"Cannot read {file}: {error.strerror}") from error
    except (yaml.reader.ReaderError, UnicodeDecodeError) as error:
        raise HeadraceError(f"Cannot read {file}: {first_line(error)}. Save the file as UTF-8.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise HeadraceError(f"Cannot read {file}: {' '.join(str(error).split())[:400]}") from error
    require(isinstance(keys, dict), f"{file} must hold keys and values")
    require(_is_small(keys), f"{file} holds more than {_MOST_VALUES:,} values, which is too many for a recipe")
    return {str(key): value for key, value in keys.items()}


def tool_of(keys: Mapping[str, Any]) -> str | None:
    """Tells which tool a recipe is for, from how it names its model."""
    if "base_model" in keys:
        return AXOLOTL
    if "model_name_or_path" in keys:
        return LLAMA_FACTORY if _ONLY_IN_LLAMA_FACTORY & keys.keys() else TRL
    return None


def _is_small(keys: dict[Any, Any]) -> bool:
    values: list[Any] = [keys]
    for value in values:
        if isinstance(value, dict | list | tuple):
            values.extend(value.values() if isinstance(value, dict) else value)
        if len(values) > _MOST_VALUES:
            return False
    return True
