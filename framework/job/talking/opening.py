"""Finds the model or the adapter that `headrace chat` is given, and loads it into an engine that only runs forward."""

import contextlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from framework.checkpoint.directory import CHECKPOINTS, listed
from framework.checkpoint.manifest import MANIFEST
from framework.distributed.world import World
from framework.engine.engine import Engine
from framework.engine.forward.forward_only import forward_only
from framework.engine.forward.generation import MOST_AT_ONCE, Generator, LastLogits
from framework.errors import HeadraceError, first_line, require, warn_once
from framework.job.base_model import open_base
from framework.job.config import Config
from framework.job.precision import choose_precision, lacks_bf16
from framework.job.run_folder.folder import ADAPTER, MODEL, RunRecord
from framework.job.talking.prompts import Prompter
from framework.model.batch import Limits
from framework.model.hf.classifier import names_classifier
from framework.model.hf.heads import refuse_other_head
from framework.model.hf.origin import Weights
from framework.model.hf.source import DTYPES, find_file, position_limit
from framework.model.tokens import TokenChain
from framework.model.transforms.adapters.saved import SETTINGS, SavedAdapter
from framework.model.transforms.isolation import require_causal
from framework.model.transforms.kernels import chain_with_kernels
from framework.plan.generating import for_generation
from framework.plan.plugins.plugin import Plugin
from framework.plan.policies import SwapConfig
from framework.profiling.settings import Settings
from framework.sizes import format_size

log = logging.getLogger(__name__)

_SCORES = "which gives scores and no text"


@dataclass(frozen=True)
class ChatModel:
    """A model that is ready to load, with all that turns text into its tokens and back."""

    chain: TokenChain
    weights: Weights
    prompter: Prompter
    generator: Generator
    settings: Settings

    @staticmethod
    def open(name: str, config: Config, world: World, base_path: str | None = None) -> "ChatModel":
        """Opens a run's folder, an export or a hub repository, and reads no weights yet.

        `base_path` is where an adapter's base model is, if it has moved.
        """
        export = export_in(name)
        is_adapter = find_file(export, SETTINGS, config.model.revision) is not None
        if is_adapter:
            config = _with_adapter(export, base_path, config)
        else:
            require(not base_path, f"model.path names an adapter's base, but {export} is a whole model")
            config = replace(config, model=replace(config.model, path=export))
        precision = choose_precision(config, world.device.type == "cuda", lacks_bf16(world.device))
        require(
            precision != "fp8", "train.precision=fp8 is for training. To take less memory, give model.quantize=fp8."
        )
        base = open_base(config, DTYPES[precision])
        require(not names_classifier(base.model.config.architectures), f"{export} has a score head, {_SCORES}")
        refuse_other_head(base.model)
        tokenizer = base.tokenizer.for_export()
        require(tokenizer is not None, f"{export} has no tokenizer. Give model.tokenizer.")
        if is_adapter:
            _take_stop_tokens(export, base.model)
        else:
            base.model.requires_grad_(False)  # or model.quantize would leave the weights as they are
        origin = base.origin(world.device)
        if is_adapter and (began := _record_of(export).get("model.path")) and began != origin.fingerprint():
            warn_once(f"{config.model.path} has other weights than those that the adapter was trained on.")

        chain = (chain_with_kernels if config.model.kernels else TokenChain)(origin.model, world.device, False)
        require_causal(chain)
        chain.pack(origin.encodings)
        limits = Limits(1, 1, min(MOST_AT_ONCE, position_limit(base.model) or MOST_AT_ONCE))
        prompter = Prompter(base.model, tokenizer, as_chat=bool(tokenizer.chat_template))
        settings = Settings(limits, swap=config.swap)
        return ChatModel(chain, origin.weights(), prompter, Generator(chain, limits.length), settings)

    @contextlib.contextmanager
    def loaded(self, world: World) -> Iterator[Engine]:
        """Loads the weights, and keeps as many on the GPU as fit its budget."""
        asked = self.settings.swap
        swap = SwapConfig("chat", asked.gpu_memory, asked.host_memory, Plugin(for_generation), asked.disk)
        if world.device.type == "cpu" and not (asked.gpu_memory or asked.disk):
            swap = replace(asked, name="resident")
        finder = LastLogits([self.settings.limits.length])
        with forward_only(self.chain, self.weights, finder, world, self.settings, swap=swap) as engine:
            log.info("%s", _placement_of(engine))
            yield engine


