"""Writes a Hugging Face folder. The first rank writes a file for each layer, so no other needs to see its disk."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from framework.checkpoint.manifest import sync
from framework.errors import HeadraceError, first_line, require
from framework.model.conversion import as_stored
from framework.model.lora import Adapter
from framework.model.source import INDEX
from framework.runtime.world import World

_UNTRAINED_BYTES = 1 << 28  # in one file, and so in memory at once

_Written = dict[str, tuple[str, int]]  # each tensor's file and size


@dataclass(frozen=True)
class Contents:
    """What a folder holds beside the trained weights."""

    model: Any
    tokenizer: Any = None
    adapter: Adapter | None = None  # to be merged into the weights
    untrained: Callable[[], Iterable[tuple[str, Tensor]]] = tuple  # under their stored names
    files: Sequence[Path] = ()


def export(
    world: World, contents: Contents, layers: Sequence[int], read: Callable[[int], dict[str, Tensor]], folder: Path
) -> None:
    """Every rank calls `read` for each layer."""
    written: _Written = {}
    with _appearing(world, folder) as partial:
        for number, layer in enumerate(layers, start=1):
            tensors = read(layer)
            with world.together(), _writing(partial):
                if world.rank == 0:
                    tensors = contents.adapter.merged(tensors) if contents.adapter else tensors
                    path = partial / f"model-{number:05}-of-{len(layers):05}.safetensors"
                    written |= _write(as_stored(contents.model, tensors), path)
            del tensors  # before the next layer is read
        with world.together(), _writing(partial):
            if world.rank == 0:
                write_model_files(contents, partial)
                _write_index(written, partial)
                # Last, so that the trained weights are on disk even if the model's own files have gone.
                _write_index(written | _write_untrained(contents.untrained(), partial), partial)


def export_adapter(world: World, adapter: Adapter, tokenizer: Any, trained: Mapping[str, Tensor], folder: Path) -> None:
    """Every rank calls this. Only the first needs the weights."""
    with _appearing(world, folder) as partial, world.together(), _writing(partial):
        if world.rank == 0:
            adapter.write(trained, partial)
            if tokenizer is not None:
                tokenizer.save_pretrained(partial)


def write_model_files(contents: Contents, folder: Path) -> None:
    """All but the weights and their index."""
    model = contents.model
    with _writing(folder):
        model.config.architectures = [type(model).__name__]
        for part in (model, model.config):
            if type(part).__module__.startswith("transformers_modules."):  # remote code
                custom_object_save(part, folder, model.config)
        # Not through save_pretrained, which refuses settings that loading accepts.
        model.config.to_json_file(folder / "config.json")
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")
        for file in contents.files:
            shutil.copyfile(file, folder / file.name)
        if contents.tokenizer is not None:
            contents.tokenizer.save_pretrained(folder)


def rehearse_export(contents: Contents) -> None:
    """Writes the small files to a scratch folder, so that what would fail after training fails before it."""
    with tempfile.TemporaryDirectory() as scratch:
        write_model_files(contents, Path(scratch))


@contextlib.contextmanager
def _appearing(world: World, folder: Path) -> Iterator[Path]:
    """A folder to write in, which gets its name once it is whole."""
    require(not world.gather(folder.exists())[0], f"{folder} exists already, and is not overwritten")
    partial = folder.with_name(f"{folder.name}.partial")
    with world.together(), _writing(partial):
        if world.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
    yield partial
    with world.together(), _writing(partial):
        if world.rank == 0:
            for file in partial.glob("*.safetensors"):  # safetensors makes its files private, whatever the umask
                file.chmod(partial.stat().st_mode & 0o666)
            sync(*partial.rglob("*"), partial)
            partial.rename(folder)
            sync(folder.parent)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except HeadraceError:
        raise
    except Exception as error:  # safetensors, configs and tokenizers raise errors of many types
        raise HeadraceError(f"Cannot write the model to {folder}: {first_line(error)}") from error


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
