"""Counts the memory that a rank's program takes, on the device and on the host."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from framework.plan.passes.slots import size_of
from framework.plan.placement import Placement
from framework.plan.profile import Profile
from framework.plan.program import Buffer, Kind, Program, Role
from framework.sizes import round_up

SLOT_ALIGNMENT = 512
_BESIDE_THE_STORE = (Role.STORED_INPUT, Role.STORED_ACCUMULATOR, Role.STAGED_GRADIENT, Role.STAGED_WEIGHTS)
_SHORT_STEPS = 6, 8  # micro-batches: enough to fill a sum of parts, and whole waves


class Footprint(NamedTuple):
    """The bytes that a rank's plan takes: three kinds on the device, and the total on the host."""

    slots: int
    resident: int
    kept: int  # activations and waiting gradients, at their peak
    host: int

    @property
    def device(self) -> int:
        return self.slots + self.resident + self.kept


def slot_offsets(program: Program) -> list[int]:
    """Returns the offset at which each slot starts, followed by the one at which the last slot ends."""
    return [0, *itertools.accumulate(round_up(size, SLOT_ALIGNMENT) for size in program.slots)]


def aliased_inputs(program: Program) -> dict[Buffer, int]:
    """Maps each saved input that borrows a stored gradient's memory to that bundle, in micro-batch order."""
    offloads = (action for action in program.actions if action.kind is Kind.OFFLOAD)
    return {buffer: action.index for action in offloads for buffer in action.writes[1:]}


def host_buffers(program: Program) -> list[Buffer]:
    """Returns the buffers in host memory that the program needs in addition to the store."""
    aliased = aliased_inputs(program)
    written = (buffer for action in program.actions for buffer in action.writes if buffer not in aliased)
    return list(dict.fromkeys(b for b in written if b.role in _BESIDE_THE_STORE))


def footprint_of(training: Program, profile: Profile, layers: list[int], evaluation_slots: int) -> Footprint:
    """Returns the memory of a rank that runs these layers, given the size of its evaluation's slots."""
    placement = training.placement
    state = {bundle: profile.bundles[bundle].state_bytes for bundle in profile.bundles_of(layers)}
    resident = sum(state[bundle] for bundle in placement.resident)
    unstored_gradients = sum(profile.bundles[bundle].shard_bytes for bundle in placement.early)
    on_disk = sum(state[bundle] for bundle in placement.on_disk)
    host = sum(state.values()) - resident - unstored_gradients - on_disk
    return Footprint(
        slots=max(slot_offsets(training)[-1], evaluation_slots),
        resident=resident,
        kept=_most_kept(training, profile),
        host=host + sum(size_of(buffer, profile) for buffer in host_buffers(training)),
    )


def grows_evenly(placement: Placement) -> bool:
    """Whether the short steps that `extrapolated` goes by are long enough for this placement's patterns to repeat."""
    return max(placement.wave or 1, placement.lookahead) <= 2


def extrapolated(footprint_at: Callable[[int], Footprint], micro_batches: int, offloaded_bytes: int) -> Footprint:
    """Estimates a long step's footprint from those of two short ones, whose programs are far quicker to build.

    Each further micro-batch nearly always takes as much of the device as the last did. Of the host it takes at most
    its `offloaded_bytes`, so that figure is an upper bound.
    """
    few, more = _SHORT_STEPS
    short, longer = footprint_at(few), footprint_at(more)
    further = micro_batches - more
    return longer._replace(
        slots=longer.slots + (longer.slots - short.slots) * further // (more - few),
        kept=longer.kept + (longer.kept - short.kept) * further // (more - few),
        host=longer.host + offloaded_bytes * further,
    )


def _most_kept(program: Program, profile: Profile) -> int:
    """Returns the peak bytes of kept activations and of gradient parts that wait to be summed.

    The running pass's own gradients are left out, since they count among its temporaries.
    """
    held = most = 0
    sizes = [layer.cost(program.placement.saving(index)).kept_bytes for index, layer in enumerate(profile.layers)]
    part_sizes = [size_of(Buffer(Role.PART, bundle), profile) for bundle in range(len(profile.bundles))]

    def parts_in(buffers: tuple[Buffer, ...]) -> int:
        return sum([part_sizes[buffer.owner] for buffer in buffers if buffer.role is Role.PART])

    for action in program.actions:
        if action.kind is Kind.FORWARD:
            held += sizes[action.index]
            most = max(most, held)
        elif action.kind is Kind.BACKWARD:
            most = max(most, held)
            held += parts_in(action.writes) - sizes[action.index]
        elif action.kind in (Kind.SUM, Kind.FINISH):
            held -= parts_in(action.reads)
    return most
