"""Spares a transformers model from building attention masks while its blocks are stand-ins that never read them.

To build a mask, transformers reads a value from the device, and that waits behind every queued transfer. It builds
none for an attention implementation that has no mask function. So the model's config names one for a while.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from transformers import PreTrainedModel

_NO_MASK = "headrace_no_mask"  # never registered, so attention that did run under it would raise


def configs_around(model: nn.Module, block: str) -> list[Any]:
    """Returns the text configs of the transformers models that hold this block and can run without a mask."""
    parts = block.split(".")
    holders = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))]
    models = [holder for holder in holders if isinstance(holder, PreTrainedModel)]
    able = [holder for holder in models if holder.is_backend_compatible() or holder._supports_flash_attn]
    configs = [holder.config.get_text_config() for holder in able]
    return list({id(config): config for config in configs}.values())


def attends_outside(model: nn.Module, blocks: Sequence[nn.Module]) -> bool:
    """Whether the stem or the head has attention of its own, which may need the masks."""
    inside = {module for block in blocks for module in block.modules()}
    return any("Attention" in type(module).__name__ for module in model.modules() if module not in inside)


def without_masks(configs: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """Keeps the models with these configs from building attention masks, for the length of a `with` block."""
    return attending_with(configs, _NO_MASK)


@contextlib.contextmanager
def attending_with(configs: Sequence[Any], implementation: str) -> Iterator[None]:
    """Names this attention implementation in the configs, for the length of a `with` block."""
    originals = [config._attn_implementation for config in configs]
    try:
        for config in configs:
            config._attn_implementation = {"": implementation}  # this form leaves the configs of towers as they are
        yield
    finally:
        for config, name in zip(configs, originals, strict=True):
            config._attn_implementation = {"": name}
