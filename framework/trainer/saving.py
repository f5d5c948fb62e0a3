"""A `Trainer`'s checkpoints. They have the command line's format, and hold frozen weights too."""

import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.checkpoint.directory import CHECKPOINTS, Checkpoint, CheckpointDirectory, is_checkpoint, readable
from framework.checkpoint.finite import diverged_parameter
from framework.checkpoint.manifest import MANIFEST, Manifest, Progress
from framework.checkpoint.parts import Damaged, Piece
from framework.checkpoint.pieces import key_of
from framework.engine.engine import Engine
from framework.errors import HeadraceError, require, warn_once

log = logging.getLogger(__name__)

_Described = dict[str, dict[str, Any]]  # for each parameter and key of its state, a plain value or a tensor's form


def save(engine: Engine, folder: Path) -> Path:
    world, (pieces, counts) = engine.world, engine.state_to_save(frozen=True)
    with world.together():
        earlier = _last_saved_first(readable(folder / CHECKPOINTS)[0])
        same_run = not earlier or earlier[0].manifest.source.get("run") == engine.lineage
        require(same_run, f"{folder} holds another run's checkpoints. Load them first, or give another folder.")
        states = _unfused_states(engine)
        own = {name: {key: _described(key, value) for key, value in state.items()} for name, state in states.items()}
    described = {name: state for theirs in world.gather(own) for name, state in theirs.items()}
    number = world.gather(_number_of(earlier[0]) + 1 if earlier else 1)[0]
    source = {"run": engine.lineage, "save": number, "seed": engine.settings.seed, "optimizer": described}
    diverged = diverged_parameter(world, engine.chain, pieces)
    progress = Progress(engine.steps, non_finite=1 if diverged else 0)
    describe = functools.partial(Manifest, progress, _identity(engine), source, {}, counts)
    path = (
        CheckpointDirectory(world, folder).add(engine.steps, pieces | _pieces(states), lambda _: None, describe).folder
    )
    if diverged and world.rank == 0:
        warn_once(f"{diverged} is not finite, so load({str(folder)!r}) will prefer an earlier save that is.")
    return path


def load(engine: Engine, folder: Path) -> None:
    world, paths = engine.world, [folder]
    with world.together():
        if world.rank == 0 and not (folder / MANIFEST).exists():
            paths = _in_order_of_loading(folder / CHECKPOINTS)
    paths = world.gather(paths)[0]
    require(paths, f"{folder} holds no checkpoint")
    faults = []
    for path in paths:
        try:
            _load(engine, path)
        except Damaged as error:
            faults.append(f"{path} is damaged: {error}")
            continue
        for fault in faults if world.rank == 0 else ():
            log.warning("%s. Going on from %s.", fault, path)
        return
    raise HeadraceError(f"{'; '.join(faults)}. The Trainer may now hold a part of that, so load another or start anew.")


def _number_of(checkpoint: Checkpoint) -> int:
    """Its place among the folder's saves. After a roll-back, the last save is not the one with the most steps."""
    return checkpoint.manifest.source.get("save", 0)


def _last_saved_first(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Those without a number stay in the order of their steps."""
    return sorted(checkpoints, key=_number_of, reverse=True)


def _in_order_of_loading(folder: Path) -> list[Path]:
    intact, faults = readable(folder)
    saves = _last_saved_first(intact)
    finite = [each for each in saves if not each.manifest.progress.non_finite]
    if finite and finite[0] is not saves[0]:
        log.warning("%s has weights that are not finite, and is passed over.", saves[0].folder)
    # One whose manifest is unreadable may have been the last, so it is tried first, and reported.
    unreadable = [path for path in faults if is_checkpoint(path)]
    return [*unreadable, *(each.folder for each in finite or saves)]


def _load(engine: Engine, path: Path) -> None:
    manifest = _first_ranks_manifest(engine, path)
    require(not manifest.layout, f"{path} is from the command line. Resume it there, or `headrace export` it.")
    then, now = manifest.job, _identity(engine)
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
    if isinstance(found := engine.world.gather(found)[0], Manifest):
        return found
    assert found is not None
    raise found


def _identity(engine: Engine) -> dict[str, str]:
    assert engine.given is not None
    unfused = engine.given.unfused

    def told(name: str, weight: Tensor) -> str:
        rule = type(unfused[name]).__name__ if name in unfused else "fused AdamW"
        return f"{list(weight.shape)} {_name_of(weight.dtype)}, {rule if weight.requires_grad else 'frozen'}"

    return {name: told(name, weight) for name, weight in engine.chain.parameters.items()}


def _unfused_states(engine: Engine) -> dict[str, dict[str, Any]]:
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
    if isinstance(value, Tensor):
        return {"shape": list(value.shape), "dtype": _name_of(value.dtype)}
    plain = isinstance(value, int | float | str | None)
    require(plain, f"The optimizer keeps a {type(value).__name__} as {key!r}, but only tensors and numbers are saved")
    return value


def _made(described: Any) -> Any:
    if isinstance(described, dict):
        return torch.empty(described["shape"], dtype=getattr(torch, described["dtype"]))
    return described


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
