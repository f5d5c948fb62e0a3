"""Finds a model's files, and builds the model without its weights."""

import difflib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.core_model_loading import build_glob_alternation
from transformers.utils import cached_file

from framework.errors import HeadraceError, first_line, require, warn_once
from framework.model.config import ModelConfig
from framework.model.hf.classifier import classifier_class, labels_of, names_classifier, require_score_head, set_labels
from framework.model.hf.heads import explaining_encoders
from framework.model.hf.initialize import initialize_buffers
from framework.model.hf.overrides import is_read_by_model, overridden
from framework.model.hf.quantized.method import without_quantization
from framework.model.tensors import install, named_tensors

# Of the weights, by precision.
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp8": torch.bfloat16, "fp16": torch.float16}
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def find_file(path: str, name: str, revision: str | None = None) -> Path | None:
    """Returns a file of a model folder or hub repository, downloaded if need be, or None if there is none."""
    if Path(path).is_dir():
        file = Path(path) / name
        return file if file.is_file() else None
    require(not Path(path).exists(), f"{path} is a file, but a model is a folder with a config.json")
    require(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path), f"There is no model folder {path}")
    try:
        found = cached_file(path, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        what = f"its revision {revision}" if revision else "it"
        raise HeadraceError(f"{path} is not a folder, and the hub did not give {what}: {first_line(error)}") from error
    return Path(found) if found else None


def lasting_name(path: str | None) -> str | None:
    """Makes a folder's path absolute, so that it holds in any working directory. A hub name stays as it is."""
    return str(Path(path).absolute()) if path and Path(path).is_dir() else path


def weight_files(path: str, revision: str | None = None) -> list[Path]:
    """Returns a model's safetensors files: the single one, or all that its index lists."""
    if single := find_file(path, WEIGHTS, revision):
        return [single]
    index = find_file(path, INDEX, revision)
    if index is None:
        raise HeadraceError(
            f"{path} has no {WEIGHTS}. Pickled weights are never opened: convert them to safetensors, "
            "or start afresh with model.init=random."
        )
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise HeadraceError(f"{index} is not a safetensors index: {first_line(error)}") from error
    files = {name: find_file(path, name, revision) for name in names}
    missing = [name for name, file in files.items() if file is None]
    require(not missing, f"{path} lacks {', '.join(missing)}, which its index lists")
    return [file for file in files.values() if file]


def open_model(config: ModelConfig, dtype: torch.dtype, labels: Sequence[str] | None = None) -> Any:
    """Builds the causal language model that the config describes, with its parameters on the meta device.

    With `labels` it builds that model's sequence classifier. With an empty list, that keeps the labels of its config.
    """
    path, revision = str(config.path), config.revision
    trusted, as_classifier = config.trust_remote_code, labels is not None
    try:
        values = _config_of(config.shape) if config.uses_shape else _read_config(path, trusted, revision)
        values = overridden(values, config.config)
        keeps_head = config.pretrained and names_classifier(values.architectures)
        if labels:
            set_labels(values, labels, keeps_head)
        with explaining_encoders(values, as_classifier):
            model = skeleton(values, dtype, trusted, as_classifier, revision)
        model._has_new_head = as_classifier and not keeps_head
        if config.pretrained:
            for weight in model.parameters():
                weight.requires_grad_(weight.is_floating_point())  # as from_pretrained does, even to a fixed table
        has_generation = not (config.uses_shape or as_classifier)
        if has_generation and (generation := find_file(path, "generation_config.json", revision)):
            model.generation_config = transformers.GenerationConfig.from_pretrained(generation.parent)
        return model
    except HeadraceError:
        raise
    except Exception as error:  # configs and constructors refuse with errors of many types
        source = "model.shape" if config.uses_shape else config.path
        kind = "sequence classifier" if as_classifier else "causal language model"
        raise HeadraceError(f"Cannot build a {kind} from {source}: {first_line(error)}") from error


def _read_config(path: str, trusted: bool, revision: str | None) -> Any:
    file = find_file(path, "config.json", revision)
    if file is None:
        refuse_adapter(path, revision)
        raise HeadraceError(f"{path} has no config.json" + f" at the revision {revision}" * bool(revision))
    _require_own_code(path, file, trusted)
    # Code on the hub is fetched by the repository's name.
    source = path if trusted else file.parent
    return transformers.AutoConfig.from_pretrained(source, trust_remote_code=trusted, revision=revision)


def saved_labels(folder: Path) -> list[str] | None:
    """Returns the labels of the sequence classifier that was saved in the folder, or None if it is another model."""
    values = transformers.PreTrainedConfig.get_config_dict(folder)[0]
    if not names_classifier(values.get("architectures")):
        return None
    return labels_of(transformers.PreTrainedConfig(id2label=values.get("id2label")))


def library_class(model: Any) -> str | None:
    """Names the model class of transformers that this model is, or derives from. Remote code has none."""
    bases = (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models."))
    return next((kind.__name__ for kind in bases if not kind.__name__.endswith("PreTrainedModel")), None)


def open_as(class_name: str, folder: Path) -> Any:
    """Builds any model class of transformers on the meta device, from a folder's config."""
    kind = getattr(transformers, class_name, None)
    known = isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    require(known, f"This version of transformers has no model class {class_name}")
    assert kind is not None
    try:
        with torch.device("meta"):
            model = kind(kind.config_class.from_pretrained(folder))
        if (folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    except Exception as error:  # configs and constructors refuse with errors of many types
        raise HeadraceError(f"Cannot build a {class_name} from {folder}: {first_line(error)}") from error
    return model


def refuse_adapter(path: str, revision: str | None = None) -> None:
    """Refuses a folder with a peft adapter, which `from_pretrained` would apply and Headrace does not."""
    if not find_file(path, "adapter_config.json", revision):
        return
    merge = "merge it with peft's merge_and_unload(), save the result to a new folder, and give that as model.path"
    if find_file(path, "config.json", revision) and (
        find_file(path, WEIGHTS, revision) or find_file(path, INDEX, revision)
    ):
        raise HeadraceError(
            f"{path} has an adapter beside its weights, and training would leave that out. To keep it, {merge}. "
            "To train the weights alone, move adapter_config.json out of the folder."
        )
    raise HeadraceError(
        f"{path} holds an adapter, and not a whole model. To go on training it, give it as lora.adapter, with its base "
        f"as model.path. Or {merge}. "
        "If Headrace trained it, the run's model/ is that result, and `headrace export` writes one."
    )


def _require_own_code(path: str, file: Path, trusted: bool) -> None:
    """Refuses a model that needs code from its own repository, unless the user trusts that code."""
    values = transformers.PreTrainedConfig.get_config_dict(file.parent)[0]
    require(
        trusted or not values.get("auto_map") or values.get("model_type") in transformers.CONFIG_MAPPING,
        f"{path} brings code of its own, which is not run unasked. If you trust it, set model.trust_remote_code=true.",
    )


def position_limit(model: Any) -> int | None:
    """Returns the longest row that the model's config allows, or None if it gives no limit."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return positions if positions and positions > 0 else None


def config_values(model: Any) -> dict[str, Any]:
    """Returns the model's config as a dict, without private keys such as the path that it came from."""
    return {key: value for key, value in model.config.to_dict().items() if not key.startswith("_")}


def _config_of(shape: dict[str, Any]) -> Any:
    """Builds a transformers config from `model.shape`, and checks its keys.

    A config class takes any key, and would keep a misspelt one without using it.
    """
    require("model_type" in shape, "model.shape needs a model_type, such as llama")
    defaults = transformers.AutoConfig.for_model(shape["model_type"])
    for key in shape:
        if not hasattr(defaults, key) and not is_read_by_model(defaults, key):
            if near := difflib.get_close_matches(key, defaults.to_dict(), 1, cutoff=0.85):
                raise HeadraceError(f"There is no key model.shape.{key}. Did you mean model.shape.{near[0]}?")
            warn_once(f"{type(defaults).__name__} does not declare {key}, so model.shape.{key} may have no effect.")
    return transformers.AutoConfig.for_model(**shape)


def _require_causal(model: Any) -> None:
    """Refuses a config under which a token sees later ones, since it would see its target and the padding."""
    config = model.config.get_text_config()
    problem = f"In this {type(model).__name__}, tokens attend to later ones"
    require(getattr(config, "is_causal", None) is not False, f"{problem}, since its config sets is_causal to false")
    causal = any(getattr(module, "is_causal", False) for module in model.modules())
    require(causal or getattr(config, "is_decoder", True), f"{problem}. Set model.config.is_decoder=true.")


def _auto_class(config: Any) -> Any:
    """Chooses the auto class that builds the whole model.

    For a checkpoint with a vision tower, the causal class may build the text model alone, under other names.
    """
    composite = config.get_text_config() is not config
    if composite and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _keep_soft_cap(model: Any) -> None:
    """Turns to the model's own attention if it has a soft cap, which transformers' SDPA would drop."""
    text = model.config.get_text_config()
    if getattr(text, "attn_logit_softcapping", None) and text._attn_implementation == "sdpa":
        text._attn_implementation = "eager"


def skeleton(
    config: Any,
    dtype: torch.dtype,
    trust_remote_code: bool = False,
    as_classifier: bool = False,
    revision: str | None = None,
) -> Any:
    """Builds a model with its parameters on the meta device, and the dtypes and buffers of `from_pretrained`.

    For a quantized checkpoint it builds the plain model, and notes the method for `StoredWeights`.
    """
    config, quantization = without_quantization(config)
    auto_class = classifier_class(config) if as_classifier else _auto_class(config)
    code = (getattr(config, "auto_map", None) or {}).get(auto_class.__name__)
    in_same_repository = trust_remote_code and code and "--" not in code
    pinned = {"code_revision": revision} if revision and in_same_repository else {}
    with torch.device("meta"):
        model = auto_class.from_config(config, dtype=dtype, trust_remote_code=trust_remote_code, **pinned)
    if as_classifier:
        require_score_head(model)
        # With a pad token, GPT-2 would look for it in every call, which reads from the device.
        model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
    model._stored_quantization = quantization
    _keep_soft_cap(model)
    _require_causal(model)
    if in_fp32 := model._get_dtype_plan(dtype):
        pattern = build_glob_alternation(list(in_fp32))[0]
        stored = model.state_dict().keys()
        tensors = named_tensors(model).items()
        install(model, {name: tensor.float() for name, tensor in tensors if name in stored and pattern.search(name)})
    initialize_buffers(model)
    return model.train()
