"""Saves and loads a `Trainer`'s checkpoints. They have the command line's format, and hold frozen weights too."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from framework.checkpoint.card import ModelCard
from framework.checkpoint.directory import (
    CHECKPOINTS,
    Checkpoint,
    CheckpointDirectory,
    in_order_of_loading,
    last_saved_first,
    number_of,
    readable,
)
from framework.checkpoint.finite import diverged_parameter
from framework.checkpoint.manifest import MANIFEST, Manifest, Progress
from framework.checkpoint.model_files import Contents, try_model_files, write_model_files
from framework.checkpoint.parts import Damaged, Piece
from framework.checkpoint.pieces import WEIGHTS, key_of
from framework.engine.engine import Engine
from framework.errors import HeadraceError, require, warn_once
from framework.model.hf.source import library_class
from framework.trainer.borrowing.borrowed_model import BorrowedModel

log = logging.getLogger(__name__)

_Described = dict[str, dict[str, Any]]  # for each parameter and key of its state, a plain value or a tensor's form


def save(engine: Engine, folder: Path, borrowed: BorrowedModel, card: ModelCard) -> Path:
    """Adds a checkpoint to the folder. The card is for `headrace export`."""
    world, model = engine.world, borrowed.model
    pieces, counts = engine.state_to_save(frozen=True)
    with world.together():
        earlier = last_saved_first(readable(folder / CHECKPOINTS)[0])
        same_run = not earlier or earlier[0].manifest.source.get("run") == engine.lineage
        require(same_run, f"{folder} holds another run's checkpoints. Load them first, or give another folder.")
        states = _unfused_states(engine)
        own = {name: {key: _described(key, value) for key, value in state.items()} for name, state in states.items()}
    described = {name: state for theirs in world.gather(own) for name, state in theirs.items()}
    number = world.gather(number_of(earlier[0]) + 1 if earlier else 1)[0]
    source = {"run": engine.lineage, "save": number, "seed": engine.settings.seed, "optimizer": described}
    source |= engine.source_to_save()
    diverged = diverged_parameter(world, engine.chain, pieces)
    pieces |= _pieces(states)
    contents = None if borrowed.packings else _exportable(model)
    if contents:
        source |= {"model_class": library_class(model), "card": asdict(card)}
    if contents and world.rank == 0:
        unreached = borrowed.outside(engine.chain.parameters)
        pieces |= {key_of(name, WEIGHTS): Piece(0, weight.contiguous()) for name, weight in unreached.items()}

    def write_files(path: Path) -> None:
        if contents:
            write_model_files(contents, path)

    progress = Progress(engine.steps, non_finite=1 if diverged else 0)
    describe = functools.partial(Manifest, progress, _identity(engine, borrowed), source, {}, counts)
    path = CheckpointDirectory(world, folder).add(engine.steps, pieces, write_files, describe).folder
    if diverged and world.rank == 0:
        warn_once(f"{diverged} is not finite, so load({str(folder)!r}) will prefer an earlier save that is.")
    return path


def load(engine: Engine, folder: Path, borrowed: BorrowedModel) -> None:
    """Loads a checkpoint, or a folder's last save. If that is damaged, it warns and tries the one before."""
    world, paths = engine.world, [folder]
    with world.together():
        if world.rank == 0 and not (folder / MANIFEST).exists():
            paths = in_order_of_loading(folder / CHECKPOINTS)
    paths = world.gather(paths)[0]
    require(paths, f"{folder} holds no checkpoint")
    faults = []
    for path in paths:
        try:
            _load(engine, path, borrowed)
        except Damaged as error:
            faults.append(f"{path} is damaged: {error}")
            continue
        for fault in faults if world.rank == 0 else ():
            log.warning("%s. Going on from %s.", fault, path)
        return
    raise HeadraceError(f"{'; '.join(faults)}. The Trainer may now hold a part of that, so load another or start anew.")


def _exportable(model: nn.Module) -> Contents | None:
    """Returns what `headrace export` needs of a transformers model, or None for any other."""
    if not isinstance(model, PreTrainedModel):
        return None
    try:
        try_model_files(contents := Contents(model))
    except HeadraceError as error:
        # A config that cannot be written must not cost the save.
        warn_once(f"Checkpoints lack the model's config, so `headrace export` will refuse them. {error}")
        return None
    return contents


def _load(engine: Engine, path: Path, borrowed: BorrowedModel) -> None:
    manifest = _first_ranks_manifest(engine, path)
    require(not manifest.layout, f"{path} is from the command line. Resume it there, or `headrace export` it.")
    then, now = manifest.job, _identity(engine, borrowed)
    for name in sorted(then.keys() | now.keys()):
        was, is_now = (each.get(name, "absent") for each in (then, now))
        require(was == is_now, f"{path} is of another model or optimizer: {name} was {was}, and is {is_now}")
    described: _Described = manifest.source["optimizer"]
    states = {name: {key: _made(v) for key, v in described[name].items()} for name in _unfused_states(engine)}
    engine.load(Checkpoint(path, manifest), frozen=True, more=_pieces(states))
    for name, state in _unfused_states(engine).items():
        state.clear()
        state |= states[name]
    engine.go_on_as(manifest.source["run"], manifest.source["seed"])


def _first_ranks_manifest(engine: Engine, path: Path) -> Manifest:
    found: Manifest | HeadraceError | None = None
    try:
        found = Manifest.read(path) if engine.world.rank == 0 else None
    except HeadraceError as error:
        found = error
    found = engine.world.gather(found)[0]
    if isinstance(found, Manifest):
        return found
    assert found is not None
    raise found


def _identity(engine: Engine, borrowed: BorrowedModel) -> dict[str, str]:
    """Describes each parameter and its optimizer, which must be the same when a checkpoint is loaded."""
    assert engine.given is not None
    unfused = engine.given.unfused

    def told(name: str, weight: Tensor) -> str:
        if name in borrowed.packings:
            return f"{borrowed.packings[name]}, frozen"
        rule = type(unfused[name]).__name__ if name in unfused else "fused AdamW"
        return f"{list(weight.shape)} {_name_of(weight.dtype)}, {rule if weight.requires_grad else 'frozen'}"

    return {name: told(name, weight) for name, weight in engine.chain.parameters.items()}


def _unfused_states(engine: Engine) -> dict[str, dict[str, Any]]:
    """Returns the state that the user's own optimizers keep on this rank, by parameter."""
    assert engine.given is not None and engine.unfused is not None
    return {name: engine.given.state_of(name) for name in engine.unfused.owned}


def _pieces(states: Mapping[str, Mapping[str, Any]]) -> dict[str, Piece]:
    return {
        key_of(name, f"state.{key}"): Piece(0, value.contiguous())
        for name, state in states.items()
        for key, value in state.items()
        if isinstance(value, Tensor)
    }


def _described(key: str, value: Any) -> Any:
    """Returns a value of an optimizer's state as the manifest holds it: itself, or a tensor's shape and dtype."""
    if isinstance(value, Tensor):
        return {"shape": list(value.shape), "dtype": _name_of(value.dtype)}
    plain = isinstance(value, int | float | str | None)
    require(plain, f"The optimizer keeps a {type(value).__name__} as {key!r}, but only tensors and numbers are saved")
    return value


def _made(described: Any) -> Any:
    """Undoes `_described`. A tensor is left empty, for loading to fill."""
    if isinstance(described, dict):
        return torch.empty(described["shape"], dtype=getattr(torch, described["dtype"]))
    return described


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
