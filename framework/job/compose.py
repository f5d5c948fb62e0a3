"""Composes a `Config` with Hydra, from a recipe and overrides. No other file sees a DictConfig."""

import dataclasses
import io
import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, InstantiationException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from framework.errors import HeadraceError, first_line, require
from framework.job import plugins
from framework.job.config import Config
from framework.job.plugins import TARGET
from framework.job.wording import verbatim
from framework.job.wording.advice import unknown_key
from framework.plan.plugins.own_policy import checked_policy
from framework.plan.plugins.own_schedule import checked_schedule
from framework.plan.plugins.plugin import Plugin, blaming, plugin_of

log = logging.getLogger(__name__)

PATH_KEYS = (
    "model.path",
    "model.tokenizer",
    "model.shape_of",
    "model.revision",
    "lora.adapter",
    "data.train",
    "data.eval",
    "data.chat_template",
    "objective.reference",
    "objective.teacher",
    "data.image_folder",
    "swap.disk",
    "output_dir",
    "plugin_dir",
)
_SOURCES = ("data.train", "data.eval")  # which may also be lists, of paths and of mappings that have one
# Lists whose brackets may be left out.
_LISTS = ("train.freeze", "lora.targets", "lora.train", "optimizer.betas", "data.ignore", "data.weights", "report.to")
_TEXTS = ("model.add_tokens", "report.prompts")  # likewise, but of users' text, in which nothing is interpolated
_OPEN = ("model.shape.", "model.config.", "data.processor.")  # under which any key may stand
_PLUGGABLE: dict[str, Callable[[str, Any], Any]] = {
    "swap": checked_policy,
    "schedule": checked_schedule,
    "objective": plugins.checked_objective,
}
_DEMONSTRATION = (
    "No model and no data were given, so this is only a demonstration: a tiny model with random weights learns "
    "Python's manual. For a real job, give model.path and data.train."
)

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package once it is installed, and beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def compose(overrides: Sequence[str], recipe: Path | None = None) -> Config:
    """Builds a job's config from the defaults, a recipe file, and `key=value` overrides, which beat both.

    With no model and no data, it gives a small demonstration.
    """
    plain = _composed(overrides, recipe)
    model_keys = [value for key, value in plain["model"].items() if key not in ("kernels", "quantize")]
    if not any((*model_keys, plain["data"]["train"], plain["data"]["eval"])):
        plain = _composed([*overrides, "model=tiny"], recipe, "demonstration")
        require(plain["data"]["train"], "Give model.path and data.train")
        log.warning(_DEMONSTRATION)
    _change_paths(plain, os.path.expanduser)
    for group in _PLUGGABLE:
        _plug_in(group, plain, recipe)
    if plain.get("report", {}).get("callbacks"):
        _fill_in_plugin_dir(plain, recipe)
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Config)}
    sections = {key: types[key](**value) for key, value in plain.items() if isinstance(value, dict)}
    config = Config(**(plain | sections))
    shaped = any(re.match(r"\+*model\.shape[.=]", word) for word in overrides)
    require(
        config.model.uses_shape or not shaped,
        f"model.shape would have no effect, since the shape comes from the config.json of {config.model.path}",
    )
    return config


def to_yaml(config: Config) -> str:
    """Returns the text of a recipe that composes to `config`."""
    plain, texts = _literal(dataclasses.asdict(config)), {}
    for section, _, name in (key.partition(".") for key in _TEXTS):
        if plain.get(section, {}).get(name):
            texts[f"{section}.{name}"], plain[section][name] = getattr(getattr(config, section), name), []
    for group in _PLUGGABLE:
        if (plugin := plugin_of(getattr(config, group))) and plugin.section:
            del plain[group]["name"]
            plain[group] = _literal(dict(plugin.section)) | plain[group] | _literal(dict(plugin.section))
    return verbatim.put_texts(OmegaConf.to_yaml(plain), texts)


def instantiated(section: dict[str, Any], folder: str) -> Any:
    """Builds what a mapping's `_target_` names, with its other keys as arguments. The module may lie in `folder`."""
    require(section.get(TARGET), f"{section} needs a {TARGET}")
    plugins.search_in(folder)
    return _instantiated(section, folder)


def known_keys() -> list[str]:
    """Lists the config's keys in dotted form, such as `train.steps`."""
    keys = []
    for field in dataclasses.fields(Config):
        section = dataclasses.fields(field.type) if dataclasses.is_dataclass(field.type) else ()
        keys += [f"{field.name}.{inner.name}" for inner in section] or [field.name]
    return keys


def choices_of(folders: Iterable[Path]) -> dict[str, list[str]]:
    """Returns the options of each config group, from the YAML files in these folders."""
    groups = sorted(group.name for group in CONFIGS.iterdir() if group.is_dir())
    return {group: sorted({file.stem for at in folders for file in (at / group).glob("*.yaml")}) for group in groups}


