"""The model card of an export: a README.md that names its base, its data and its settings.

A card gets published. So every value passes through `publishable`, which removes secrets and local folders, and users'
text appears only as YAML, which quotes it, inside a fence that it cannot close.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from framework.checkpoint.manifest import Manifest
from framework.version import VERSION

README = "README.md"

# These say where and how fast a job ran, or whom it reported to, and not what it learned.
_NOT_OF_THE_MODEL = ("swap", "schedule", "parallel", "checkpoint", "report", "device", "output_dir", "plugin_dir")
_HIDDEN = "(hidden)"
_MOST_CHARACTERS = 300  # of one value

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUB_DATA = re.compile(r"(\w[\w.-]*/\w[\w.-]*)([:\[].*)?", re.ASCII)  # with its subset, split or slice
_IN_HUB_CACHE = re.compile(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+/?$", re.ASCII)
_SECRET_KEY = re.compile(
    r"secret|passw|credential|authorization|(api|access|private)[_-]?key|(^|hf|hub|auth|access|api)[_-]?token$",
    re.IGNORECASE,
)
_TOKEN = re.compile(r"\b(hf_|gh[pousr]_|github_pat_|sk-|wandb_v1_)[\w-]{20,}")
_URL = re.compile(r"\b(\w+://)(?:[^\s/]*@)?([^\s?#]*)\S*")  # its login and its query are dropped
_PATH = re.compile(r"(file://)?(~[^/]*|\.\.|/[^/]+)/.*", re.DOTALL)  # one slash may begin a token, such as /think
_FOLDERS_IN_TEXT = re.compile(r"""(?:(?<=[\s"'=(\[,])|file://)~?/(?:[^\s/"']+/)+""")


@dataclass(frozen=True)
class ModelCard:
    """What a card says. Its fields are plain data that is fit to publish, so a checkpoint can hold them as JSON."""

    base: str | None = None  # a hub name, or a local folder's last name. None if the weights began at random
    base_is_on_hub: bool = False
    hub_datasets: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(base: str | None, settings: Mapping[str, Any], data: Mapping[str, Any] | None = None) -> "ModelCard":
        """Makes a card from the base's folder or hub name, and from nested settings of any kind."""
        if base and (cached := _IN_HUB_CACHE.search(base)):
            base = "/".join(cached.groups())
        on_hub = bool(base and _HUB_NAME.fullmatch(base) and not os.path.lexists(base) and not _TOKEN.search(base))
        name = base if on_hub or not base else publishable(Path(os.path.abspath(base)).name)
        datasets = _hub_datasets((data or {}).get("train"))
        return ModelCard(name or None, on_hub, datasets, publishable(data or {}), publishable(settings))

    @staticmethod
    def of_job(config: Any) -> "ModelCard":
        """Makes the card of a command-line job, from whatever keys its config has."""
        sections = {name: section for name, section in asdict(config).items() if name not in _NOT_OF_THE_MODEL}
        if not config.lora.rank:
            del sections["lora"]
        elif not config.lora.vision:  # which would mean nothing to a model of text
            del sections["lora"]["vision"]
        if not config.model.uses_shape:  # a preset's, which the model's own config overrules
            sections["model"] |= {"shape": None, "shape_of": None}
        data = sections.pop("data")
        return ModelCard.of(config.model.path if config.model.pretrained else None, sections, data)

    @staticmethod
    def of_checkpoint(manifest: Manifest) -> "ModelCard":
        """Returns the card that a checkpoint holds. For one of an earlier release, it tells what the manifest does."""
        source = manifest.source
        if "card" in source:
            card = ModelCard(**source["card"])
        else:
            is_setting = re.compile(r"(lora|train|optimizer|lr_schedule|objective)\.").match
            settings = {key: value for key, value in manifest.job.items() if manifest.layout and is_setting(key)}
            card = ModelCard.of(source["path"] if source.get("weights") else None, settings)
        return card.with_results(step=manifest.progress.step)

    def with_results(self, **results: Any) -> "ModelCard":
        """Returns the card with more results, such as `step=200, eval_loss=1.3`. None is left out."""
        return replace(self, results=self.results | publishable(results))

    def write(self, folder: Path, model: Any, is_adapter: bool) -> None:
        """Writes README.md, for the weights of a transformers model or for an adapter on it."""
        metadata = {
            "library_name": "peft" if is_adapter else "transformers",
            "pipeline_tag": _task_of(model),
            "base_model": self.base if self.base_is_on_hub else None,
            "datasets": self.hub_datasets,
            "tags": ["headrace", "lora"] if is_adapter else ["headrace"],
        }
        front_matter = _as_yaml({key: value for key, value in metadata.items() if value})
        kind = "LoRA adapter" if is_adapter else "Model"
        parts = [f"---\n{front_matter}---", f"# {kind} trained with Headrace {VERSION}"]
        source = "hub" if self.base_is_on_hub else "local folder"
        base = {"architecture": type(model).__name__} | ({source: self.base} if self.base else {})
        sections = {"Base model": base, "Data": self.data, "Settings": self.settings, "Results": self.results}
        for title, values in sections.items():
            parts += [f"## {title}", _fenced(_as_yaml(values))] if values else []
        (folder / README).write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def publishable(value: Any) -> Any:
    """Returns nested settings as plain data without secrets and local folders, and without keys that are not set."""
    if isinstance(value, Mapping):
        plain = {str(key): publishable(each) for key, each in value.items()}
        given = {key: each for key, each in plain.items() if each not in (None, [], {})}
        return {_public_text(key): _HIDDEN if _SECRET_KEY.search(key) else each for key, each in given.items()}
    if isinstance(value, set | frozenset):
        return publishable(sorted(value, key=str))
    if isinstance(value, list | tuple):
        return [publishable(each) for each in value]
    if isinstance(value, str | os.PathLike):
        return _public_text(os.fsdecode(value))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)  # YAML refuses subclasses, such as NumPy's
    return type(value).__name__  # an object's repr may hold anything


def _public_text(text: str) -> str:
    if cached := _IN_HUB_CACHE.search(text):
        text = "/".join(cached.groups())
    elif _PATH.fullmatch(text):
        text = PurePosixPath(text).name
    text = _FOLDERS_IN_TEXT.sub("", _TOKEN.sub(_HIDDEN, text))
    text = _URL.sub(r"\1\2", text)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."


def _hub_datasets(sources: Any) -> list[str]:
    """Names the hub's data sets among one source or several. A source is a path, or a mapping that has one."""
    names = []
    for source in sources if isinstance(sources, list) else [sources]:
        path = str(source.get("path") if isinstance(source, Mapping) else source)
        match = _HUB_DATA.fullmatch(path)
        if match and not any(map(os.path.lexists, (path, match[1]))) and not _TOKEN.search(path):
            names.append(match[1])
    return list(dict.fromkeys(names))


def _task_of(model: Any) -> str | None:
    """Returns the hub's name for what the model does, where its class tells."""
    name = type(model).__name__
    if name.endswith("ForSequenceClassification"):
        return "text-classification"
    return "text-generation" if name.endswith(("ForCausalLM", "LMHeadModel")) else None


def _as_yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True, width=1000)


def _fenced(text: str) -> str:
    """Returns a Markdown code block whose fence is longer than any run of backticks in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"
