"""Composes a `Config` with Hydra, from a recipe and overrides. No other file sees a DictConfig."""

import dataclasses
import difflib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from framework.config import Config
from framework.errors import HeadraceError, first_line, require

PATH_KEYS = (
    "model.path",
    "model.tokenizer",
    "model.shape_of",
    "data.train",
    "data.eval",
    "data.chat_template",
    "output_dir",
)
_LISTS = ("train.freeze", "lora.targets", "optimizer.betas")  # whose brackets may be left out

_PACKAGE = Path(__file__).resolve().parent
# Inside the package once it is installed, and beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def compose(overrides: Sequence[str], recipe: Path | None = None) -> Config:
    folders = [CONFIGS] if recipe is None else [CONFIGS, recipe.absolute().parent]
    paths, choices, values = _sort_out(overrides, folders)
    try:
        primary, choices = _read_recipe(recipe, choices)
        ConfigStore.instance().store("headrace_schema", _schema())
        ConfigStore.instance().store("headrace_recipe", primary)
        search = f"hydra.searchpath=[{_quoted(f'file://{folders[-1]}')}]"
        with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
            words = [search, *(f"{group}={choice}" for group, choice in choices.items()), *values]
            composed = OmegaConf.merge(_schema(), hydra.compose("headrace_recipe", words))
        for key, text in paths.items():
            if text is None and key.startswith("data.columns."):
                with open_dict(composed):
                    composed.data.columns.pop(key.removeprefix("data.columns."), None)
            else:
                OmegaConf.update(composed, key, _literal(text), force_add=True)
        plain: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        raise HeadraceError(_explain(error)) from error
    _change_paths(plain, os.path.expanduser)
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Config)}
    config = Config(**{key: types[key](**value) if isinstance(value, dict) else value for key, value in plain.items()})
    require(
        config.model.uses_shape or not any(word.startswith("++model.shape") for word in values),
        f"model.shape would have no effect, since the shape comes from the config.json of {config.model.path}",
    )
    return config


def to_yaml(config: Config) -> str:
    """A recipe that composes to `config`."""
    plain = dataclasses.asdict(config)
    _change_paths(plain, _literal)
    plain["data"]["columns"] = {field: _literal(name) for field, name in config.data.columns.items()}
    return OmegaConf.to_yaml(plain)


def known_keys() -> list[str]:
    keys = []
    for field in dataclasses.fields(Config):
        section = dataclasses.fields(field.type) if dataclasses.is_dataclass(field.type) else ()
        keys += [f"{field.name}.{inner.name}" for inner in section] or [field.name]
    return keys


def choices_of(folders: Iterable[Path]) -> dict[str, list[str]]:
    """The options of each config group."""
    groups = sorted(group.name for group in CONFIGS.iterdir() if group.is_dir())
    return {group: sorted({file.stem for at in folders for file in (at / group).glob("*.yaml")}) for group in groups}


def _read_recipe(recipe: Path | None, choices: dict[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """Its contents, and all the choices of groups. In Hydra, its inline values would silently beat such a choice."""
    require(recipe is None or recipe.is_file(), f"There is no recipe {recipe}")
    plain: Any = {} if recipe is None else OmegaConf.to_container(OmegaConf.load(recipe))
    require(isinstance(plain, dict), f"{recipe} must hold keys and values")
    for group in choices_of([CONFIGS]):
        if isinstance(plain.get(group), str):
            choices = {group: plain.pop(group)} | choices
        elif group in choices and isinstance(plain.get(group), dict):
            for key in ("name", "path", "shape", "shape_of"):
                plain[group].pop(key, None)

    def as_text(value: Any) -> str:
        require(isinstance(value, str), f"{recipe} has a path that YAML reads as {value!r}. Put it in quotes.")
        return value

    _change_paths(plain, as_text)
    defaults = [entry for entry in plain.pop("defaults", None) or [] if entry not in ("config", "_self_")]
    at = next((at for at, entry in enumerate(defaults) if "override " in str(entry)), len(defaults))
    return {"defaults": ["config", *defaults[:at], "_self_", *defaults[at:]], **plain}, choices


def _change_paths(plain: dict[str, Any], change: Callable[[Any], str | None]) -> None:
    for section, _, name in (key.rpartition(".") for key in PATH_KEYS):
        table = plain.get(section) if section else plain
        if isinstance(table, dict) and table.get(name) is not None:
            table[name] = change(table[name])


def _sort_out(overrides: Sequence[str], folders: list[Path]) -> tuple[dict[str, str | None], dict[str, str], list[str]]:
    """Paths and other text, which Hydra's grammar would misread; choices of groups; and the other values."""
    groups, known = choices_of(folders), known_keys()
    paths: dict[str, str | None] = {}
    choices, values = {}, []
    for word in overrides:
        key, equals, value = word.lstrip("+").partition("=")
        require(equals, f"{word!r} is not of the form key=value")
        if key in PATH_KEYS or key == "data.separator" or key.startswith("data.columns."):
            quoted = re.fullmatch(r"""(['"])(.*)\1""", value)
            paths[key] = quoted[2] if quoted else None if value == "null" else value
        elif key in groups:
            hint = ". For a folder or a hub name, use model.path." if key == "model" else ""
            require(value in groups[key], f"{key} is {value!r}, but must be one of: {', '.join(groups[key])}{hint}")
            choices[key] = value
        else:
            require(key in known or key.startswith("model.shape."), _unknown(key, [*known, *groups]))
            bare = key in _LISTS and not value.startswith(("[", "$"))
            values.append(f"++{key}=[{value}]" if bare else f"++{key}={value}")
    return paths, choices, values


def _schema() -> DictConfig:
    sections = {field.name: field.type for field in dataclasses.fields(Config) if dataclasses.is_dataclass(field.type)}
    schema = OmegaConf.structured(Config)
    OmegaConf.set_readonly(schema, False)
    for name, section in sections.items():
        schema[name] = OmegaConf.structured(section)
        OmegaConf.set_readonly(schema[name], False)
    return schema


def _unknown(key: str, known: list[str]) -> str:
    same_name = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    return f"There is no key {key}. Did you mean {difflib.get_close_matches(key, same_name or known, 1, 0)[0]}?"


def _explain(error: BaseException) -> str:
    cause = error
    while not getattr(cause, "full_key", None) and (cause.__cause__ or cause.__context__):
        cause = cause.__cause__ or cause.__context__ or cause
    key = getattr(cause, "full_key", None)
    if not key:
        return f"Cannot read the configuration: {' '.join(str(error).split())[:400]}"
    if key not in known_keys() and isinstance(cause, KeyError | AttributeError):
        return _unknown(key, known_keys())
    return f"Cannot set {key}: {first_line(cause)}"


def _literal(text: str | None) -> str | None:
    """Escapes what OmegaConf would take for an interpolation."""
    return text and re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"
