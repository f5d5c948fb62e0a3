"""Implements `Trainer.export`: a transformers model, a peft model's adapter, or that model with the adapter merged."""

import copy
import functools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from framework.checkpoint.card import ModelCard
from framework.checkpoint.export import Stager, export, export_at_once
from framework.checkpoint.model_files import Contents
from framework.checkpoint.replacing import ListedStaging
from framework.errors import require
from framework.model.hf.conversion import as_stored, stored_together
from framework.model.hf.vocabulary.tokenizer_files import write_tokenizer
from framework.model.tensors import named_tensors
from framework.trainer.adapters import PeftAdapter, has_adapters, merged
from framework.trainer.setup import Setup

_MOST_GROUPS = 8  # of an optimizer, on a card


def export_model(setup: Setup, folder: Path, merge: bool, overwrite: bool, tokenizer: Any) -> None:
    """Writes the export that suits the model. Every rank calls this, while the model is driven."""
    model, world = setup.borrowed.model, setup.engine.world
    stager = functools.partial(ListedStaging, overwrite=overwrite)
    with world.together():
        adapter = PeftAdapter(model) if has_adapters(model) else None
        require(adapter or not merge, "merge=True is for a peft model, and this one has no adapter.")
        require(
            not setup.borrowed.packings or (adapter and not merge),
            "A 4-bit model is not exported, but only its adapter. For the rest, call its save_pretrained inside "
            "`with trainer.weights():`.",
        )
        require(
            adapter or isinstance(model, PreTrainedModel),
            "Only a transformers model or a peft model is exported. For any other, use `state_dict` or `close`.",
        )
        is_tokenizer = tokenizer is None or hasattr(getattr(tokenizer, "tokenizer", tokenizer), "added_tokens_decoder")
        require(is_tokenizer, f"tokenizer is a {type(tokenizer).__name__}, and not a transformers tokenizer.")
    card = card_of(setup, adapter)
    if adapter is None:
        contents = Contents(model, tokenizer, untrained=functools.partial(_unreached, setup), card=card)
        setup.engine.export(folder, contents, stager)
        return
    with setup.access.unrefused():  # peft asks modules for their state dicts' keys
        if merge:
            _MergedModel(setup, adapter).export(Contents(adapter.base, tokenizer, card=card), folder, stager)
        else:
            _export_adapter(setup, adapter, Contents(adapter.base, tokenizer, card=card), folder, stager)


def card_of(setup: Setup, adapter: PeftAdapter | None = None) -> ModelCard:
    """Makes a card of what a Trainer knows: the base, its arguments, the optimizers as they are now, and the steps."""
    engine, options = setup.engine, setup.options
    assert engine.given is not None
    objective = options.objective and {"name": type(options.objective).__name__, **vars(options.objective)}
    settings = {
        "lora": adapter and adapter.settings,
        "optimizers": [_described(optimizer) for optimizer in engine.given.optimizers],
        "objective": objective,
        "loss": getattr(options.loss, "__name__", options.loss),
        "clip_norm": options.clip_norm,
        "precision": options.precision,
    }
    base = adapter.base_path if adapter else getattr(setup.borrowed.model, "name_or_path", None)
    return ModelCard.of(base, settings).with_results(step=engine.steps)


