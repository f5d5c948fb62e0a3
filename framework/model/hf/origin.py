"""A job's model as it was given: where its weights come from, and what the export takes over from there."""

import functools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.errors import warn_once
from framework.model.config import ModelConfig
from framework.model.encodings.encoding import Encoding
from framework.model.encodings.quantize import encode
from framework.model.hf.classifier import is_classifier, new_head_names
from framework.model.hf.conversion import StoredWeights, as_stored, stored_together
from framework.model.hf.fingerprint import fingerprint_of
from framework.model.hf.initialize import random_weights
from framework.model.hf.source import find_file, lasting_name, open_model, weight_files
from framework.model.hf.vocabulary.added_tokens import AddedTokens
from framework.model.router import configured_coefficient
from framework.model.tracing.standins import asks_for_router_logits
from framework.model.transforms.lora import Adapter, base_name
from framework.model.transforms.quantizing import choose_encodings
from framework.store.state import require_within_fp16

log = logging.getLogger(__name__)

# Yields the first values of the named tensors. It may leave out a buffer, which then keeps the value that it has.
Weights = Callable[[Sequence[str]], Iterable[tuple[str, Tensor]]]

_PROCESSORS = ("processor", "preprocessor", "video_preprocessor")


@dataclass(frozen=True)
class Origin:
    """A job's model on the meta device, with its adapters and the source of its first weights."""

    config: ModelConfig
    base: Any  # the skeleton, with no adapters
    adapter: Adapter | None
    seed: int
    device: torch.device
    tokens: AddedTokens = field(default_factory=AddedTokens)

    def __post_init__(self) -> None:
        if self.adapter:
            self.adapter.read_base = self._as_trained_with

    @property
    def model(self) -> Any:
        """The skeleton that is trained."""
        return self.adapter.model if self.adapter else self.base

    @property
    def is_quantized(self) -> bool:
        """Whether the model's config says that its checkpoint is quantized."""
        return getattr(self.base, "_stored_quantization", None) is not None

    def reading(self, path: str, is_quantized: bool, revision: str | None = None) -> "Origin":
        """Returns the same model with its first weights from the checkpoint at `path`."""
        config = replace(self.config, path=path, init="pretrained", revision=revision)
        if is_quantized or is_classifier(self.base):
            # Only that checkpoint's own config says how it is quantized, and whether it has a score head.
            first = open_model(config, self.base.dtype, [] if is_classifier(self.base) else None)
            self.base._stored_quantization = first._stored_quantization
            self.base._has_new_head = first._has_new_head
        return replace(self, config=config)

    def weights(self) -> Weights:
        """Returns the function that yields the first weights of `model`: read or drawn, with any new adapters.

        Those that have `encodings` come as their packed bytes.
        """
        if self.config.pretrained:
            _ = self._stored  # opening it refuses files that do not match the model
        base: Weights = self._packed_weights if self.encodings else self._base_weights
        if self.config.pretrained and new_head_names(self.base):
            base = functools.partial(self._with_new_head, base)
        return functools.partial(self.adapter.weights, base) if self.adapter else base

    @cached_property
    def encodings(self) -> dict[str, Encoding]:
        """The parameters of `model` that are stored packed. Ask only once all that is to be frozen has been."""
        if not (self._published or self.config.quantize):
            return {}
        own = self.base.state_dict().keys()
        parameters = {name: weight for name, weight in self.model.named_parameters() if base_name(name) in own}
        frozen = {base_name(name): name for name, weight in parameters.items() if not weight.requires_grad}
        chosen = choose_encodings(self.base, frozen.keys(), self._published, self.config.quantize)
        return {frozen[name]: encoding for name, encoding in chosen.items()}

    def first_columns(self, name: str, count: int) -> Tensor:
        """Reads the start of each row of a pretrained matrix, in fp32."""
        return self._with_new_rows(name, self._stored.first_columns(name, count))

    def additions(self) -> dict[str, Any]:
        """Returns what `headrace export` needs beside the config's keys to build this model again, as JSON values."""
        found: dict[str, Any] = {"revision": self.config.revision} if self.config.revision else {}
        if self.tokens != AddedTokens():
            found["tokens"] = asdict(self.tokens)
        if self.adapter and (self.adapter.config.vision or not self.adapter.can_switch_off):
            found["adapted"] = asdict(self.adapter.parts)
        if self.adapter and (saved := self.adapter.saved):
            found["first_adapter"] = {"path": lasting_name(saved.path), "digest": saved.digest}
        return found

    def fingerprint(self) -> str | None:
        """Returns a digest of the pretrained weights, or None for random ones.

        It samples the files, which tells models apart, and is no check for damage.
        """
        if not self.config.pretrained or self.config.path is None:
            return None
        return fingerprint_of(weight_files(self.config.path, self.config.revision))

    def router_loss(self) -> float:
        """Returns the router loss's coefficient: the job's if it gives one, or else that of the model's config."""
        if self.config.router_loss is not None:
            return self.config.router_loss
        if is_classifier(self.base):  # to which transformers adds none
            return 0.0
        coefficient = configured_coefficient(self.base)
        if coefficient and not asks_for_router_logits(self.base):
            log.info(
                "As in its config, the model has no router loss. model.router_loss=%g would add its own.", coefficient
            )
            return 0.0
        if asks_for_router_logits(self.base) and not coefficient:
            log.warning(
                "The model's config asks for router logits, but has no coefficient, so there is no router loss."
            )
        return coefficient

    def untrained(self, trained: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors that an export copies from outside the chain, under their stored names.

        Those are other towers, and what transformers does not load.
        """
        in_chain = {id(self.model.get_parameter(name)) for name in trained}
        others = [name for name, weight in self.model.named_parameters() if id(weight) not in in_chain]
        for group in stored_together(others):
            values = self._base_weights(group)
            typed = {name: value.to("cpu", self._dtype_for(name, value)) for name, value in values}
            yield from as_stored(self.base, typed).items()
        if self.config.pretrained:
            yield from self._stored.unused()

    @cached_property
    def files(self) -> list[Path]:
        """The files of settings for images, video and sound. An export needs them, or a server refuses the model."""
        if self.config.path is None or self.config.uses_shape:
            return []
        if self.base.config.get_text_config() is self.base.config:  # a model of text alone
            return []
        found = [find_file(self.config.path, f"{name}_config.json", self.config.revision) for name in _PROCESSORS]
        return [file for file in found if file]

    @cached_property
    def _published(self) -> dict[str, Encoding]:
        """The checkpoint's own encodings. Only a quantized one is opened for them, so others plan with no weights."""
        if not self.is_quantized:
            return {}
        if not self.config.pretrained:
            if not self.config.quantize:
                warn_once("The model's checkpoint is quantized, but random weights are only packed by model.quantize.")
            return {}
        if not Path(str(self.config.path)).is_dir():
            log.info("%s is quantized, so even a plan needs its weights from the hub or its cache", self.config.path)
        return self._stored.encodings

    def _with_new_head(self, stored: Weights, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields a checkpoint's tensors, and draws the score head. The CPU does that, so it is the same everywhere."""
        drawn = [name for name in new_head_names(self.base) if name in names]
        yield from stored([name for name in names if name not in drawn])
        if drawn:
            yield from random_weights(self.base, self.seed, torch.device("cpu"), drawn)

    def _packed_weights(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields the base model's tensors, and packs those that have an encoding, one at a time."""
        encodings = {base_name(name): encoding for name, encoding in self.encodings.items()}
        if plain := [name for name in names if name not in encodings]:
            yield from self._base_weights(plain)
        for name in (name for name in names if name in encodings):
            yield name, self._packed(name, encodings[name])

    def _packed(self, name: str, encoding: Encoding) -> Tensor:
        if not self.config.pretrained:
            # In fp32, one layer's experts could fill the GPU.
            dtype = self.base.get_parameter(name).dtype
            [(_, value)] = random_weights(self.base, self.seed, self.device, [name], dtype)
        elif encoding is self._published.get(name):
            return self._stored.packed(name)
        else:
            [(_, value)] = self._base_weights([name])
            self._dtype_for(name, value)  # which it will be decoded to
        return encode(encoding, value, self.device)

    def _dtype_for(self, name: str, value: Tensor) -> torch.dtype:
        """Returns a parameter's dtype, and refuses a value that is too large for that."""
        dtype = self.base.get_parameter(name).dtype
        if dtype == torch.float16:
            require_within_fp16(name, value)
        return dtype

    def _as_trained_with(self, name: str) -> Tensor:
        """Returns one of the base model's weights in its dtype, and rounded as packing does if it is packed."""
        dtype = self.base.get_parameter(name).dtype
        if encoding := next((each for own, each in self.encodings.items() if base_name(own) == name), None):
            return encoding.decoded(self._packed(name, encoding).cpu(), dtype)
        [(_, value)] = self._base_weights([name])
        return value.to(dtype)

    def _base_weights(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        if not self.config.pretrained:
            yield from random_weights(self.base, self.seed, self.device, names)
            return
        for name, value in self._stored(names):
            yield name, self._with_new_rows(name, value)
            del value  # before the next one is read

    def _with_new_rows(self, name: str, stored: Tensor) -> Tensor:
        return self.tokens.first_value(name, stored, self.base.get_parameter_or_buffer(name).shape)

    @cached_property
    def _stored(self) -> StoredWeights:
        assert self.config.path is not None
        return StoredWeights(self.base, weight_files(self.config.path, self.config.revision), self.tokens.stored_rows)
