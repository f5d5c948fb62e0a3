"""Writes what an export holds beside the model's weights: its config, its tokenizer and its other small files."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from framework.checkpoint.card import ModelCard
from framework.errors import HeadraceError, first_line
from framework.model.hf.classifier import is_classifier, settings_for_base
from framework.model.hf.config_file import write_config
from framework.model.hf.vocabulary.tokenizer_files import write_tokenizer
from framework.model.transforms.lora import Adapter


@dataclass(frozen=True)
class Contents:
    """What an export needs beside the trained weights."""

    model: Any
    tokenizer: Any = None
    adapter: Adapter | None = None  # to be merged into the weights
    untrained: Callable[[], Iterable[tuple[str, Tensor]]] = tuple  # under their stored names
    files: Sequence[Path] = ()
    stop_tokens: Sequence[int] = ()  # those that the model has learned, for its config.json
    card: ModelCard = field(default_factory=ModelCard)

    def with_results(self, **results: Any) -> "Contents":
        """Returns the contents with results on their card, such as `step=200, eval_loss=1.3`."""
        return replace(self, card=self.card.with_results(**results))


def write_model_files(contents: Contents, folder: Path) -> None:
    """Writes all of a Hugging Face folder but the weights, their index and the card."""
    model = contents.model
    with writing_model(folder):
        for part in (model, model.config):
            if type(part).__module__.startswith("transformers_modules."):  # remote code
                custom_object_save(part, folder, model.config)
        write_config(model, contents.stop_tokens, folder / "config.json")
        _write_generation_config(model, folder)
        for file in contents.files:
            shutil.copyfile(file, folder / file.name)
        if contents.tokenizer is not None:
            write_tokenizer(contents.tokenizer, folder)


def try_model_files(contents: Contents) -> None:
    """Writes the small files to a scratch folder, so that what would fail after training fails before it."""
    with tempfile.TemporaryDirectory() as scratch:
        write_model_files(contents, Path(scratch))
        contents.card.write(Path(scratch), contents.model, is_adapter=False)


def write_adapter_files(
    adapter: Adapter, tokenizer: Any, trained: Mapping[str, Tensor], folder: Path, files: Sequence[Path] = ()
) -> None:
    """Writes a whole peft folder: the adapter, the generation config or a classifier's labels, and the tokenizer.

    `files` are the processor's, for an adapter that was trained on images.
    """
    adapter.write(trained, folder)
    for file in files:
        shutil.copyfile(file, folder / file.name)
    if is_classifier(adapter.base):  # not as config.json, by which transformers would take it for a whole model
        (folder / "classifier_config.json").write_text(json.dumps(settings_for_base(adapter.base), indent=2) + "\n")
    _write_generation_config(adapter.base, folder)
    if tokenizer is not None:
        write_tokenizer(tokenizer, folder)


def _write_generation_config(model: Any, folder: Path) -> None:
    if model.can_generate():
        # Not through save_pretrained, which refuses settings that loading accepts.
        model.generation_config.to_json_file(folder / "generation_config.json")


@contextlib.contextmanager
def writing_model(folder: Path) -> Iterator[None]:
    """Turns any error inside the `with` into a `HeadraceError` that names the folder."""
    try:
        yield
    except HeadraceError:
        raise
    except Exception as error:  # safetensors, configs and tokenizers raise errors of many types
        raise HeadraceError(f"Cannot write the model to {folder}: {first_line(error)}") from error
