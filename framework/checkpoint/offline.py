"""Exports a checkpoint as a Hugging Face folder, on the CPU and a layer at a time. This is `headrace export`."""

import contextlib
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.checkpoint.card import ModelCard
from framework.checkpoint.directory import CHECKPOINTS, Checkpoint, in_order_of_loading, is_checkpoint, listed
from framework.checkpoint.export import export, export_adapter
from framework.checkpoint.manifest import HAS_IMAGES, MANIFEST, MODEL_FILES, Manifest
from framework.checkpoint.model_files import Contents
from framework.checkpoint.parts import Damaged, Piece
from framework.checkpoint.pieces import BUFFER, WEIGHTS, key_of
from framework.checkpoint.staging import require_free
from framework.distributed.world import World
from framework.errors import HeadraceError, require
from framework.model.config import LoraConfig, ModelConfig
from framework.model.encodings.encoding import Encoding
from framework.model.hf.conversion import stored_together
from framework.model.hf.fingerprint import WeightDigests
from framework.model.hf.origin import Origin
from framework.model.hf.source import DTYPES, open_as, open_model, saved_labels
from framework.model.hf.vocabulary.added_tokens import AddedTokens
from framework.model.hf.vocabulary.tokenizer import pretrained_tokenizer
from framework.model.tensors import named_tensors
from framework.model.tracing.probe import blocks_in, blocks_path, layer_holding
from framework.model.transforms.adapters.parts import AdaptedParts
from framework.model.transforms.adapters.saved import SavedAdapter
from framework.model.transforms.adapters.token_rows import ROWS
from framework.model.transforms.freezing import freeze
from framework.model.transforms.lora import Adapter

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


def export_checkpoint(path: Path, folder: Path | None, trust_remote_code: bool = False) -> Path:
    """Exports a checkpoint, or a run's newest, and returns the folder that it wrote."""
    chosen = path if (path / MANIFEST).exists() else _newest_in(path)
    try:
        manifest = Manifest.read(chosen)
        manifest.verify_files(chosen)
        parent = chosen.absolute().parent
        run = parent.parent if parent.name == CHECKPOINTS else parent
        folder = folder or run / f"model-step-{manifest.progress.step}"
        # Only a job's manifest has a layout.
        write = _export_of_job if manifest.layout else _export_of_trainer
        write(Checkpoint(chosen, manifest), folder, trust_remote_code)
    except Damaged as error:
        raise HeadraceError(f"{chosen} is damaged: {error}. Name an earlier checkpoint.") from error
    return folder


def _newest_in(run: Path) -> Path:
    """Returns a run's checkpoint of the latest step, or for a `Trainer` the one that `load` would take."""
    folder = run if listed(run) else run / CHECKPOINTS
    found = list(filter(is_checkpoint, listed(folder)))
    require(found, f"{run} is neither a checkpoint nor a run that has one")
    with contextlib.suppress(Damaged):  # the caller reads it again, and reports that
        if not Manifest.read(found[0]).layout:
            return in_order_of_loading(folder)[0]
    return found[0]


def _export_of_trainer(checkpoint: Checkpoint, folder: Path, trusted: bool) -> None:
    """Exports a `Trainer`'s checkpoint. It holds every weight, so nothing else is read."""
    manifest, small = checkpoint.manifest, (checkpoint.folder / MODEL_FILES).absolute()
    remedy = "Load it into a Trainer, and export it there."
    require(manifest.files, f"{checkpoint.folder} is from a Python script, and has no transformers config. {remedy}")
    require_free(folder)
    if class_name := manifest.source["model_class"]:
        model = open_as(class_name, small)
    else:
        model = open_model(ModelConfig(str(small), "random", trust_remote_code=trusted), torch.float32)

    keys: dict[str, str] = {}
    sizes: Counter[str] = Counter()
    dtypes: dict[str, torch.dtype] = {}
    for key, stored in (entry for part in manifest.parts.values() for entry in part.tensors.items()):
        name, _, field = key.rpartition("/")
        if field in (WEIGHTS, BUFFER):
            keys[name], dtypes[name] = key, stored.torch_dtype
            sizes[name] += stored.elements
    persistent = model.state_dict().keys()
    built = {name: tensor for name, tensor in named_tensors(model).items() if name in persistent}
    for name in sorted(built.keys() | keys.keys()):
        same = name in built and sizes[name] == built[name].numel()
        require(same, f"The saved model differs in {name} from the one that its config describes. {remedy}")

    groups = stored_together(built)

    def read_group(number: int) -> dict[str, Tensor]:
        values = {name: torch.empty(built[name].shape, dtype=dtypes[name]) for name in groups[number]}
        manifest.fill(checkpoint.folder, {keys[name]: Piece(0, value) for name, value in values.items()})
        return values

    log.info("Exporting %s", checkpoint.folder)
    export(World(_CPU), Contents(model, card=ModelCard.of_checkpoint(manifest)), range(len(groups)), read_group, folder)
    log.info("The model is in %s", folder)


