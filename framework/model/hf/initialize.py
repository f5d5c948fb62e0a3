"""Runs a model's own initialisers on a few of its tensors, while the rest stay on the meta device."""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from framework.errors import require
from framework.model.tensors import install, substituted
from framework.ops.device import generator, own_random_state


def seed_from(*parts: object) -> int:
    """Hashes its arguments into a seed that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def initialize_buffers(model: Any) -> None:
    """Gives the model's buffers on the meta device their first values, on the CPU.

    Buffers that a checkpoint holds are overwritten later. The others, such as rotary tables, are made only here.
    """
    buffers = {name: torch.zeros_like(buffer, device="cpu") for name, buffer in model.named_buffers() if buffer.is_meta}
    with own_random_state(torch.device("cpu")):
        torch.default_generator.manual_seed(0)  # every rank must come to the same values
        install(model, _initialized(model, buffers))


def random_weights(
    model: Any, seed: int, device: torch.device, names: Sequence[str], dtype: torch.dtype = torch.float32
) -> Iterator[tuple[str, Tensor]]:
    """Yields the named parameters as the model's own initialisers draw them.

    They are seeded by name, so a layer starts the same on whichever rank owns it.
    """
    shapes = {name: parameter.shape for name, parameter in model.named_parameters() if name in names}
    blank = {
        name: torch.nn.Parameter(torch.full(shape, math.nan, dtype=dtype, device=device))
        for name, shape in shapes.items()
    }
    with own_random_state(device):
        generator(device).manual_seed(seed_from(seed, *shapes))
        values = _initialized(model, blank)
    for name, value in values.items():
        require(not value.sum().isnan(), f"{type(model).__name__} has no initialiser for {name}; load its weights")
        yield name, value


@torch.no_grad()
def _initialized(model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Runs the initialisers of the modules that hold these tensors, and returns the tensors' values.

    Children go before their parents, which may rescale what they hold, as in `initialize_weights`.
    """
    paths = {name.rsplit(".", cut)[0] for name in tensors for cut in range(1, name.count(".") + 1)}

    def visit(module: Any, path: str, owner: Any) -> None:
        owner = module if isinstance(module, transformers.PreTrainedModel) else owner
        for name, child in module.named_children():
            if path + name in paths:
                visit(child, f"{path}{name}.", owner)
        owner._init_weights(module)

    # A parent's initialiser may reach buffers that already have their values, so it is given copies.
    shields = {name: buffer.clone() for name, buffer in model.named_buffers() if name not in tensors}
    with substituted(model, {**shields, **tensors}):
        visit(model, "", model)
        return {name: model.get_parameter_or_buffer(name).detach() for name in tensors}
