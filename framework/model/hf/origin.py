"""A job's model as it was given: where its weights come from, and what the export takes over from there."""

import functools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from framework.model.config import ModelConfig
from framework.model.hf.conversion import StoredWeights, as_stored, stored_together
from framework.model.hf.fingerprint import fingerprint_of
from framework.model.hf.initialize import random_weights
from framework.model.hf.source import find_file, weight_files
from framework.model.router import configured_coefficient
from framework.model.tracing.standins import asks_for_router_logits
from framework.model.transforms.lora import Adapter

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

    @property
    def model(self) -> Any:
        """The skeleton that is trained."""
        return self.adapter.model if self.adapter else self.base

    def weights(self) -> Weights:
        """Returns the function that yields the first weights of `model`: read or drawn, with any new adapters."""
        base = self._base_weights
        return functools.partial(self.adapter.weights, base) if self.adapter else base

    def first_columns(self, name: str, count: int) -> Tensor:
        """Reads the start of each row of a pretrained matrix, in fp32."""
        assert isinstance(self._base_weights, StoredWeights)
        return self._base_weights.first_columns(name, count)

    def fingerprint(self) -> str | None:
        """Returns a digest of the pretrained weights, or None for random ones.

        It samples the files, which tells models apart, and is no check for damage.
        """
        if not self.config.pretrained or self.config.path is None:
            return None
        return fingerprint_of(weight_files(self.config.path))

    def router_loss(self) -> float:
        """Returns the router loss's coefficient: the job's if it gives one, or else that of the model's config."""
        if self.config.router_loss is not None:
            return self.config.router_loss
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
            typed = {name: value.to("cpu", self.base.get_parameter(name).dtype) for name, value in values}
            yield from as_stored(self.base, typed).items()
        if isinstance(self._base_weights, StoredWeights):
            yield from self._base_weights.unused()

    @cached_property
    def files(self) -> list[Path]:
        """The files of settings for images, video and sound. An export needs them, or a server refuses the model."""
        if self.config.path is None or self.config.uses_shape:
            return []
        if self.base.config.get_text_config() is self.base.config:  # a model of text alone
            return []
        found = [find_file(self.config.path, f"{name}_config.json") for name in _PROCESSORS]
        return [file for file in found if file]

    @cached_property
    def _base_weights(self) -> Weights:
        if not self.config.pretrained:
            return functools.partial(random_weights, self.base, self.seed, self.device)
        assert self.config.path is not None
        return StoredWeights(self.base, weight_files(self.config.path))