def _export_of_job(checkpoint: Checkpoint, folder: Path, trusted: bool) -> None:
    """Exports a job's checkpoint, and its adapter if it has one. Frozen weights come from the first model."""
    source, small = checkpoint.manifest.source, (checkpoint.folder / MODEL_FILES).absolute()
    own = ModelConfig(str(small), "random", trust_remote_code=trusted, quantize=source.get("quantize"))
    base = open_model(own, DTYPES[source["precision"]], saved_labels(small))
    frozen_parts = checkpoint.manifest.job["train.freeze"]
    tokens = AddedTokens(**source.get("tokens", {}))
    origin = Origin(own, base, _adapter_of(base, source, frozen_parts), source["seed"], _CPU, tokens)
    freeze(origin.model, frozen_parts)  # which decides what was packed
    adapter_folder = Path(f"{folder}-adapter")
    for target in (folder, adapter_folder) if origin.adapter else (folder,):
        require_free(target)
    changed = f"{source['path']} no longer has the same weights: {{name}} has changed. Put the first model back."
    digests = WeightDigests(source.get("digests", {}), changed)
    stored = checkpoint.manifest.names
    tokenizer = pretrained_tokenizer(str(small), trusted)
    tensors = {name: like for name, like in named_tensors(origin.model).items() if name in stored or like.is_meta}
    files = origin.files  # the checkpoint's own copies, and not the first model's
    origin = _with_first_weights(origin, checkpoint, needed=bool(tensors.keys() - stored))
    encodings = origin.encodings
    blocks = blocks_in(base, blocks_path(base))
    layers: dict[int, list[str]] = defaultdict(list)
    for name in tensors:
        layer = layer_holding(blocks, name)
        if layer or name in stored or name in digests.known or name.endswith(ROWS):
            layers[layer].append(name)

    def read(names: Sequence[str]) -> dict[str, Tensor]:
        return _read(checkpoint, tensors, encodings, names)

    def as_trained_with(name: str, value: Tensor) -> Tensor:
        dtype = tensors[name].dtype
        return encodings[name].decoded(value, dtype) if name in encodings else value.to(dtype)

    def read_layer(layer: int) -> dict[str, Tensor]:
        frozen = [name for name in layers[layer] if name not in stored]
        first = digests.of_chain(origin.weights()(frozen)) if frozen else ()
        saved = read([name for name in layers[layer] if name in stored]).items()
        return {name: as_trained_with(name, value) for name, value in itertools.chain(first, saved)}

    in_layers = [name for names in layers.values() for name in names if tensors[name].is_meta]
    contents = Contents(
        base, tokenizer, origin.adapter, lambda: digests.of_untrained(origin.untrained(in_layers)), files
    )
    log.info("Exporting %s", checkpoint.folder)
    contents = replace(contents, card=ModelCard.of_checkpoint(checkpoint.manifest))
    export(World(_CPU), contents, sorted(layers), read_layer, folder)
    log.info("The model is in %s", folder)
    if origin.adapter:
        trained = read([name for name in tensors if name in stored and tensors[name].requires_grad])
        processor = files if checkpoint.manifest.job.get(HAS_IMAGES) else ()
        export_adapter(World(_CPU), origin.adapter, tokenizer, trained, adapter_folder, contents.card, processor)
        log.info("The adapter is in %s", adapter_folder)


def _adapter_of(base: Any, source: Mapping[str, Any], frozen_parts: Sequence[str]) -> Adapter | None:
    """Builds the run's adapter. One that it went on from is read only if a part of that may not have trained."""
    lora = LoraConfig(**source["lora"])
    if not lora.rank:
        return None
    parts = AdaptedParts(**source["adapted"]) if "adapted" in source else None
    saved = None
    if frozen_parts and (first := source.get("first_adapter")):
        saved = SavedAdapter.open(first["path"])
        require(saved.digest == first["digest"], f"The adapter in {saved.path} has changed. Put the first one back.")
    return Adapter(base, lora, source["path"], source["seed"], parts, saved, source.get("revision"))


def _with_first_weights(origin: Origin, checkpoint: Checkpoint, needed: bool) -> Origin:
    """Points the origin at the pretrained model that the run began with, if that is unchanged.

    A checkpoint leaves out the pretrained weights that training does not change.
    """
    source = checkpoint.manifest.source
    if source["weights"] is None:
        return origin
    try:
        pretrained = origin.reading(source["path"], source.get("is_quantized", False), source.get("revision"))
        require(pretrained.fingerprint() == source["weights"], f"{source['path']} no longer has the same weights")
        pretrained.weights()
    except HeadraceError as error:
        require(not needed, f"The weights that were not trained must come from the first model. {error}")
        log.warning("Tensors that transformers does not load, if the first model had any, are left out. %s", error)
        return origin
    return pretrained


def _read(
    checkpoint: Checkpoint, tensors: Mapping[str, Tensor], encodings: Mapping[str, Encoding], names: Sequence[str]
) -> dict[str, Tensor]:
    """Reads tensors as the checkpoint has them: shaped like those in `tensors`, or as bytes if they are packed."""

    def blank(name: str) -> Tensor:
        if name in encodings:
            return torch.empty(encodings[name].nbytes, dtype=torch.uint8)
        return torch.empty(tensors[name].shape, dtype=tensors[name].dtype)

    values = {name: blank(name) for name in names}
    pieces = {key_of(name, WEIGHTS if tensors[name].is_meta else BUFFER): Piece(0, values[name]) for name in names}
    checkpoint.manifest.fill(checkpoint.folder, pieces)
    return values
