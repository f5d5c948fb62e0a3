"""Has peft put adapters on a copy of a model, without the default targets that the installed peft cannot take."""

import copy
import warnings
from typing import Any

import torch

from framework.errors import HeadraceError, first_line, require, warn_once
from framework.model.config import LoraConfig
from framework.model.transforms.adapters.dora import use_own_magnitudes
from framework.model.transforms.adapters.parts import last_name


def with_adapters(base: Any, config: LoraConfig, targets: list[str]) -> tuple[Any, Any, list[str]]:
    """Returns the adapted model on the meta device, peft's config, and the targets that got an adapter."""
    import peft  # a slow import

    try:
        model, settings, targets = _without_refused(base, config, targets)
        if settings.target_parameters:
            model, settings, targets = _without_mistaken(base, config, targets, model)
    except (ValueError, TypeError) as error:
        raise HeadraceError(f"peft cannot adapt this model; try other lora.targets: {first_line(error)}") from error
    require(
        not settings.target_parameters,
        "peft would adapt fused experts too. Name fewer lora.targets, and use lora.experts=true for those.",
    )
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.to(layer.get_base_layer().weight.dtype)  # the store keeps fp32 masters under bf16 too
    use_own_magnitudes(model)
    return model, settings, targets


def _without_refused(base: Any, config: LoraConfig, targets: list[str]) -> tuple[Any, Any, list[str]]:
    """peft names what it refuses in a family, such as projections that fused kernels bypass."""
    try:
        return _injected(base, config, targets)
    except ValueError as error:
        rest = [name for name in targets if repr(last_name(name)) not in str(error)]
        if config.patterns or not 0 < len(rest) < len(targets):
            raise
        return _injected(base, config, rest)


def _without_mistaken(base: Any, config: LoraConfig, targets: list[str], tried: Any) -> tuple[Any, Any, list[str]]:
    """Before 0.22, peft takes a shared expert's or a dense block's projection for the fused experts' of that name.

    It would do so again on loading, so an adapter for those layers would be of no use with it.
    """
    import peft

    rest = [name for name in targets if isinstance(tried.get_submodule(name), peft.tuners.lora.Linear)]
    if mistaken := [name for name in targets if name not in rest]:
        cause = f"peft {peft.__version__} takes {mistaken[0]} and its like for fused experts"
        require(rest and not (config.patterns or config.adapter), f"{cause}. Install peft 0.22 or later to adapt them.")
        warn_once(f"{cause}, so they get no adapters. peft 0.22 and later adapt them.")
    return _injected(base, config, rest)


def _injected(base: Any, config: LoraConfig, targets: list[str]) -> tuple[Any, Any, list[str]]:
    import peft

    options = {"r": config.rank, "lora_alpha": config.scaled_alpha, "lora_dropout": config.dropout}
    kind = {"use_dora": config.dora, "use_rslora": config.rslora}
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, **options, **kind)
    with torch.device("meta"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # which it sets right by itself
        warnings.filterwarnings("ignore", "The following (rank|alpha)_pattern keys")  # which it added for fused experts
        return peft.inject_adapter_in_model(settings, copy.deepcopy(base)), settings, targets
