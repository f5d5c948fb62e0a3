"""Writes a Hugging Face folder. The first rank writes a file for each layer, so no other needs to see its disk."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from framework.errors import HeadraceError, first_line, require
from framework.model.conversion import as_stored
from framework.model.source import INDEX
from framework.runtime.world import World


def export(
    world: World,
    model: Any,
    tokenizer: Any,
    layers: Sequence[int],
    read: Callable[[int], dict[str, Tensor]],
    folder: Path,
) -> None:
    """Every rank calls `read` for each layer. The folder appears once it is whole."""
    require(not world.gather(folder.exists())[0], f"{folder} exists already, and is not overwritten")
    partial = folder.with_name(f"{folder.name}.partial")
    with world.together(), _writing(partial):
        if world.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
    written: dict[str, tuple[str, int]] = {}
    for number, layer in enumerate(layers, start=1):
        tensors = read(layer)
        with world.together(), _writing(partial):
            if world.rank == 0:
                written |= _write_layer(model, tensors, partial / f"model-{number:05}-of-{len(layers):05}.safetensors")
        del tensors  # before the next layer is read
    with world.together(), _writing(partial):
        if world.rank == 0:
            _write_the_rest(model, tokenizer, written, partial)
            partial.rename(folder)


def rehearse_export(model: Any, tokenizer: Any) -> None:
    """Writes all but the weights to a scratch folder, so that what would fail after training fails before it."""
    with tempfile.TemporaryDirectory() as scratch, _writing(Path(scratch)):
        _write_the_rest(model, tokenizer, {}, Path(scratch))


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors, configs and tokenizers raise errors of many types
        raise HeadraceError(f"Cannot write the model to {folder}: {first_line(error)}") from error


def _write_layer(model: Any, tensors: dict[str, Tensor], path: Path) -> dict[str, tuple[str, int]]:
    stored = as_stored(model, tensors)
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes its files private, whatever the umask
    return {key: (path.name, tensor.nbytes) for key, tensor in stored.items()}


def _write_the_rest(model: Any, tokenizer: Any, written: dict[str, tuple[str, int]], folder: Path) -> None:
    index = {
        "metadata": {"total_size": sum(size for _, size in written.values())},
        "weight_map": {key: name for key, (name, _) in sorted(written.items())},
    }
    (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    model.config.architectures = [type(model).__name__]
    # Not through save_pretrained, which refuses settings that loading accepts.
    model.config.to_json_file(folder / "config.json")
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
