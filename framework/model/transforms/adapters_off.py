"""Makes a model with LoRA adapters compute what its base does, for use as a reference."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from framework.ops.torch_private import constant_floats


@contextlib.contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Scales every adapter to zero. peft's own switch would also freeze them, and so change what is trained."""
    tables: list[dict[str, Any]] = [vars(module)["scaling"] for module in model.modules() if is_lora_layer(module)]
    scales = [(table, key, table[key]) for table in tables for key in table]
    experts = [vars(module) for module in model.modules() if "lora_scaling" in vars(module)]
    scales += [(table, "lora_scaling", table["lora_scaling"]) for table in experts]
    try:
        for table, key, _ in scales:
            table[key] = 0.0
        with constant_floats():
            yield
    finally:
        for table, key, scale in scales:
            table[key] = scale


def is_lora_layer(module: nn.Module) -> bool:
    return hasattr(module, "lora_A") and isinstance(vars(module).get("scaling"), dict)
