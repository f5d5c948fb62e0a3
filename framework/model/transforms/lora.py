"""LoRA through peft: builds a copy of the model with adapters, and maps its weights to and from the base model's."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from framework.errors import require, require_extra
from framework.model.config import LoraConfig
from framework.model.hf.classifier import HEAD, head_names
from framework.model.hf.initialize import seed_from
from framework.model.kernels.experts import LORA_A, LORA_B
from framework.model.tensors import aliases
from framework.model.tracing.probe import blocks_path
from framework.model.transforms import expert_lora
from framework.model.transforms.adapters.dora import MAGNITUDE, rescaled, row_norms
from framework.model.transforms.adapters.injection import with_adapters
from framework.model.transforms.adapters.parts import AdaptedParts, choose_parts, last_name, lies_in
from framework.model.transforms.adapters.saved import MERGE_IT, PREFIX, ROWS_KEY, TENSORS, SavedAdapter
from framework.model.transforms.adapters.token_rows import ROWS, add_token_rows, token_tables, untied_tables
from framework.model.transforms.experts import fused_experts
from framework.model.transforms.freezing import matching

log = logging.getLogger(__name__)

_BASE, _A, _B = ".base_layer.", ".lora_A.default.weight", ".lora_B.default.weight"
_OWN = (_A, _B, LORA_A, LORA_B, MAGNITUDE, ROWS)  # the endings of the parameters that the base model lacks


class Adapter:
    """A model with LoRA adapters, on the meta device, beside the base model that it was copied from."""

    read_base: Callable[[str], Tensor]  # gives a base weight as it is trained with. `Origin` sets it

    def __init__(
        self,
        base: Any,
        config: LoraConfig,
        base_path: str | None,
        seed: int,
        parts: AdaptedParts | None = None,
        saved: SavedAdapter | None = None,
        revision: str | None = None,
    ) -> None:
        """Adds adapters to a copy of `base`, which stays as it is, since loading and export need its names.

        They start as `saved`, if that is given. `base_path` and `revision` tell peft where the base model is.
        """
        require_extra("lora", "LoRA")
        self.base, self.config, self.saved, self._seed = base, config, saved, seed
        parts = parts or choose_parts(base, config)
        self.model, self._config, targets = with_adapters(base, config, parts.targets)
        self.parts = replace(parts, targets=targets)
        if config.experts:
            self._config.target_parameters = expert_lora.add_expert_adapters(self.model, blocks_path(base), config)
        # These train in place. peft's own way, a copy beside each, is only for those who load the adapter.
        for path in self._whole_modules:
            self.model.get_submodule(path).requires_grad_()
        add_token_rows(self.model, parts.tokens)
        if saved:
            self._require_fit(saved)
        self._config.base_model_name_or_path, self._config.revision = base_path, revision
        self._config.target_modules = targets
        self._config.inference_mode = True
        adapted = sorted(set(map(last_name, targets))) + ["the experts"] * config.experts
        kind = "rs" * config.rslora + ("DoRA" if config.dora else "LoRA")
        log.info("%s of rank %d on %s", kind, config.rank, ", ".join(adapted))
        if fused_experts(base) and not config.experts and not config.adapter:
            log.info("The experts get no adapters. lora.experts=true would add them.")

    @property
    def can_switch_off(self) -> bool:
        """Whether scaling the factors to zero gives the model that the run began with."""
        return not (self.config.dora or self.config.adapter or self.parts.full or self.parts.tokens)

    def keep_to(self, users: Mapping[str, Sequence[int]], head: int) -> None:
        """Drops whole modules that the chain does not run, such as a vision tower's. `users` are its structure's."""
        names = aliases(self.model)
        used = {alias.rpartition(".")[0] for name in users for alias in names[name]}
        matching("lora.train", self.config.train, used, "module that runs on this data")
        if self.saved:
            idle = min((name.removesuffix(_A) for name in names if name.endswith(_A) and name not in users), default="")
            require(not idle, f"{self.config.adapter} adapts {idle}, which does not run on this data. {MERGE_IT}")
        unused = [path for path in self.parts.full if path not in used]
        for path in unused:
            trained_before = self.saved and self.saved.saves(path)
            require(
                not trained_before, f"{self.config.adapter} has {path}, which does not run on this data. {MERGE_IT}"
            )
            self.model.get_submodule(path).requires_grad_(False)
        self.parts = replace(self.parts, full=[path for path in self.parts.full if path not in unused])
        for path, table in token_tables(self.model).items():
            layer = 0 if table is self.model.get_input_embeddings() else head
            layers = next((users.get(name, ()) for name, group in names.items() if path + ROWS in group), [layer])
            require(
                layer in layers,
                f"The model does not call {path}, so its rows cannot train alone. Add it to lora.train.",
            )
        if self.parts.full:
            log.info("Trained in full beside the adapters: %s", ", ".join(sorted(set(map(last_name, self.parts.full)))))

    def weights(
        self, base: Callable[[Sequence[str]], Iterable[tuple[str, Tensor]]], names: Sequence[str]
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields the first values of the named tensors: the base model's from `base`, and then the adapter's."""
        own = [name for name in names if name.endswith(_OWN) or name in self._saved_keys]
        by_base_name = {base_name(name): name for name in names if name not in own}
        for name, value in base(list(by_base_name)) if by_base_name else ():
            yield by_base_name[name], value
            del value  # before the next one is read
        for name in own:
            yield name, self._first_value(name)

    def merged(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Merges one layer's adapters into its weights, and returns those under the base model's names.

        Each sum is taken in fp32, and rounded once.
        """
        plain = {base_name(name): value for name, value in tensors.items() if not name.endswith(_OWN)}
        for path in (name.removesuffix(_A) for name in tensors if name.endswith(_A)):
            layer, weight = self.model.get_submodule(path), plain[f"{path}.weight"]
            change = (tensors[path + _B].float() @ tensors[path + _A].float()).mul_(layer.scaling["default"])
            total = (change.T if layer.fan_in_fan_out else change).add_(weight)
            if self.config.dora:
                total = rescaled(total, tensors[path + MAGNITUDE], layer.fan_in_fan_out)
            plain[f"{path}.weight"] = total.to(weight.dtype)
        for name in (name for name in tensors if name.endswith(ROWS)):
            table, ids = self._table_of(name)
            plain[table] = plain[table].index_copy(0, torch.tensor(ids), tensors[name])
        return plain | dict(expert_lora.merged_experts(self.model, tensors))

    def write(self, trained: Mapping[str, Tensor], folder: Path) -> None:
        """Writes the adapters and their config into a folder, as `PeftModel.save_pretrained` would."""
        tensors: dict[str, Tensor] = {}
        for name, keys in self._keys().items():
            # What is frozen is written too, as it was stored. peft would draw a missing factor anew.
            dtype = self.model.get_parameter(name).dtype
            value = trained[name] if name in trained else self._first_value(name).to("cpu", dtype).float()
            tensors |= {PREFIX + key: expert_lora.as_peft_stores(name, value).clone() for key in keys}
        save_file(tensors, folder / TENSORS, metadata={"format": "pt"})
        settings = copy.copy(self._config)
        settings.task_type = "SEQ_CLS" if head_names(self.base) else settings.task_type
        settings.modules_to_save = self._whole_modules or None
        settings.trainable_token_indices = self.parts.tokens or None
        tied = token_tables(self.base).keys() - untied_tables(self.base).keys()
        # peft ties its copies only for an output layer with no bias. Otherwise it loads two equal ones.
        if any(path in self.parts.full and self.base.get_submodule(path).bias is None for path in tied):
            settings.ensure_weight_tying = True
        settings.save_pretrained(str(folder))

    @property
    def _whole_modules(self) -> list[str]:
        return self.parts.full + [HEAD] * bool(head_names(self.base))

    def _keys(self) -> dict[str, list[str]]:
        """Returns the adapter's parameters, each with its keys in peft's file. A tied table has two."""
        keys = {name: [key] for name, key in expert_lora.peft_keys(self.model).items()}
        parameters = dict(self.model.named_parameters())
        for name, group in aliases(self.model).items():
            if name.endswith((_A, _B)):
                keys[name] = [name.replace(".default.", ".")]
            elif name.endswith(MAGNITUDE):
                keys[name] = [name.removesuffix(".default.weight")]
            elif name.endswith(ROWS):
                keys[name] = [path + ROWS_KEY for path in self.parts.tokens if path + ROWS in group]
            elif name in parameters and (own := [key for key in group if lies_in(key, self._whole_modules)]):
                keys[name] = own
        return keys

    @cached_property
    def _saved_keys(self) -> dict[str, str]:
        headers = self.saved.headers if self.saved else {}
        return {name: key for name, keys in self._keys().items() for key in keys if key in headers}

    def _table_of(self, rows: str) -> tuple[str, list[int]]:
        """Returns the name of the weight that these rows belong in, and their tokens."""
        table = self.model.get_submodule(rows.removesuffix(ROWS))
        name = next(name for name, weight in self.model.named_parameters() if weight is table.weight)
        return name, table.lora_token_ids.tolist()

    def _first_value(self, name: str) -> Tensor:
        shape, key = self.model.get_parameter(name).shape, self._saved_keys.get(name)
        if name.endswith(ROWS):
            table, ids = self._table_of(name)
            rows = self.read_base(table)[ids].float().cpu()
            if self.saved and key:
                places = [ids.index(token) for token in self.saved.tokens_of(key.removesuffix(ROWS_KEY))]
                rows[places] = self.saved.read(key).float()
            return rows
        if self.saved and key:
            return expert_lora.from_peft(name, self.saved.read(key), shape)
        if name.endswith(MAGNITUDE):
            path = name.removesuffix(MAGNITUDE)
            return row_norms(self.read_base(f"{path}.weight"), self.model.get_submodule(path).fan_in_fan_out)
        if name.endswith((_A, LORA_A)):
            return first_factor(name, shape, self._seed)
        return torch.zeros(shape) if name.endswith(_OWN) else self.read_base(name)

    def _require_fit(self, saved: SavedAdapter) -> None:
        """Refuses a saved adapter unless each of its tensors has a place here, and it has all of the factors."""
        keys, about = self._keys(), f"The adapter in {saved.path}"
        others = saved.headers.keys() - {key for group in keys.values() for key in group}
        require(not others, f"{about} has {min(others, default='')}, for which this job has no place. {MERGE_IT}")
        for name, group in keys.items():
            found = [key for key in group if key in saved.headers]
            require(found or name.endswith(ROWS) or not name.endswith(_OWN), f"{about} lacks {group[0]}")
            wanted = expert_lora.as_peft_stores(name, self.model.get_parameter(name)).shape
            for key in found:
                shape = saved.headers[key].shape
                fits = shape[1:] == wanted[1:] if name.endswith(ROWS) else shape == wanted
                require(fits, f"{about} is for another model: {key} has the shape {list(shape)}, not {list(wanted)}")
            if found and len(group) > 1:
                same = found == group and all(saved.read(key).equal(saved.read(group[0])) for key in group[1:])
                require(same, f"{about} has untied {' and '.join(group)}, which this model ties. {MERGE_IT}")


def base_name(name: str) -> str:
    """Returns the name that a tensor of the adapted model has in the base model."""
    return name.replace(_BASE, ".")


def first_factor(name: str, shape: Sequence[int], seed: int) -> Tensor:
    """Draws an adapter's matrix A as peft does, but seeded by its name. Matrix B starts at zero."""
    generator = torch.Generator().manual_seed(seed_from(seed, name))
    rows = torch.empty(shape).flatten(0, -2)  # those of all experts, if there are several
    return nn.init.kaiming_uniform_(rows, math.sqrt(5), generator=generator).view(*shape)
