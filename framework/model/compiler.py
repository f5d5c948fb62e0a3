"""Wraps torch.compile, so that code which cannot be compiled runs eagerly with a warning, and never silently."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from framework.errors import first_line, warn_once
from framework.model import saving as partial_saving
from framework.ops.torch_private import (
    compile_errors,
    compile_with_backward,
    graph_pass,
    recompile_limit,
    shut_down_compile_workers,
)
from framework.plan.saving import PARTIAL, Saving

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


@functools.cache  # torch.compile reuses a graph only under the very same back end
def _backend(tuned: bool, saving: Saving) -> Callable[[torch.fx.GraphModule, list[Any]], Any]:
    """Returns a back end. It reads the options each time, where `torch.compile(options=...)` would fix them."""

    def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        options = dict(_OPTIONS)
        if not tuned:
            options["triton.autotune_pointwise"] = False
        if saving in PARTIAL:
            marking = functools.partial(partial_saving.mark, saving)
            options["joint_custom_post_pass"] = graph_pass(marking, (partial_saving.__file__,), saving)
        return compile_with_backward(graph, inputs, options)

    return compile_graph


class Compiled:
    """Runs `function` as one graph. If that cannot be done, it says why and runs `eager` from then on.

    A graph that fills a large input should not be `tuned`, which would back that up in pinned memory that torch then
    keeps. `saving` is what the graph saves for its backward pass. Eager code saves all.
    """

    def __init__(
        self,
        what: str,
        function: Callable[..., Any],
        eager: Callable[..., Any],
        enabled: bool,
        tuned: bool = True,
        saving: Saving = Saving.ALL,
    ) -> None:
        self._what = what
        self._eager = eager
        backend = _backend(tuned, saving)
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
