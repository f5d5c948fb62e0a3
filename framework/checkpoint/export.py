"""Writes a Hugging Face folder. The first rank writes a file for each layer, so no other needs to see its disk."""

import contextlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from framework.checkpoint.manifest import sync
from framework.checkpoint.model_files import Contents, write_adapter_files, write_model_files, writing_model
from framework.errors import require
from framework.model.conversion import as_stored
from framework.model.lora import Adapter
from framework.model.source import INDEX
from framework.runtime.world import World

_UNTRAINED_BYTES = 1 << 28  # in one file, and so in memory at once

_Written = dict[str, tuple[str, int]]  # each tensor's file and size


def export(
    world: World, contents: Contents, layers: Sequence[int], read: Callable[[int], dict[str, Tensor]], folder: Path
) -> None:
    """Every rank calls `read` for each layer."""
    written: _Written = {}
    with _appearing(world, folder) as partial:
        for number, layer in enumerate(layers, start=1):
            tensors = read(layer)
            with world.together(), writing_model(partial):
                if world.rank == 0:
                    tensors = contents.adapter.merged(tensors) if contents.adapter else tensors
                    path = partial / f"model-{number:05}-of-{len(layers):05}.safetensors"
                    written |= _write(as_stored(contents.model, tensors), path)
            del tensors  # before the next layer is read
        with world.together(), writing_model(partial):
            if world.rank == 0:
                write_model_files(contents, partial)
                _write_index(written, partial)
                # Last, so that the trained weights are on disk even if the model's own files have gone.
                _write_index(written | _write_untrained(contents.untrained(), partial), partial)


def export_adapter(world: World, adapter: Adapter, tokenizer: Any, trained: Mapping[str, Tensor], folder: Path) -> None:
    """Every rank calls this. Only the first needs the weights."""
    with _appearing(world, folder) as partial, world.together(), writing_model(partial):
        if world.rank == 0:
            write_adapter_files(adapter, tokenizer, trained, partial)


@contextlib.contextmanager
def _appearing(world: World, folder: Path) -> Iterator[Path]:
    """A folder to write in, which gets its name once it is whole."""
    require(not world.gather(folder.exists())[0], f"{folder} exists already, and is not overwritten")
    partial = folder.with_name(f"{folder.name}.partial")
    with world.together(), writing_model(partial):
        if world.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
    yield partial
    with world.together(), writing_model(partial):
        if world.rank == 0:
            for file in partial.glob("*.safetensors"):  # safetensors makes its files private, whatever the umask
                file.chmod(partial.stat().st_mode & 0o666)
            sync(*partial.rglob("*"), partial)
            partial.rename(folder)
            sync(folder.parent)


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
