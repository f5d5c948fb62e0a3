"""LoRA through peft: builds a copy of the model with adapters, and maps its weights to and from the base model's."""

import copy
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from framework.errors import HeadraceError, first_line, require, require_extra
from framework.model.config import LoraConfig
from framework.model.hf.classifier import HEAD, head_names
from framework.model.hf.initialize import seed_from
from framework.model.kernels.experts import LORA_A, LORA_B
from framework.model.tensors import substituted
from framework.model.tracing.probe import blocks_path
from framework.model.transforms.expert_lora import add_expert_adapters, as_peft_stores, merged_experts
from framework.model.transforms.experts import fused_experts
from framework.model.transforms.freezing import matching

log = logging.getLogger(__name__)

_BASE, _A, _B = ".base_layer.", ".lora_A.default.weight", ".lora_B.default.weight"
_FACTORS = (_A, _B, LORA_A, LORA_B)


class Adapter:
    """A model with LoRA adapters, on the meta device, beside the base model that it was copied from."""

    def __init__(self, base: Any, config: LoraConfig, base_path: str | None, seed: int) -> None:
        """Adds adapters to a copy of `base`, which stays as it is, since loading and export need its names."""
        require_extra("lora", "LoRA")
        self.base, self._seed = base, seed
        targets = _targets(base, config.targets)
        try:
            try:
                self.model, self._config = _adapted(base, config, targets)
            except ValueError as error:
                # peft names what it refuses in a family, such as projections that fused kernels bypass.
                rest = [name for name in targets if repr(_last(name)) not in str(error)]
                if config.targets or not 0 < len(rest) < len(targets):
                    raise
                targets = rest
                self.model, self._config = _adapted(base, config, targets)
        except (ValueError, TypeError) as error:
            raise HeadraceError(f"peft cannot adapt this model; try other lora.targets: {first_line(error)}") from error
        require(
            not self._config.target_parameters,
            "peft would adapt fused experts too. Name fewer lora.targets, and use lora.experts=true for those.",
        )
        if config.experts:
            self._config.target_parameters = add_expert_adapters(self.model, blocks_path(base), config)
        if head := head_names(base):
            # It trains in place. peft's own way, a copy beside the first head, is only for those who load the adapter.
            self._config.task_type, self._config.modules_to_save = "SEQ_CLS", [HEAD]
            for name in head:
                self.model.get_parameter(name).requires_grad_()
        self._config.base_model_name_or_path = base_path
        self._config.target_modules = targets
        self._config.inference_mode = True
        adapted = sorted(set(map(_last, targets))) + ["the experts"] * config.experts
        log.info("LoRA of rank %d on %s", config.rank, ", ".join(adapted))
        if fused_experts(base) and not config.experts:
            log.info("The experts get no adapters. lora.experts=true would add them.")

    def weights(
        self, base: Callable[[Sequence[str]], Iterable[tuple[str, Tensor]]], names: Sequence[str]
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields the first values of the named tensors: the base model's from `base`, and then new adapters."""
        by_base_name = {base_name(name): name for name in names if not name.endswith(_FACTORS)}
        for name, value in base(list(by_base_name)) if by_base_name else ():
            yield by_base_name[name], value
            del value  # before the next one is read
        for name in (name for name in names if name.endswith(_FACTORS)):
            yield name, self._first_value(name)

    def _first_value(self, factor: str) -> Tensor:
        shape = self.model.get_parameter(factor).shape
        return first_factor(factor, shape, self._seed) if factor.endswith((_A, LORA_A)) else torch.zeros(shape)

    def merged(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Merges one layer's adapters into its weights, and returns those under the base model's names.

        Each sum is taken in fp32, and rounded once.
        """
        plain = {base_name(name): value for name, value in tensors.items() if not name.endswith(_FACTORS)}
        for path in (name.removesuffix(_A) for name in tensors if name.endswith(_A)):
            layer, weight = self.model.get_submodule(path), plain[f"{path}.weight"]
            change = (tensors[path + _B].float() @ tensors[path + _A].float()).mul_(layer.scaling["default"])
            plain[f"{path}.weight"] = (change.T if layer.fan_in_fan_out else change).add_(weight).to(weight.dtype)
        return plain | dict(merged_experts(self.model, tensors))

    def write(self, trained: Mapping[str, Tensor], folder: Path) -> None:
        """Writes the adapters and their config into a folder, as `PeftModel.save_pretrained` would."""
        # A frozen factor is written too, as it was stored. peft would draw a missing one anew.
        factors = {
            name: trained[name] if name in trained else self._first_value(name).to(weight.dtype).float()
            for name, weight in self.model.named_parameters()
            if name.endswith(_FACTORS)
        }
        named = {name.replace(".default.", "."): value for name, value in factors.items() if name.endswith((_A, _B))}
        named |= as_peft_stores(self.model, factors)
        named |= {name: trained[name] for name in head_names(self.base)}
        tensors = {f"base_model.model.{name}": value.clone() for name, value in named.items()}
        save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        self._config.save_pretrained(str(folder))


def base_name(name: str) -> str:
    """Returns the name that a tensor of the adapted model has in the base model."""
    return name.replace(_BASE, ".")


def first_factor(name: str, shape: Sequence[int], seed: int) -> Tensor:
    """Draws an adapter's matrix A as peft does, but seeded by its name. Matrix B starts at zero."""
    generator = torch.Generator().manual_seed(seed_from(seed, name))
    rows = torch.empty(shape).flatten(0, -2)  # those of all experts, if there are several
    return nn.init.kaiming_uniform_(rows, math.sqrt(5), generator=generator).view(*shape)


def _adapted(base: Any, config: LoraConfig, targets: list[str]) -> tuple[Any, Any]:
    import peft  # a slow import

    options = {"r": config.rank, "lora_alpha": config.scaled_alpha, "lora_dropout": config.dropout}
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, **options)
    with torch.device("meta"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # which it sets right by itself
        model = peft.inject_adapter_in_model(settings, copy.deepcopy(base))
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.to(layer.get_base_layer().weight.dtype)  # the store keeps fp32 masters under bf16 too
    return model, settings


def _targets(model: Any, patterns: Sequence[str]) -> list[str]:
    """Chooses the blocks' linear layers to adapt. They get their last names where those can mean nothing else."""
    prefix = f"{blocks_path(model)}."
    modules = dict(model.named_modules())
    linear = [name for name, module in modules.items() if name.startswith(prefix) and _is_linear(module)]
    require(linear, f"The blocks of {type(model).__name__} have no linear layer for LoRA to adapt")
    chosen = matching("lora.targets", patterns, linear, "linear layer of a block") if patterns else set(linear)
    short = set(map(_last, chosen))
    # peft would take a short name for that of fused experts too.
    fused = any(weight.ndim == 3 and "expert" in name for name, weight in model.named_parameters())
    ambiguous = chosen != {name for name in modules if _last(name) in short}
    return sorted(chosen if fused or ambiguous else short)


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


def _last(name: str) -> str:
    return name.rpartition(".")[2]