def _described(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Returns an optimizer's name, and the settings of its first few groups that differ."""
    groups: list[dict[str, Any]] = []
    for group in optimizer.param_groups:
        given = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        given = {key: value.tolist() if isinstance(value, Tensor) else value for key, value in given.items()}
        given = {key: value for key, value in given.items() if value is not False}
        if given not in groups and len(groups) < _MOST_GROUPS:
            groups.append(given)
    return {"name": type(optimizer).__name__, "groups": groups}


def _unreached(setup: Setup) -> Iterator[tuple[str, Tensor]]:
    """Yields the parameters outside the chain under their stored names."""
    chain = setup.engine.chain
    others = setup.borrowed.outside(chain.parameters)
    yield from as_stored(chain.model, others).items() if others else ()


class _Values:
    """Reads the model's tensors by any of their names. Every rank reads the same ones, in the same order."""

    def __init__(self, setup: Setup) -> None:
        self._engine, self._borrowed = setup.engine, setup.borrowed
        self.first_name = {alias: name for name, group in setup.borrowed.aliases.items() for alias in group}
        self._buffers = dict(setup.engine.whole_buffers())

    def __getitem__(self, alias: str) -> Tensor:
        """Returns a copy on the CPU. A trained weight is in fp32."""
        name = self.first_name[alias]
        if name in self._engine.chain.parameters:
            return self._engine.whole_weight(name)
        own = self._buffers[name] if name in self._buffers else self._borrowed.parameters[name].detach()
        return own.to("cpu", memory_format=torch.contiguous_format, copy=True)


def _export_adapter(setup: Setup, adapter: PeftAdapter, contents: Contents, folder: Path, stager: Stager) -> None:
    """Writes a peft folder. It refuses one that would lack something that training has changed."""
    engine, values, model = setup.engine, _Values(setup), setup.borrowed.model
    stored: dict[str, str] = {}
    with engine.world.together():
        if engine.world.rank == 0:  # peft may ask the hub whether the vocabulary has grown
            stored = adapter.stored_names([name for name in setup.borrowed.stored if name in values.first_name])
            is_its_base = adapter.base_path and Path(adapter.base_path).resolve() == folder.resolve()
            require(not is_its_base, f"{folder} holds the adapter's base, and is not overwritten.")
    stored = engine.world.gather(stored)[0]
    trained = [name for name, weight in engine.chain.parameters.items() if weight.requires_grad]
    buffers = setup.opened.splitting.changing_buffers()
    changing = [name for name in buffers if model.get_submodule(name.rpartition(".")[0]).training]
    held = {values.first_name[name] for name in stored.values()}
    lost = [name for name in (*trained, *changing) if name not in held and ".original_module." not in name]
    with engine.world.together():
        require(
            not lost,
            f"Training changes {''.join(lost[:1])}, which the adapter does not hold. Give merge=True, or build the "
            "adapter with that module in modules_to_save.",
        )
    tensors = {key: values[name] for key, name in stored.items()}

    def write(partial: Path) -> None:
        adapter.write(tensors, partial)
        if contents.tokenizer is not None:
            write_tokenizer(contents.tokenizer, partial)
        contents.card.write(partial, adapter.base, is_adapter=True)

    export_at_once(engine.world, tensors, write, folder, stager)


class _MergedModel:
    """The base's tensors with the adapter merged in. They are read a few at a time, under the base's names."""

    def __init__(self, setup: Setup, adapter: PeftAdapter) -> None:
        self._world, self._base, self._prefix = setup.engine.world, adapter.base, adapter.prefix
        self._values = _Values(setup)
        with self._world.together():
            self._wrapped = adapter.wrapped_modules()
        self._tensors = named_tensors(self._base, tied_too=True)
        stored = {name.removeprefix(self._prefix) for name in setup.borrowed.stored}
        inside = {f"{path}.{name}" for path, module in self._wrapped.items() for name in named_tensors(module, True)}
        self._plain = [name for name in self._tensors if name in stored and name not in inside]

    def export(self, contents: Contents, folder: Path, stager: Stager) -> None:
        """Writes a Hugging Face folder, with a file for each block."""
        # A wrapped module goes by the name of its weight.
        names = [*self._plain, *(f"{path}.weight" for path in self._wrapped)]
        copies, untied = self._ties(names)
        groups = stored_together(name for name in names if name not in copies)
        if untied:
            contents = replace(contents, model=_untied(self._base))

        def read_group(number: int) -> dict[str, Tensor]:
            return {key: value for name in groups[number] for key, value in self._read(name).items()}

        export(self._world, contents, range(len(groups)), read_group, folder, stager)

    def _read(self, name: str) -> dict[str, Tensor]:
        """Returns one tensor, or all those of the wrapped module that it is the weight of."""
        path = name.removesuffix(".weight")
        if path not in self._wrapped:
            return {name: self._values[self._prefix + name].to(self._tensors[name].dtype)}
        module = self._wrapped[path]
        values = {key: self._values[f"{self._prefix}{path}.{key}"] for key in named_tensors(module, tied_too=True)}
        with self._world.together():
            return {f"{path}.{key}": value for key, value in merged(module, values).items()}

    def _ties(self, names: list[str]) -> tuple[set[str], bool]:
        """Returns the names that only repeat a tied tensor, and whether the adapter has untied the embeddings."""
        by_tensor = defaultdict(list)
        for name in self._plain:
            by_tensor[id(self._tensors[name])].append(name)
        copies = {name for group in by_tensor.values() for name in group[1:]}
        ends = self._base.get_input_embeddings(), self._base.get_output_embeddings()
        paths = {module: path for path, module in self._base.named_modules()}
        pair = [f"{paths.get(module)}.weight" for module in ends]
        is_tied = getattr(self._base.config, "tie_word_embeddings", False) and set(pair) <= set(names)
        if not is_tied or set(pair) <= set(self._plain):
            return copies, False
        first, last = (self._read(name) for name in pair)
        if len(last) == 1 and torch.equal(first[pair[0]], last[pair[1]]):
            return copies | {pair[1]}, False
        return copies, True


def _untied(model: Any) -> Any:
    """Returns a shallow copy of the model, whose config says that its embeddings are not tied."""
    twin = copy.copy(model)
    twin.config = copy.deepcopy(model.config)
    for config in (twin.config, twin.config.get_text_config()):
        config.tie_word_embeddings = False
    return twin