def _composed(overrides: Sequence[str], recipe: Path | None, *beneath: str) -> dict[str, Any]:
    """Runs Hydra, and returns the config as plain dicts. `beneath` names configs that the recipe beats."""
    folders = [CONFIGS] if recipe is None else [CONFIGS, recipe.absolute().parent]
    paths, choices, values = _sort_out(overrides, folders)
    try:
        primary, choices, texts = _read_recipe(recipe, choices, beneath)
        _require_known_choices(choices, choices_of(folders))
        ConfigStore.instance().store("headrace_schema", schema := _schema())
        ConfigStore.instance().store("headrace_recipe", primary)
        search = f"hydra.searchpath=[{_quoted(f'file://{folders[-1]}')}]"
        with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
            words = [search, *(f"{group}={choice}" for group, choice in choices.items()), *values]
            composed = OmegaConf.merge(schema, hydra.compose("headrace_recipe", words))
        for key, text in paths.items():
            if key in _TEXTS:
                texts[key] = text
            elif text is None and key.startswith("data.columns."):
                with open_dict(composed):
                    composed.data.columns.pop(key.removeprefix("data.columns."), None)
            else:
                OmegaConf.update(composed, key, _literal(text), merge=False, force_add=True)
        require(
            "${oc.env:" not in OmegaConf.to_yaml(composed.report.callbacks),
            "report.callbacks reads an environment variable, whose value would be written to the run's config.yaml. "
            "Have the callback read os.environ itself.",
        )
        plain: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        raise HeadraceError(_explain(error)) from error
    for key, entries in texts.items():
        section, _, name = key.partition(".")
        plain[section][name] = entries
    for group in _PLUGGABLE:
        _require_one_choice(group, plain[group], choices.get(group), overrides)
    return plain


def _require_known_choices(choices: dict[str, str], groups: dict[str, list[str]]) -> None:
    for group, choice in choices.items():
        hint = ". For a folder or a hub name, use model.path." if group == "model" else ""
        require(choice in groups[group], f"{group} is {choice!r}, but must be one of: {', '.join(groups[group])}{hint}")


def _require_one_choice(group: str, section: dict[str, Any], choice: str | None, overrides: Sequence[str]) -> None:
    """Refuses a `_target_` together with a name on the command line, which it would silently replace."""
    if not section.get(TARGET):
        return
    is_built_in = choice in choices_of([CONFIGS])[group]
    names = (f"{group}.name=", f"{group}=") if is_built_in else (f"{group}.name=",)
    for word in overrides:
        require(not word.lstrip("+").startswith(names), f"Give {word} or {group}.{TARGET}={section[TARGET]}, not both")


def _plug_in(group: str, plain: dict[str, Any], recipe: Path | None) -> None:
    """Turns a section's `_target_`, with the keys that are not Headrace's own, into its plug-in."""
    section, known = plain[group], known_keys()
    own = {key: section.pop(key) for key in list(section) if f"{group}.{key}" not in known}
    if group == "objective" and own.get(TARGET):  # a user's own may well have a `beta` too
        given = [key for key, value in section.items() if value is not None and key not in ("name", "reference")]
        own |= {key: section.pop(key) for key in given}
    if own.get(TARGET) is None:
        if unknown := own.keys() - {TARGET}:
            raise HeadraceError(unknown_key(f"{group}.{min(unknown)}", [*known, f"{group}.{TARGET}"]))
        return
    _fill_in_plugin_dir(plain, recipe)
    plugins.search_in(plain["plugin_dir"])
    with blaming(group, str(own[TARGET])):
        name, made = plugins.name_in(own), _instantiated(own, plain["plugin_dir"])
    section |= {"name": name, "plugin": Plugin(_PLUGGABLE[group](name, made), own, plugins.code_of(own[TARGET]))}


def _fill_in_plugin_dir(plain: dict[str, Any], recipe: Path | None) -> None:
    """Names the folder of the user's modules, so that the run's config.yaml, which lies elsewhere, finds them too."""
    plain["plugin_dir"] = plain["plugin_dir"] or str(recipe.parent if recipe else Path())


def _instantiated(own: dict[str, Any], folder: str) -> Any:
    target = _located(own[TARGET], folder)
    if not callable(target):  # such as a Schedule, which Hydra would refuse
        require(
            own.keys() == {TARGET}, f"it is no function, so it cannot take {', '.join(sorted(own.keys() - {TARGET}))}"
        )
        return target
    settings = {"_partial_": plugins.takes_more(target, own), "_convert_": "all"}
    try:
        return hydra.utils.instantiate(settings | _literal(_literal(own)))  # it resolves values twice
    except InstantiationException as error:
        raise error.__cause__ or error from None


def _located(name: str, folder: str) -> Any:
    require(isinstance(name, str) and re.fullmatch(r"\w+(\.\w+)+", name), f"{TARGET} must have the form module.name")
    logging.getLogger("hydra.utils").disabled = True  # it would log what it also raises
    try:
        return hydra.utils.get_object(name)
    except ImportError as error:
        raise plugins.import_fault(name, folder, error.__cause__ or error) from None
    finally:
        logging.getLogger("hydra.utils").disabled = False


