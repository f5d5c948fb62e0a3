"""Exports the trained model as a Hugging Face folder, and its adapter as a peft folder.

Rank 0 collects and writes one layer at a time. So it never holds the whole model, and no other rank needs its disk.
"""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from framework.checkpoint.card import ModelCard
from framework.checkpoint.finite import first_not_finite
from framework.checkpoint.model_files import Contents, write_adapter_files, write_model_files
from framework.checkpoint.staging import Staging
from framework.console import waiting_for
from framework.distributed.causes import Refusal
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.model.hf.conversion import as_stored
from framework.model.hf.source import INDEX
from framework.model.transforms.lora import Adapter

_UNTRAINED_BYTES = 1 << 28  # in one file, and so in memory at once

_Written = dict[str, tuple[str, int]]  # each tensor's file and size
Stager = Callable[[Path], Staging]  # makes the folder that an export is written in


class ExportedElsewhere(Refusal):
    """An export wrote its weights, but they are in `folder`, which is not the one that was asked for."""

    def __init__(self, cause: str, folder: Path) -> None:
        super().__init__(f"{cause.rstrip('.')}. The weights are in {folder}.", 0)
        self.cause, self.folder = cause.rstrip("."), folder


class NameTaken(ExportedElsewhere):
    """The export is whole, but something took its name while it was written."""


class NotFinite(ExportedElsewhere):
    """A weight is a NaN or an infinity."""


class Incomplete(ExportedElsewhere):
    """The trained weights were written, but not all that goes with them."""


def export(
    world: World,
    contents: Contents,
    layers: Sequence[int],
    read: Callable[[int], dict[str, Tensor]],
    folder: Path,
    stager: Stager = Staging,
) -> None:
    """Writes the model to `folder`, with a file for each layer. Every rank calls this.

    Every rank calls `read` for each layer, and rank 0's call returns the layer's tensors. An adapter is merged into
    them.
    """
    written: _Written = {}
    buffers = {name for name, _ in contents.model.named_buffers(remove_duplicate=False)}
    not_finite = lacking = None
    with _staged(world, folder, stager) as staging, waiting_for("Exporting layers", len(layers)) as work:
        for number, layer in enumerate(work.counting(layers), start=1):
            tensors = read(layer)
            with world.together():
                if staging:
                    with staging.writing() as partial:
                        tensors = contents.adapter.merged(tensors) if contents.adapter else tensors
                        not_finite = not_finite or first_not_finite(tensors, buffers)
                        path = partial / f"model-{number:05}-of-{len(layers):05}.safetensors"
                        written |= _write(as_stored(contents.model, tensors), path)
            del tensors  # before the next layer is read
        if staging:
            try:
                _write_the_rest(contents, written, staging)
            except HeadraceError as error:  # the first model's files may have gone, which must not cost the weights
                lacking = str(error)
        _publish(world, staging, folder, not_finite, lacking)


def export_adapter(
    world: World,
    adapter: Adapter,
    tokenizer: Any,
    trained: Mapping[str, Tensor],
    folder: Path,
    card: ModelCard | None = None,
    files: Sequence[Path] = (),
) -> None:
    """Writes the adapter to `folder`, as peft does. Every rank calls this, but only rank 0 needs `trained`."""

    def write(partial: Path) -> None:
        write_adapter_files(adapter, tokenizer, trained, partial, files)
        (card or ModelCard()).write(partial, adapter.base, is_adapter=True)

    export_at_once(world, trained, write, folder)


def export_at_once(
    world: World, tensors: Mapping[str, Tensor], write: Callable[[Path], None], folder: Path, stager: Stager = Staging
) -> None:
    """Has rank 0 `write` a whole export of these tensors, and gives it its name. Every rank calls this."""
    with _staged(world, folder, stager) as staging:
        with world.together():
            if staging:
                with staging.writing() as partial:
                    write(partial)
        _publish(world, staging, folder, first_not_finite(tensors), None)


def try_export(contents: Contents, folder: Path) -> None:
    """Exports the small files and one small tensor, with all the operations of a real export."""
    staging = Staging(folder)
    with staging.writing() as partial:
        _write_index(_write({"trial": torch.zeros(1)}, partial / "trial.safetensors"), partial)
        write_model_files(contents, partial)
    staging.publish(folder)


@contextlib.contextmanager
def _staged(world: World, folder: Path, stager: Stager) -> Iterator[Staging | None]:
    """Gives rank 0 a folder to write in, and the others None. Unless it is published or kept, it is deleted."""
    staging = None
    try:
        with world.together():
            if world.rank == 0:
                staging = stager(folder)
        yield staging
    finally:
        if staging:
            staging.discard()


def _publish(world: World, staging: Staging | None, folder: Path, not_finite: str | None, lacking: str | None) -> None:
    """Gives the export its name.

    Only one that is whole and finite gets the name that was asked for. Any other raises on every rank.
    """
    place = folder
    with world.together():
        if staging:
            flaw = "-not-finite" if not_finite else "-incomplete" if lacking else ""
            try:
                place = staging.publish(folder.with_name(folder.name + flaw))
            except HeadraceError as error:
                if not staging.is_intact():
                    raise
                place, lacking = staging.keep(), lacking or str(error)
    place, not_finite, lacking, taken = world.gather((place, not_finite, lacking, place != folder))[0]
    if not_finite:
        raise NotFinite(f"{not_finite} is not finite, so {folder} is not written", place)
    if lacking:
        raise Incomplete(f"The export is not complete. {lacking}", place)
    if taken:
        raise NameTaken(f"{folder} appeared during the export, and is not overwritten", place)


def _write_the_rest(contents: Contents, written: _Written, staging: Staging) -> None:
    """Writes the index and the small files, and then the tensors that are only copied from the first model."""
    with staging.writing() as partial:
        _write_index(written, partial)
        write_model_files(contents, partial)
        contents.card.write(partial, contents.model, is_adapter=False)
    with staging.writing() as partial:
        _write_index(written | _write_untrained(contents.untrained(), partial), partial)


def _write(stored: Mapping[str, Tensor], path: Path) -> _Written:
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, path, metadata={"format": "pt"})
    return {key: (path.name, tensor.nbytes) for key, tensor in stored.items()}


def _write_untrained(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> _Written:
    def groups() -> Iterator[dict[str, Tensor]]:
        group: dict[str, Tensor] = {}
        for key, tensor in tensors:
            group[key] = tensor.clone()  # as read, each keeps its whole file mapped
            if sum(member.nbytes for member in group.values()) >= _UNTRAINED_BYTES:
                yield group
                group = {}
        if group:
            yield group

    written: _Written = {}
    for number, group in enumerate(groups(), start=1):
        written |= _write(group, folder / f"model-untrained-{number:05}.safetensors")
    return written


def _write_index(written: _Written, folder: Path) -> None:
    index = {
        "metadata": {"total_size": sum(size for _, size in written.values())},
        "weight_map": {key: name for key, (name, _) in sorted(written.items())},
    }
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
