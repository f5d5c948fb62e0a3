"""The teacher in distillation."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from framework.distributed.world import World
from framework.engine.engine import Engine
from framework.engine.forward.forward_only import forward_only
from framework.model.batch import MicroBatch
from framework.model.hf.origin import Weights
from framework.model.tensors import aliases, in_mode, substituted
from framework.model.tokens import TokenChain
from framework.objectives.distillation import LastStates
from framework.profiling.estimates import Hardware, estimated_profile
from framework.profiling.settings import Settings

_SLOTS = 3  # for blocks: the one that runs, and two ahead


class StreamedTeacher:
    """Its blocks stream before each step. Every rank keeps a copy of its head, since any may run the student's."""

    def __init__(self, chain: TokenChain) -> None:
        self._chain = chain
        self._engine: Engine | None = None
        self._head: dict[str, Tensor] = {}

    @contextlib.contextmanager
    def loaded(self, weights: Weights, student: TokenChain, world: World, settings: Settings) -> Iterator[Settings]:
        """Loads the teacher, before the student is planned. Yields the student's settings, with room for its passes."""
        with world.together():
            self._keep_head({name: value for names in self._head_names() for name, value in weights(names)})
        like = leaving_room(student, settings, world.size)
        with forward_only(self._chain, weights, LastStates(), world, like, with_head=False) as self._engine:
            yield replace(settings, least_workspace=self._engine.planned.workspace.large)
        self._head = {}

    @property
    def engine(self) -> Engine:
        """The engine that runs its blocks, once it is loaded."""
        assert self._engine is not None
        return self._engine

    def device_bytes(self, tokens: int) -> int:
        """Estimates what it holds of a GPU, for a step of so many tokens: its head, its slots and its hidden states."""
        chain, sizes = self._chain, [0] * (self._chain.head + 1)
        for bundle in chain.bundles:
            for layer in bundle.layers:
                sizes[layer] += bundle.layout.count * bundle.layout.dtype.itemsize
        boundary = chain.structure.inputs[chain.head]
        states = tokens * math.prod(boundary.features) * boundary.dtype.itemsize
        return sizes[0] + _SLOTS * max(sizes[1:-1]) + sizes[-1] + 2 * states

    def states(self, batches: Sequence[MicroBatch]) -> list[Tensor]:
        return self.engine.find(batches, LastStates())

    def logits(self, states: Tensor) -> Tensor:
        if not self._head:  # for a plan, which loads no weights
            shapes = {name: self._chain.parameters[name] for names in self._head_names() for name in names}
            self._keep_head({name: torch.zeros_like(weight, device=states.device) for name, weight in shapes.items()})
            self._chain.move_buffers([])
        with substituted(self._chain.model, self._head), in_mode(self._chain.model, training=False):
            return self._chain.logits(states)

    def made_up_states(self, count: int) -> Tensor:
        boundary = self._chain.structure.inputs[self._chain.head]
        return torch.randn(count, *boundary.features, dtype=boundary.dtype, device=self._chain.device)

    def _head_names(self) -> list[list[str]]:
        return [bundle.layout.names for bundle in self._chain.bundles if self._chain.head in bundle.layers]

    def _keep_head(self, weights: dict[str, Tensor]) -> None:
        chain, tied = self._chain, aliases(self._chain.model)
        for name, value in weights.items():
            self._head |= dict.fromkeys(tied[name], value.to(chain.device, chain.parameters[name].dtype, copy=True))


def leaving_room(student: TokenChain, settings: Settings, ranks: int) -> Settings:
    """Returns settings that leave the student the host memory that it may need: its state, and every saved input."""
    profile = estimated_profile(student, settings.limits, Hardware(), settings.optimizer)
    inputs = settings.limits.micro_batches * sum(layer.input_bytes for layer in profile.layers)
    return replace(settings, host_to_leave=(inputs + sum(bundle.state_bytes for bundle in profile.bundles)) // ranks)
