"""Chooses each rank's placement within its budget, and builds its programs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from framework.errors import HeadraceError
from framework.plan.checker import check
from framework.plan.expand import Expansion
from framework.plan.ownership import Owners, layers_of
from framework.plan.policies import Placement, Policy
from framework.plan.profile import Profile
from framework.plan.program import Program, Role
from framework.plan.schedules import Schedule
from framework.plan.slots import assign_slots, size_of
from framework.plan.waits import add_waits
from framework.sizes import format_size, round_up

SLOT_ALIGNMENT = 512


@dataclass(frozen=True)
class Room:
    """A rank's device memory."""

    budget: int | None = None
    workspace: int = 0  # the part that goes to temporaries and to whatever is there already


@dataclass(frozen=True)
class Plan:
    """One rank's. Its two programs never run together, and lay out their slots in the same memory."""

    training: Program
    evaluation: Program
    slot_bytes: int
    device_bytes: int  # slots and resident state
    host_bytes: int


def slot_offsets(program: Program) -> list[int]:
    """Where each slot starts, followed by where the last one ends."""
    return [0, *itertools.accumulate(round_up(size, SLOT_ALIGNMENT) for size in program.slots)]


def make_plans(
    profile: Profile, owners: Owners, micro_batches: int, schedule: Schedule, policy: Policy, rooms: Sequence[Room]
) -> list[Plan]:
    """A checked plan for every rank."""
    plans = []
    for rank, room in enumerate(rooms):
        needs = []
        for placement in policy(profile, layers_of(owners, rank)):
            plan = make_plan(profile, owners, rank, micro_batches, schedule, placement)
            needs.append(plan.device_bytes + room.workspace)
            if room.budget is None or needs[-1] <= room.budget:
                plans.append(plan)
                break
        else:
            streaming = "use swap=prefetch, " if placement.resident else ""
            raise HeadraceError(
                f"Rank {rank} needs at least {format_size(min(needs))} of GPU memory, of which "
                f"{format_size(room.workspace)} is workspace, but has {format_size(room.budget or 0)}. Raise "
                f"swap.gpu_memory, {streaming}or lower train.micro_batch_size, train.batch_size or data.seq_len."
            )
    check([plan.training for plan in plans], profile)
    check([plan.evaluation for plan in plans], profile)
    return plans


def make_plan(
    profile: Profile, owners: Owners, rank: int, micro_batches: int, schedule: Schedule, placement: Placement
) -> Plan:
    def program(training: bool) -> Program:
        turns = [turn for turn in schedule(owners, rank, micro_batches) if training or turn.forward]
        expansion = Expansion(profile, owners, rank, turns, placement, training)
        actions, slots, slot_of = assign_slots(expansion.by_turn(), profile)
        return Program(rank, placement, add_waits(actions, slot_of), tuple(slots), slot_of)

    training, evaluation = program(True), program(False)
    slot_bytes = max(slot_offsets(training)[-1], slot_offsets(evaluation)[-1])
    state = {bundle: profile.bundles[bundle].state_bytes for bundle in profile.bundles_of(layers_of(owners, rank))}
    resident = sum(state[bundle] for bundle in placement.resident)
    offloaded = [buffer for action in training.actions for buffer in action.writes if buffer.role is Role.STORED_INPUT]
    host_bytes = sum(state.values()) - resident + sum(size_of(buffer, profile) for buffer in offloaded)
    return Plan(training, evaluation, slot_bytes, slot_bytes + resident, host_bytes)
