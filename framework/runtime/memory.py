"""The tensors behind a program's buffers. All memory is allocated here, once."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from framework import ops
from framework.model.chain import Chain
from framework.plan.planner import Plan, slot_offsets
from framework.plan.profile import Profile
from framework.plan.program import Buffer, Program, Role
from framework.plan.slots import size_of
from framework.store.state import State


class Memory:
    def __init__(self, chain: Chain, profile: Profile, plan: Plan, states: Mapping[int, State]) -> None:
        self._chain = chain
        self._states = states
        arena = torch.empty(plan.slot_bytes, dtype=torch.uint8, device=chain.device).untyped_storage()
        self._slots = {id(program): _cut(arena, program) for program in (plan.training, plan.evaluation)}
        self._stored_inputs = {
            buffer: ops.pinned_empty((size_of(buffer, profile),), torch.uint8, pin=chain.device.type == "cuda")
            for action in plan.training.actions
            for buffer in action.writes
            if buffer.role is Role.STORED_INPUT
        }

    def slot(self, program: Program, buffer: Buffer) -> Tensor:
        """All the bytes of the buffer's slot."""
        return self._slots[id(program)][program.slot_of[buffer]]

    def flat(self, program: Program, buffer: Buffer) -> Tensor:
        """A bundle's weights or gradient."""
        state = self._states[buffer.owner]
        if buffer.role is Role.STORED_WEIGHTS:
            return state.weights
        if buffer.role is Role.STORED_GRADIENT:
            assert state.gradient is not None
            return state.gradient
        dtype = torch.float32 if buffer.role is Role.ACCUMULATOR else state.layout.dtype
        return _front(self.slot(program, buffer), (state.layout.count,), dtype)

    def hidden(self, program: Program, buffer: Buffer, tokens: torch.Size) -> Tensor:
        """A layer's input or its gradient, for a micro-batch of this shape."""
        boundary = self._chain.structure.inputs[buffer.owner]
        memory = self._stored_inputs[buffer] if buffer.role is Role.STORED_INPUT else self.slot(program, buffer)
        return _front(memory, (*tokens, *boundary.features), boundary.dtype)


def _cut(arena: torch.UntypedStorage, program: Program) -> list[Tensor]:
    """Each slot is its own storage. In views of one tensor, autograd would take a write to any for a write to all."""
    empty = torch.empty(0, dtype=torch.uint8, device=arena.device)
    starts = slot_offsets(program)
    return [empty.clone().set_(arena[start : start + size]) for start, size in zip(starts, program.slots, strict=False)]


def _front(memory: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return memory[: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
