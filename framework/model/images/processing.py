"""Loads and calls a model's own processor, which turns images into tensors and says what tokens stand for each.

`AutoProcessor` also loads the parts for video, which need torchvision. So the processor is built here from its image
processor and the job's tokenizer alone.
"""

import copy
import difflib
import inspect
import json
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from framework.errors import HeadraceError, first_line, require, require_extra
from framework.model.config import BYTES, ModelConfig
from framework.model.hf.source import find_file

_OWN, _OF_IMAGES, _OF_VIDEO = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
_PROBE_MARK = "Qimage"  # parts the images in a probe's text


def reads_images(model: Any) -> bool:
    """Whether a transformers model takes images."""
    return "pixel_values" in inspect.signature(model.forward).parameters


class Processor:
    """A model's processor, with the settings of `data.processor`. Several threads may call it at once."""

    def __init__(self, config: ModelConfig, model: Any, tokenizer: Any, settings: Mapping[str, Any]) -> None:
        require_extra("images", "Training on images")
        name, revision = _home(config)
        self._folder = tempfile.TemporaryDirectory()
        try:
            files = {file: path for file in (_OWN, _OF_IMAGES, _OF_VIDEO) if (path := find_file(name, file, revision))}
            self.values = {file: json.loads(path.read_bytes()) for file, path in files.items()}  # by file name
            kind = _class_of(self.values, model)
            self.chat_template = kind.get_processor_dict(name, revision=revision)[0].get("chat_template")
            if name != (config.tokenizer or config.path) and tokenizer.chat_template:
                self.chat_template = None  # the user has chosen another tokenizer, and so its template
            self._own = self._built(kind, model, tokenizer)
            if settings:
                self._change(settings)
                self._own = self._built(kind, model, tokenizer)
                self._require_in_force(settings)
        except HeadraceError:
            raise
        except Exception as error:  # processors raise errors of many types
            raise HeadraceError(f"Cannot load the processor of {name}: {first_line(error)}") from error
        token = getattr(self._own, "image_token", None)
        require(token, f"{kind.__name__} has no token that stands for an image, so images cannot be placed in a chat")
        self.image_token = str(token)  # what a chat template writes for an image

    @property
    def files(self) -> list[Path]:
        """The files that this processor was built from, for the export. They last as long as this object."""
        return [Path(self._folder.name) / file for file in self.values]

    @property
    def reserved_tokens(self) -> dict[str, int]:
        """The tokens that stand for an image, a sound or a video, with their ids. No row's own text may hold one."""
        tokenizer = self._own.tokenizer
        names = ("image_token", "video_token", "audio_token")
        tokens = {str(getattr(owner, name, "")) for owner in (self._own, tokenizer) for name in names}
        return {token: number for token, number in sorted(tokenizer.get_added_vocab().items()) if token in tokens}

    @property
    def backend(self) -> str:
        """The image processor's class, whose name tells whether it resizes with Pillow or with torchvision."""
        return type(self._own.image_processor).__name__

    def __call__(self, texts: Sequence[str], images: Sequence[Sequence[Any]], add_bos: bool) -> dict[str, Tensor]:
        """Processes rows, each a rendered chat and its Pillow images, into one batch that is padded on the right."""
        return _run(self._own, texts, images, add_bos)

    def expansions(self, sizes: Sequence[tuple[int, int]]) -> tuple[list[str], int]:
        """Returns the text that replaces `image_token` for each image of a row, and how many values they all become.

        The processor is run on blank images of these widths and heights, and heard as it calls its tokenizer.
        """
        probe = copy.copy(self._own)
        probe.tokenizer = listener = _Listener(self._own.tokenizer)
        text = _PROBE_MARK + f"{self.image_token}{_PROBE_MARK}" * len(sizes)
        inputs = _run(probe, [text], [list(map(blank_image, sizes))], add_bos=False)
        expansions = listener.heard.split(_PROBE_MARK)[1:-1]
        require(len(expansions) == len(sizes), f"{type(probe).__name__} does not leave images where the chat has them")
        return expansions, inputs["pixel_values"].numel()

    @cached_property
    def token_aligned(self) -> frozenset[str]:
        """The names of the outputs that have an entry for each token. They are those that grow with the text."""
        short, long = (self([self.image_token + text], [[blank_image()]], False) for text in ("", " a b c"))
        return frozenset(name for name in short if short[name].shape != long[name].shape)

    def _built(self, kind: Any, model: Any, tokenizer: Any) -> Any:
        """Writes the files, and builds the processor from them, so that an export's is the same as this one."""
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        for path in self.files:
            path.write_text(json.dumps(self.values[path.name], indent=2) + "\n")
        parts = dict.fromkeys(kind.get_attributes())
        parts["image_processor"] = AutoImageProcessor.from_pretrained(
            self._folder.name, config=model.config, trust_remote_code=False
        )
        # A copy, since processors add tokens to their tokenizer, and turn its padding on.
        parts["tokenizer"] = own = copy.deepcopy(tokenizer)
        own.pad_token = own.pad_token or own.eos_token
        arguments = {key: value for key, value in self.values.get(_OWN, {}).items() if key in _arguments_of(kind)}
        without_checks = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
        return without_checks(**arguments, **parts)

    def _change(self, settings: Mapping[str, Any]) -> None:
        """Puts each setting into the files of the part that knows it: the processor, or its image processor."""
        own, images = _arguments_of(type(self._own)), self._own.image_processor
        earlier = images.to_dict()
        of_images = {*earlier, *getattr(images.valid_kwargs, "__annotations__", ())}
        defaults = getattr(self._own.valid_processor_kwargs, "_defaults", {}).get("images_kwargs", {})
        fixed = {*defaults, *getattr(self._own, "images_kwargs", ())}
        for key, value in settings.items():
            name = type(self._own).__name__
            nearest = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(key, own | of_images, 1))
            require(key in own | of_images, f"data.processor has {key}, which is no setting of {name}.{nearest}")
            require(key not in fixed, f"data.processor has {key}, but {name} sets that itself in every call")
            if isinstance(value, dict) and isinstance(earlier.get(key), dict):
                value = {name: part for name, part in (earlier[key] | value).items() if part is not None}
            if key in own:
                self.values.setdefault(_OWN, {})[key] = value
            for values in (self.values.get(_OF_IMAGES), self.values.get(_OWN, {}).get("image_processor")):
                if key in of_images and values is not None:
                    values[key] = value

    def _require_in_force(self, settings: Mapping[str, Any]) -> None:
        """Refuses a size that the image processor has replaced by another of its settings, such as `max_pixels`."""
        now = self._own.image_processor.to_dict()
        for key, value in settings.items():
            if isinstance(value, dict) and isinstance(now.get(key), dict):
                require(
                    all(now[key].get(name) == part for name, part in value.items()),
                    f"data.processor.{key} has no effect, since the processor's other settings make it {now[key]}. "
                    "Change those, such as max_pixels.",
                )


