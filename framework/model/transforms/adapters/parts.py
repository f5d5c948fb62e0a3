"""Chooses the parts of a model that train under LoRA: adapted layers, whole modules, and tokens' rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from framework.errors import require
from framework.model.config import LoraConfig
from framework.model.hf.classifier import HEAD, is_classifier
from framework.model.images.vision import Vision
from framework.model.tensors import substituted
from framework.model.tracing.probe import blocks_path
from framework.model.transforms.adapters.saved import SavedAdapter
from framework.model.transforms.adapters.token_rows import token_tables, untied_tables
from framework.model.transforms.freezing import matching


@dataclass(frozen=True)
class AdaptedParts:
    """What an adapter holds, by the base model's names. Checkpoints store it under these field names."""

    targets: list[str]  # as peft's `target_modules`
    full: list[str] = field(default_factory=list)  # modules that train in full, apart from a score head
    tokens: dict[str, list[int]] = field(default_factory=dict)  # whose rows train, for each untied table, in order


def choose_parts(
    model: Any,
    config: LoraConfig,
    tokens: Collection[int] = (),
    saved: SavedAdapter | None = None,
    vision: Vision | None = None,
    train_vision: str | None = None,
) -> AdaptedParts:
    """Chooses what the config, the added `tokens` and a `saved` adapter ask for.

    `vision` is that of a job with images, and `train_vision` its value of that key.
    """
    owners = [
        path for path, module in model.named_modules() if next(module.parameters(recurse=False), None) is not None
    ]
    full = matching("lora.train", config.train, owners, "module with parameters")
    if saved:
        full |= {path for path in owners if saved.saves(path)}
    if vision:
        full |= vision.holders(vision.trained(train_vision))
    whole = _whole_modules(model, full)
    rows = {}
    for path in untied_tables(model):
        ids = {*tokens, *(saved.tokens_of(path) if saved else ())}
        if ids and not lies_in(path, whole):
            rows[path] = sorted(ids)
    return AdaptedParts(_targets(model, config, whole, saved, vision), whole, rows)


def lies_in(name: str, modules: Collection[str]) -> bool:
    """Whether a module or a parameter is one of these modules, or a part of one."""
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def last_name(name: str) -> str:
    return name.rpartition(".")[2]


def _whole_modules(model: Any, chosen: set[str]) -> list[str]:
    """Adds the tables that are tied to a chosen one, and drops the modules that lie in another."""
    weights = {id(weight) for path in chosen for weight in model.get_submodule(path).parameters()}
    chosen = chosen | {path for path, table in token_tables(model).items() if id(table.weight) in weights}
    if is_classifier(model):
        chosen.discard(HEAD)  # which always trains
    outermost = sorted(path for path in chosen if not lies_in(path.rpartition(".")[0], chosen))
    for path in outermost:
        module = model.get_submodule(path)
        buffers = module.state_dict().keys() - dict(module.named_parameters(remove_duplicate=False)).keys()
        require(
            not buffers,
            f"{path} cannot train in full beside adapters, since it has the buffer {min(buffers, default='')} too. "
            "Leave it out of lora.train.",
        )
    return outermost


def _targets(
    model: Any, config: LoraConfig, full: Sequence[str], saved: SavedAdapter | None, vision: Vision | None
) -> list[str]:
    """Chooses the linear layers to adapt. They get their last names where those can mean nothing else."""
    prefix = f"{blocks_path(model)}."
    modules = dict(model.named_modules())
    linear = [name for name, module in modules.items() if name.startswith(prefix) and _is_linear(module)]
    require(linear, f"The blocks of {type(model).__name__} have no linear layer for LoRA to adapt")
    for_images = _linear_for_images(model, config, saved, vision)
    linear += sorted(for_images)
    patterns = config.patterns
    chosen = matching("lora.targets", patterns, linear, "linear layer of a block") if patterns else set(linear)
    chosen = {name for name in chosen if not lies_in(name, full)}
    require(
        not config.vision or chosen & for_images,
        "lora.vision=true finds no linear layer to adapt. lora.targets must name one of the vision tower's or the "
        "projector's, which model.train_vision or lora.train must not train in full.",
    )
    if saved:
        own = {name for name in linear if f"{name}.lora_A.weight" in saved.headers}
        require(own, f"The adapter in {saved.path} is for another model: it adapts no linear layer in {prefix[:-1]}")
        require(
            not config.targets or own == chosen,
            f"lora.targets and the adapter in {saved.path} differ in {min(own ^ chosen, default='')}. "
            "Leave lora.targets out.",
        )
        require(
            not config.vision or own & for_images,
            f"lora.vision is true, but the adapter in {saved.path} has nothing for images. Leave lora.vision out.",
        )
        both = [name for name in sorted(own) if lies_in(name, full)]
        require(not both, f"lora.train names {min(both, default='')}, which has an adapter in {saved.path}")
        chosen = own
    require(chosen, "lora.train names every layer that would get an adapter. Without LoRA, use train.freeze.")
    short = set(map(last_name, chosen))
    # peft would take a short name for that of fused experts too.
    fused = any(weight.ndim == 3 and "expert" in name for name, weight in model.named_parameters())
    ambiguous = chosen != {name for name in modules if last_name(name) in short}
    return sorted(chosen if fused or ambiguous else short)


def _linear_for_images(model: Any, config: LoraConfig, saved: SavedAdapter | None, vision: Vision | None) -> set[str]:
    """Returns the linear layers beside the language model that are to get adapters, or that have saved ones."""
    if config.vision and vision:
        return {path for path in vision.holders(vision.parameters) if _is_linear(model.get_submodule(path))}
    if not saved or model.config.get_text_config() is model.config:
        return set()
    for_text = {*model.get_decoder().modules(), model.get_output_embeddings()}
    adapted = [(name, module) for name, module in model.named_modules() if f"{name}.lora_A.weight" in saved.headers]
    return {name for name, module in adapted if module not in for_text and _is_linear(module)}


def _is_linear(module: nn.Module) -> bool:
    """Whether the module is a plain linear map.

    A subclass may do more, as some routers do, and then an adapter would not merge into its weight.
    """
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return isinstance(module, nn.Linear | Conv1D)
    inputs, weight = torch.randn(2, module.in_features), torch.randn(3, module.in_features)
    try:
        bias = {} if module.bias is None else {"bias": torch.zeros(3)}
        with substituted(module, {"weight": weight} | bias):
            return torch.allclose(module(inputs), inputs @ weight.T, atol=1e-2)
    except Exception:  # it takes or returns something else
        return False
