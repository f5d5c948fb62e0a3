"""`headrace export`: a Hugging Face folder from a checkpoint, on the CPU and a layer at a time."""

import functools
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from framework.checkpoint.directory import CHECKPOINTS, Checkpoint, is_checkpoint, listed
from framework.checkpoint.export import export, export_adapter
from framework.checkpoint.manifest import MANIFEST, MODEL_FILES, Manifest
from framework.checkpoint.model_files import Contents
from framework.checkpoint.parts import Damaged, Piece
from framework.checkpoint.pieces import BUFFER, WEIGHTS, key_of
from framework.checkpoint.staging import require_free
from framework.distributed.world import World
from framework.errors import HeadraceError, require
from framework.model.config import LoraConfig, ModelConfig
from framework.model.hf.fingerprint import WeightDigests
from framework.model.hf.origin import Origin
from framework.model.hf.source import DTYPES, open_model
from framework.model.hf.tokenizer import pretrained_tokenizer
from framework.model.tensors import named_tensors
from framework.model.tracing.probe import blocks_in, blocks_path, layer_holding
from framework.model.transforms.lora import Adapter

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")


def export_checkpoint(path: Path, folder: Path | None, trust_remote_code: bool = False) -> Path:
    """`path` may also be a run's folder, which stands for its newest checkpoint."""
    found = [path] if (path / MANIFEST).exists() else listed(path) or listed(path / CHECKPOINTS)
    found = [each for each in found if is_checkpoint(each)]
    require(found, f"{path} is neither a checkpoint nor a run that has one")
    try:
        manifest = Manifest.read(found[0])
        manifest.verify_files(found[0])
        require(manifest.layout, f"{found[0]} is from a Python script. Load it into a Trainer, and export it there.")
        run = found[0].absolute().parent
        folder = folder or (run.parent if run.name == CHECKPOINTS else run) / f"model-step-{manifest.progress.step}"
        _export(Checkpoint(found[0], manifest), folder, trust_remote_code)
    except Damaged as error:
        raise HeadraceError(f"{found[0]} is damaged: {error}. Name an earlier checkpoint.") from error
    return folder


def _export(checkpoint: Checkpoint, folder: Path, trusted: bool) -> None:
    source, small = checkpoint.manifest.source, (checkpoint.folder / MODEL_FILES).absolute()
    own = ModelConfig(str(small), "random", trust_remote_code=trusted)
    base, lora = open_model(own, DTYPES[source["precision"]]), LoraConfig(**source["lora"])
    origin = Origin(own, base, Adapter(base, lora, source["path"]) if lora.rank else None, source["seed"], _CPU)
    adapter_folder = Path(f"{folder}-adapter")
    for target in (folder, adapter_folder) if origin.adapter else (folder,):
        require_free(target)
    changed = f"{source['path']} no longer has the same weights: {{name}} has changed. Put the first model back."
    digests = WeightDigests(source.get("digests", {}), changed)
    stored, tokenizer = checkpoint.manifest.names, pretrained_tokenizer(str(small), trusted)
    tensors = {name: like for name, like in named_tensors(origin.model).items() if name in stored or like.is_meta}
    read = functools.partial(_read, checkpoint, tensors)
    files = origin.files  # the checkpoint's own copies, and not the first model's
    origin = _with_first_weights(origin, checkpoint, needed=bool(tensors.keys() - stored))
    blocks, layers = blocks_in(base, blocks_path(base)), defaultdict[int, list[str]](list)
    for name in tensors:
        if (layer := layer_holding(blocks, name)) or name in stored or name in digests.known:
            layers[layer].append(name)

    def read_layer(layer: int) -> dict[str, Tensor]:
        frozen = [name for name in layers[layer] if name not in stored]
        first = digests.of_chain(origin.weights()(frozen)) if frozen else ()
        values = {name: value.to(tensors[name].dtype) for name, value in first}
        return values | read([name for name in layers[layer] if name in stored])

    in_layers = [name for names in layers.values() for name in names if tensors[name].is_meta]
    contents = Contents(
        base, tokenizer, origin.adapter, lambda: digests.of_untrained(origin.untrained(in_layers)), files
    )
    log.info("Exporting %s", checkpoint.folder)
    export(World(_CPU), contents, sorted(layers), read_layer, folder)
    log.info("The model is in %s", folder)
    if origin.adapter:
        trained = read([name for name in tensors if name in stored and tensors[name].requires_grad])
        export_adapter(World(_CPU), origin.adapter, tokenizer, trained, adapter_folder)
        log.info("The adapter is in %s", adapter_folder)


def _with_first_weights(origin: Origin, checkpoint: Checkpoint, needed: bool) -> Origin:
    """A checkpoint leaves out the pretrained weights that training does not change."""
    source = checkpoint.manifest.source
    if source["weights"] is None:
        return origin
    pretrained = replace(origin, config=replace(origin.config, path=source["path"], init="pretrained"))
    try:
        require(pretrained.fingerprint() == source["weights"], f"{source['path']} no longer has the same weights")
        pretrained.weights()
    except HeadraceError as error:
        require(not needed, f"The weights that were not trained must come from the first model. {error}")
        log.warning("Tensors that transformers does not load, if the first model had any, are left out. %s", error)
        return origin
    return pretrained


def _read(checkpoint: Checkpoint, tensors: dict[str, Tensor], names: Sequence[str]) -> dict[str, Tensor]:
    values = {name: torch.empty(tensors[name].shape, dtype=tensors[name].dtype) for name in names}
    pieces = {key_of(name, WEIGHTS if tensors[name].is_meta else BUFFER): Piece(0, values[name]) for name in names}
    checkpoint.manifest.fill(checkpoint.folder, pieces)
    return values