def blank_image(size: tuple[int, int] = (64, 64)) -> Any:
    """Returns a black Pillow image of that width and height."""
    from PIL import Image

    return Image.new("RGB", size)


def _run(processor: Any, texts: Sequence[str], images: Sequence[Sequence[Any]], add_bos: bool) -> dict[str, Tensor]:
    options = {"add_special_tokens": add_bos, "padding": True, "padding_side": "right", "return_tensors": "pt"}
    try:
        inputs = processor(text=list(texts), images=list(map(list, images)), **options)
    except Exception as error:  # processors raise errors of many types
        sizes = ", ".join([f"{image.width} x {image.height}" for row in images for image in row][:4])
        raise HeadraceError(f"the model's processor refuses images of {sizes} pixels: {first_line(error)}") from error
    return {name: value for name, value in inputs.items() if isinstance(value, Tensor)}


class _Listener:
    """Stands in for a tokenizer, and keeps the text that it was last given."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.heard = tokenizer, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: str | list[str], **options: Any) -> Any:
        self.heard = "".join(text)
        return self._tokenizer(text, **options)


def _home(config: ModelConfig) -> tuple[str, str | None]:
    """Returns the folder or repository with the processor's files, and its revision. The tokenizer's comes first."""
    names = [name for name in dict.fromkeys((config.tokenizer, config.path)) if name and name != BYTES]
    for name in names:
        revision = config.revision if name == config.path else None
        if find_file(name, _OF_IMAGES, revision) or find_file(name, _OWN, revision):
            return name, revision
    raise HeadraceError(
        f"The data has images, but {' and '.join(names) or 'the model'} has no {_OF_IMAGES} or {_OWN}, which say how "
        "to process them. Give model.tokenizer a folder that has the model's processor."
    )


def _class_of(values: Mapping[str, Any], model: Any) -> Any:
    """Finds the processor's class by the name in its files, or else by the model's type."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING, processor_class_from_name

    name = next(filter(None, (each.get("processor_class") for each in values.values())), None)
    kind = processor_class_from_name(name) if name else PROCESSOR_MAPPING.get(type(model.config), None)
    require(kind, f"The processor, {name or 'which has no name'}, is not a part of transformers, as it must be")
    return kind


def _arguments_of(kind: Any) -> set[str]:
    """The names of a processor's own settings."""
    names = inspect.signature(kind.__init__).parameters.keys()
    return names - {"self", "kwargs", "chat_template", *kind.get_attributes()}