def _read_recipe(
    recipe: Path | None, choices: dict[str, str], beneath: Sequence[str]
) -> tuple[dict[str, Any], dict[str, str], dict[str, list[str]]]:
    """Returns a recipe as Hydra's primary config, the groups that it or the command line chooses, and its `_TEXTS`."""
    require(recipe is None or recipe.is_file(), f"There is no recipe {recipe}")
    rest, texts = (b"", {}) if recipe is None else verbatim.take_texts(recipe, _TEXTS)
    plain: Any = OmegaConf.to_container(OmegaConf.load(io.BytesIO(rest)))
    require(isinstance(plain, dict), f"{recipe} must hold keys and values")
    for group in choices_of([CONFIGS]):
        if isinstance(plain.get(group), str):
            choices = {group: plain.pop(group)} | choices
        elif group in choices and isinstance(plain.get(group), dict):
            # In Hydra, the recipe's inline values would silently beat the choice of a group.
            for key in ("name", "path", "shape", "shape_of", "revision"):
                plain[group].pop(key, None)
            if TARGET in plain[group]:
                plain[group] = {key: value for key, value in plain[group].items() if f"{group}.{key}" in known_keys()}

    def as_text(value: Any) -> str:
        require(
            isinstance(value, str), f"{recipe} has a path or a name that YAML reads as {value!r}. Put it in quotes."
        )
        return value

    _change_paths(plain, as_text)
    defaults = [entry for entry in plain.pop("defaults", None) or [] if entry not in ("config", "_self_")]
    first_override = next((at for at, entry in enumerate(defaults) if "override " in str(entry)), len(defaults))
    ordered = ["config", *beneath, *defaults[:first_override], "_self_", *defaults[first_override:]]
    return {"defaults": ordered, **plain}, choices, texts


def _change_paths(plain: dict[str, Any], change: Callable[[Any], str | None]) -> None:
    def in_sources(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(in_sources, value))
        if isinstance(value, dict):
            return {key: in_sources(inner) if key == "path" else inner for key, inner in value.items()}
        return None if value is None else change(value)

    for key in PATH_KEYS:
        section, _, name = key.rpartition(".")
        table = plain.get(section) if section else plain
        if isinstance(table, dict) and table.get(name) is not None:
            table[name] = (in_sources if key in _SOURCES else change)(table[name])


def _sort_out(overrides: Sequence[str], folders: list[Path]) -> tuple[dict[str, Any], dict[str, str], list[str]]:
    """Divides overrides into text such as paths, choices of groups, and other values.

    The text is kept from Hydra, whose grammar would misread it.
    """
    groups, known = choices_of(folders), known_keys()
    paths: dict[str, Any] = {}
    choices, values = {}, []
    for word in overrides:
        key, equals, value = word.lstrip("+").partition("=")
        require(equals, f"{word!r} is not of the form key=value")
        if key in _TEXTS:
            paths[key] = verbatim.texts_in(key, value, is_prose=key == "report.prompts")
        elif key in _SOURCES and (sources := verbatim.sources_in(key, value)) is not None:
            paths[key] = sources
        elif key in PATH_KEYS or key == "data.separator" or key.startswith("data.columns."):
            quoted = re.fullmatch(r"""(['"])(.*)\1""", value)
            text = quoted[2] if quoted else value
            paths[key] = None if value == "null" else text
        elif key in groups:
            choices[key] = value
        else:
            is_open = key.startswith((*_OPEN, *(f"{group}." for group in _PLUGGABLE)))
            require(key in known or is_open, unknown_key(key, [*known, *groups]))
            bare = key in _LISTS and not value.startswith(("[", "$")) and value != "null"
            values.append(f"++{key}=[{value}]" if bare else f"++{key}={value}")
    return paths, choices, values


def _schema() -> DictConfig:
    sections = {field.name: field.type for field in dataclasses.fields(Config) if dataclasses.is_dataclass(field.type)}
    schema = OmegaConf.structured(Config)
    OmegaConf.set_readonly(schema, False)
    for name, section in sections.items():
        schema[name] = OmegaConf.structured(section)
        OmegaConf.set_readonly(schema[name], False)
    for group in _PLUGGABLE:
        OmegaConf.set_struct(schema[group], False)  # for a target and its arguments
    return schema


def _explain(error: BaseException) -> str:
    cause = error
    while not getattr(cause, "full_key", None) and (cause.__cause__ or cause.__context__):
        cause = cause.__cause__ or cause.__context__ or cause
    key = getattr(cause, "full_key", None)
    if not key:
        return f"Cannot read the configuration: {' '.join(str(error).split())[:400]}"
    if key not in known_keys() and isinstance(cause, KeyError | AttributeError):
        return unknown_key(key, known_keys())
    return f"Cannot set {key}: {first_line(cause)}"


def _literal(value: Any) -> Any:
    """Escapes what OmegaConf would take for an interpolation."""
    if isinstance(value, dict):
        return {key: _literal(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"
