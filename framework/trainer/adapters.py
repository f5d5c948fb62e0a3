"""Reads a user's peft model for an export: which tensors make up its adapter, and its weights with that merged in.

peft's own code does both, so that all its LoRA options mean what they do there.
"""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from framework.errors import HeadraceError, first_line, require
from framework.model.tensors import named_tensors
from framework.ops.torch_private import own_buffers, own_children, own_parameters

_PREFIX = "base_model.model."
_BY_HAND = "Call the model's save_pretrained inside `with trainer.weights():`"
# These leave the base's weights alone, or change them in a way that loading repeats.
_REPEATABLE_INITS = (True, False, "gaussian", "eva", "orthogonal", "pissa", "olora")
_INIT_CONFIGS = ("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config")
_OTHER_LAYERS = ("use_bdlora", "use_qalora")
_UNMERGEABLE = ("alora_invocation_tokens", "layer_replication")


def has_adapters(model: nn.Module) -> bool:
    """Whether it is a `PeftModel`, or a model that peft has put adapters into, as transformers' `add_adapter` does."""
    return bool(getattr(model, "peft_config", None))


class PeftAdapter:
    """The active LoRA adapter of a peft model. It refuses, by name, what an export would not reproduce."""

    def __init__(self, model: Any) -> None:
        from peft.tuners.lora import LoraLayer  # an extra, which the user has imported

        self._model = model
        kinds = {config.peft_type.value for config in model.peft_config.values()} - {"LORA"}
        require(not kinds, f"Only LoRA adapters are exported, and not {', '.join(sorted(kinds))}. {_BY_HAND}.")
        self.base = model.get_base_model() if hasattr(model, "get_base_model") else model
        layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
        active = sorted({name for layer in layers for name in layer.active_adapters})
        require(len(active) == 1, f"One adapter is exported, but {active} are active. Choose it with `set_adapter`.")
        require(
            not any(layer.merged or layer.disable_adapters for layer in layers),
            "The adapter is merged or disabled, so an export of it would be another model than the one that trains.",
        )
        self._name, self._config = active[0], model.peft_config[active[0]]
        for key, value in vars(self._config).items():
            is_variant = key.endswith("_config") and key not in ("runtime_config", *_INIT_CONFIGS)
            is_refused = value and (is_variant or key in _OTHER_LAYERS)
            require(not is_refused, f"An adapter with {key} is not exported. {_BY_HAND}.")

    @property
    def settings(self) -> dict[str, Any]:
        """Its rank, its alpha, and the other options that are not peft's defaults."""
        usual, own = vars(type(self._config)()), vars(self._config)
        names = [field.name for field in fields(self._config) if own[field.name] != usual[field.name]]
        left_out = ("base_model_name_or_path", "inference_mode", "task_type", "auto_mapping", "peft_version")
        return {name: own[name] for name in ("r", "lora_alpha", *names) if name not in left_out}

    @property
    def base_path(self) -> str | None:
        return self._config.base_model_name_or_path or getattr(self.base, "name_or_path", None) or None

    def stored_names(self, state: Collection[str]) -> dict[str, str]:
        """Maps each key of the adapter's file to its name in the model's state dict, whose keys are `state`."""
        import peft

        init = self._config.init_lora_weights
        require(
            init in _REPEATABLE_INITS,
            f"init_lora_weights={init!r} may change the base's weights, which an adapter does not hold. "
            "Give merge=True.",
        )
        markers = {name: torch.empty(0) for name in state}
        names = {id(marker): name for name, marker in markers.items()}
        chosen = peft.get_peft_model_state_dict(self._model, markers, self._name)
        return {_PREFIX + key.removeprefix(self.prefix): names[id(marker)] for key, marker in chosen.items()}

    def write(self, tensors: Mapping[str, Tensor], folder: Path) -> None:
        """Writes the adapter's weights and config. Whatever its name, it is the folder's default one."""
        save_file(dict(tensors), folder / "adapter_model.safetensors", metadata={"format": "pt"})
        config, kind = copy.copy(self._config), type(self.base)
        config.inference_mode, config.base_model_name_or_path = True, self.base_path
        loader = None if config.task_type else {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        config.save_pretrained(str(folder), auto_mapping_dict=loader)

    def wrapped_modules(self) -> dict[str, nn.Module]:
        """Returns the modules that a merge replaces, by their names in the base."""
        require(isinstance(self.base, PreTrainedModel), "Only an adapter on a transformers model is merged.")
        for key in _UNMERGEABLE:
            require(not getattr(self._config, key, None), f"An adapter with {key} cannot be merged. Export it alone.")
        return dict(_outermost_wrappers(self.base))

    @property
    def prefix(self) -> str:
        """What the model's names have before the base's."""
        return "" if self.base is self._model else _PREFIX


def merged(module: nn.Module, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors that a wrapped module has once its adapter is merged, under the plain module's names.

    `values` has all its tensors, and is used up. Sums are taken in fp32, and rounded once. The module stays as it is.
    """
    twin = _copy_with(module, values)
    dtypes = {name: tensor.dtype for name, tensor in named_tensors(module, tied_too=True).items()}
    by_identity = {id(tensor): dtypes[name] for name, tensor in named_tensors(twin, tied_too=True).items()}
    try:
        with torch.no_grad():
            plain = _unwrapped(twin).state_dict(keep_vars=True)
    except Exception as error:  # peft's layers raise errors of many types
        raise HeadraceError(f"peft cannot merge this adapter: {first_line(error)}") from error
    return {name: tensor.detach().to(by_identity.get(id(tensor), tensor.dtype)) for name, tensor in plain.items()}


def _unwrapped(module: Any) -> nn.Module:
    """Merges and removes all adapters within the module, as `merge_and_unload` does for a whole model."""
    while _is_wrapper(module):
        if hasattr(type(module), "unload_and_optionally_merge_module"):
            module = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            module.merge()
            module = module.get_base_layer()
    own_children(module).update({key: _unwrapped(child) for key, child in module.named_children()})
    return module


def _copy_with(module: nn.Module, values: Mapping[str, Tensor], prefix: str = "") -> nn.Module:
    """Copies a module and all within it, with these values in fp32 as their tensors."""
    twin = object.__new__(type(module))
    vars(twin).update({k: copy.copy(v) if isinstance(v, dict | list | set) else v for k, v in vars(module).items()})
    tables: list[tuple[dict[str, Any], Callable[[Tensor], Tensor]]] = [
        (own_parameters(twin), lambda value: nn.Parameter(value, requires_grad=False)),
        (own_buffers(twin), lambda value: value),
    ]
    for table, make in tables:
        for key in [key for key, tensor in table.items() if tensor is not None]:
            value = values[prefix + key]
            table[key] = make(value.float() if value.is_floating_point() else value)
    for key, child in own_children(module).items():
        own_children(twin)[key] = None if child is None else _copy_with(child, values, f"{prefix}{key}.")
    return twin


def _outermost_wrappers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for key, child in module.named_children():
        yield from [(prefix + key, child)] if _is_wrapper(child) else _outermost_wrappers(child, f"{prefix}{key}.")


def _is_wrapper(module: nn.Module) -> bool:
    """Whether peft has put this module in another's place."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
