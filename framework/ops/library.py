"""Registers `torch.ops.headrace` on first use."""

import functools
import threading
from typing import Any

import torch

from framework.errors import warn_once
from framework.ops import builder, fallback

_first_use = threading.Lock()


def load() -> Any:
    """Returns `torch.ops.headrace`. Its ops are compiled where that is possible, and otherwise run in Python."""
    with _first_use:
        return _register()


@functools.cache
def _register() -> Any:
    try:
        torch.ops.load_library(str(builder.build()))
    except (builder.BuildError, OSError) as error:
        warn_once(
            f"The C++ ops are not available ({error}), so their Python equivalents run. "
            "Results are the same, but optimizer updates on the CPU take several times as long."
        )
        fallback.register("headrace")
    return torch.ops.headrace
