"""The tensors behind a program's buffers. All memory is allocated here, once."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from framework import ops
from framework.errors import HeadraceError
from framework.model.batch import Feed
from framework.model.chain import Chain
from framework.ops.device import use_in_this_thread
from framework.plan.passes.footprint import aliased_inputs, host_buffers, slot_offsets
from framework.plan.passes.slots import size_of
from framework.plan.planner import Plan
from framework.plan.profile import Profile
from framework.plan.program import Buffer, Program, Role
from framework.sizes import round_up
from framework.store.disk import DIRECT_ALIGNMENT
from framework.store.reserve import PINNING_THREADS
from framework.store.state import State, host_buffer


class Memory:
    """Allocates a plan's slots and host buffers, and gives the tensor that each of its buffers stands for."""

    def __init__(self, chain: Chain, profile: Profile, plan: Plan, states: Mapping[int, State]) -> None:
        self._chain = chain
        self._profile = profile
        self._states = states
        arena = torch.empty(plan.footprint.slots, dtype=torch.uint8, device=chain.device).untyped_storage()
        self._slots = {id(program): _cut(arena, program) for program in (plan.training, plan.evaluation)}
        pin = chain.device.type == "cuda"

        def allocate(buffer: Buffer) -> tuple[Buffer, Tensor]:
            size = round_up(size_of(buffer, profile), DIRECT_ALIGNMENT)  # a read from the disk fills whole pages
            return buffer, host_buffer(size, pin)

        with ThreadPoolExecutor(PINNING_THREADS, initializer=use_in_this_thread, initargs=(chain.device,)) as pool:
            self._on_host = dict(pool.map(allocate, host_buffers(plan.training)))
        for buffer, bundle in aliased_inputs(plan.training).items():
            gradient, size = states[bundle].gradient, size_of(buffer, profile)
            assert gradient is not None and buffer.micro_batch is not None

            start = buffer.micro_batch * size
            # Through `data`, or autograd would take a write here for one to the weights beside it.
            self._on_host[buffer] = gradient.data.view(torch.uint8)[start : start + size]
        self.squares = ops.pinned_empty((len(chain.bundles),), torch.float64, pin)  # of gradients that are used early

    def slot(self, program: Program, buffer: Buffer) -> Tensor:
        """Returns all the bytes of the buffer's slot."""
        return self._slots[id(program)][program.slot_of[buffer]]

    def largest_staging(self, program: Program) -> Tensor | None:
        """Returns the largest of the slots that updates work in, if there are any. Between steps it is free."""
        slots = [self.slot(program, buffer) for buffer in program.slot_of if buffer.role is Role.STAGING]
        return max(slots, key=len, default=None)

    def flat(self, program: Program, buffer: Buffer) -> Tensor:
        """Returns a bundle's weights or gradient as a flat tensor.

        It has all shards if it is one that the layers use, and otherwise only this rank's.
        """
        if buffer.role is Role.STORED_WEIGHTS:
            return self._states[buffer.owner].weights
        if buffer.role is Role.STORED_GRADIENT:
            return self._states[buffer.owner].gradient_of(slice(None))
        bundle = self._chain.bundles[buffer.owner]
        dtype = (bundle.layout if buffer.role is Role.DECODED else bundle.stored).dtype
        if buffer.role in (Role.ACCUMULATOR, Role.STORED_ACCUMULATOR):
            dtype = torch.float32
        return self._bytes(program, buffer)[: size_of(buffer, self._profile)].view(dtype)

    def staging(self, buffer: Buffer) -> Tensor:
        """Returns all the bytes of a buffer for weights from the disk."""
        return self._on_host[buffer]

    def hidden(self, program: Program, buffer: Buffer, feed: Feed) -> Tensor:
        """Returns a layer's input or its gradient, in the shape that it has for this micro-batch."""
        spec, room = self._chain.input_spec(feed, buffer.owner), self._bytes(program, buffer)
        if spec.nbytes > len(room):
            raise HeadraceError(
                f"A micro-batch hands {spec.nbytes:,} bytes to layer {buffer.owner}, but memory is planned for "
                f"{len(room):,}. It has longer rows, or more images, than the largest that was foreseen."
            )
        return room[: spec.nbytes].view(spec.dtype).view(spec.shape)

    def _bytes(self, program: Program, buffer: Buffer) -> Tensor:
        return self._on_host[buffer] if buffer in self._on_host else self.slot(program, buffer)


def _cut(arena: torch.UntypedStorage, program: Program) -> list[Tensor]:
    """Cuts the arena into the program's slots.

    Each slot is its own storage. In views of one tensor, autograd would take a write to any for a write to all.
    """
    empty = torch.empty(0, dtype=torch.uint8, device=arena.device)
    starts = slot_offsets(program)
    return [empty.clone().set_(arena[start : start + size]) for start, size in zip(starts, program.slots, strict=False)]
