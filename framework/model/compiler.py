"""Wraps torch.compile, so that code which cannot be compiled runs eagerly with a warning, and never silently."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from framework.errors import first_line, warn_once
from framework.ops.torch_private import (
    compile_errors,
    compile_with_backward,
    recompile_limit,
    shut_down_compile_workers,
)

_OPTIONS: dict[str, Any] = {
    # Eager's own random ops, so that no two graphs of a block draw different dropout masks.
    "fallback_random": True,
    # No pool of worker processes, which would take host memory from the store.
    "compile_threads": 1,
}
_GRAPH_LIMIT = 64
_MOST_WORKERS = 8
_exits: list[threading.Thread] = []


@contextlib.contextmanager
def with_workers(cores: int) -> Iterator[None]:
    """Lets kernels compile side by side, in processes that exit afterwards. Their exit is not awaited."""
    while _exits:
        _exits.pop().join()
    _OPTIONS["compile_threads"] = min(cores, _MOST_WORKERS)
    try:
        yield
    finally:
        _OPTIONS["compile_threads"] = 1
        if cores > 1:
            _exits.append(threading.Thread(target=shut_down_compile_workers))
            _exits[-1].start()


def _backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Compiles a graph. It reads the options each time, where `torch.compile(options=...)` would fix them."""
    return compile_with_backward(graph, inputs, dict(_OPTIONS))


def _untuned_backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Compiles a graph that fills a large input. Tuning would back that up in pinned memory, which torch then keeps."""
    return compile_with_backward(graph, inputs, _OPTIONS | {"triton.autotune_pointwise": False})


class Compiled:
    """Runs `function` as one graph. If that cannot be done, it says why and runs `eager` from then on."""

    def __init__(
        self, what: str, function: Callable[..., Any], eager: Callable[..., Any], enabled: bool, tuned: bool = True
    ) -> None:
        self._what = what
        self._eager = eager
        backend = _backend if tuned else _untuned_backend
        self._compiled = torch.compile(function, fullgraph=True, backend=backend) if enabled else None

    @property
    def in_use(self) -> bool:
        return self._compiled is not None

    def __call__(self, *args: Any) -> Any:
        if self._compiled is not None:
            try:
                with recompile_limit(_GRAPH_LIMIT):
                    return self._compiled(*args)
            except compile_errors() as error:
                warn_once(f"torch.compile gave up on {self._what}, which runs eagerly and slower: {first_line(error)}")
                self._compiled = None
        return self._eager(*args)