def export_in(name: str) -> str:
    """Returns a run's model, or else its adapter. Any other folder, or a hub name, is returned as it is."""
    run = Path(os.path.expanduser(name))
    if not run.is_dir():
        return str(run) if name.startswith("~") else name
    require(
        not (run / MANIFEST).exists(),
        f"{run} is a checkpoint. Write its model with `headrace export {run} FOLDER`, and talk to that folder.",
    )
    if (run / "config.json").exists() or (run / SETTINGS).exists():
        return str(run)
    record = RunRecord.read(run)
    recorded = [entry["folder"] for kind in (MODEL, ADAPTER) if record and (entry := (record.exports or {}).get(kind))]
    for folder in (*recorded, MODEL, ADAPTER):
        if (run / folder).is_dir():
            return str(run / folder)
    require(
        not listed(run / CHECKPOINTS),
        f"{run} has no {MODEL}/ or {ADAPTER}/, which a run writes when it ends. `headrace export {run} FOLDER` writes "
        "the model of its newest checkpoint, and `headrace chat FOLDER` talks to that.",
    )
    require(not record, f"{run} has no {MODEL}/ or {ADAPTER}/ yet, and no checkpoint for `headrace export` either")
    raise HeadraceError(f"{run} is not a run, a model or an adapter: it has no run.json, config.json or {SETTINGS}")


def _with_adapter(path: str, base_path: str | None, config: Config) -> Config:
    """Returns the config of the adapter's base, as it was in training, with the adapter on top."""
    settings, began, given = SavedAdapter.open(path).settings, _record_of(path), config.model
    require(settings.get("task_type") != "SEQ_CLS", f"{path} has a score head, {_SCORES}")
    base = base_path or settings.get("base_model_name_or_path")
    require(isinstance(base, str) and base, f"{path} does not name its base model. Give model.path.")
    require(
        not os.path.isabs(str(base)) or os.path.isdir(str(base)),
        f"The adapter in {path} needs its base model, but there is no folder {base}. Give its place as model.path.",
    )
    model = replace(
        given,
        path=base,
        revision=given.revision or (None if base_path else settings.get("revision")),
        quantize=given.quantize or began.get("model.quantize"),
        config=began.get("model.config", {}),
    )
    return replace(config, model=model, lora=replace(config.lora, adapter=path))


def _record_of(export: str) -> dict[str, Any]:
    """Returns the identity of the run whose folder holds this export, which is empty if none does."""
    record = RunRecord.read(Path(export).absolute().parent) if os.path.isdir(export) else None
    return record.job if record else {}


def _take_stop_tokens(adapter: str, model: Any) -> None:
    """Gives the base model the adapter's generation config, which has the stop tokens that the run has learned."""
    if file := find_file(adapter, "generation_config.json"):
        try:
            model.generation_config = transformers.GenerationConfig.from_pretrained(file.parent)
        except (OSError, ValueError, TypeError) as error:
            raise HeadraceError(f"Cannot read {file}: {first_line(error)}") from error


def _placement_of(engine: Engine) -> str:
    bundles, placement = engine.planned.planner.profile.bundles, engine.plan.evaluation.placement
    streamed = set(range(len(bundles))) - placement.resident - placement.direct
    sizes = [sum(bundles[bundle].weight_bytes for bundle in group) for group in (placement.resident, streamed)]
    staying = f"{format_size(sizes[0])} of weights stay on the {'GPU' if engine.world.device.type == 'cuda' else 'CPU'}"
    if not streamed:
        return staying
    from_disk = f", {format_size(engine.planned.disk_bytes(0))} of it from the disk" if placement.on_disk else ""
    return f"{staying}, and {format_size(sizes[1])} are streamed for each token{from_disk}"
