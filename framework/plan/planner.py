"""Chooses a rank's placement within its budget, and builds its programs."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from framework.errors import HeadraceError
from framework.garbage import collector_paused
from framework.plan.ownership import Owners
from framework.plan.passes.checker import check
from framework.plan.passes.decoding import with_decoding
from framework.plan.passes.deferring import with_deferred_updates
from framework.plan.passes.expand import Expansion
from framework.plan.passes.footprint import Footprint, extrapolated, footprint_of, grows_evenly, slot_offsets
from framework.plan.passes.pacing import with_paced_updates
from framework.plan.passes.slots import assign_slots
from framework.plan.passes.spilling import fewest_to_spill, spillable, with_reads
from framework.plan.passes.splitting import with_weights_turns
from framework.plan.passes.waits import add_waits
from framework.plan.placement import Placement, Policy, Request
from framework.plan.profile import Profile, Rates
from framework.plan.program import Channel, Program
from framework.plan.schedules import SCHEDULES, Schedule, in_waves
from framework.plan.simulator import simulate
from framework.sizes import format_size

_CACHED_PROGRAMS = 16  # during a search
_LONG_STEP = 24  # micro-batches, from which on two short programs and a few whole ones are less work


@dataclass(frozen=True)
class Room:
    """The memory that a rank may use, in bytes, and the speeds of its hardware. None means no limit, or unknown."""

    budget: int | None = None  # on the device
    workspace: int = 0  # the part of it that goes to temporaries and to whatever is there already
    host: int | None = None
    rates: Rates | None = None
    device_is_host: bool = False
    spill_above: int | None = None  # the host memory past which frozen weights go to the disk, if there is one

    def host_need(self, footprint: Footprint) -> int:
        """Returns the host memory that a footprint takes. On the CPU or with unified memory, that is all of it."""
        return footprint.host + (footprint.device + self.workspace) * self.device_is_host


@dataclass(frozen=True)
class Plan:
    """One rank's programs, and the memory that they take.

    The two programs never run together, so they lay out their slots in the same memory.
    """

    training: Program
    evaluation: Program
    footprint: Footprint


@dataclass(frozen=True)
class Planner:
    """Builds and prices the programs of one layout: a model, its owners, a schedule and a round size."""

    profile: Profile
    owners: Owners
    micro_batches: int  # of each replica, in one round
    schedule: Schedule
    early: bool = False
    rounds: int = 1  # of a step
    trains: bool = True  # if not, the training program is that of an evaluation too
    paces_updates: bool = False  # whether each CPU update waits until shortly before it is needed

    def __post_init__(self) -> None:
        object.__setattr__(self, "profile", self.profile.sharded(self.owners))

    def choose(self, rank: int, policy: Policy, room: Room) -> Placement:
        """Returns the first of the policy's placements that fits the room, or raises with the remedies."""
        # A search makes millions of small tuples, for which Python would scan all of torch's objects again and again.
        with collector_paused():
            # A search first spares itself evaluation's programs, which hardly ever need more slots than training's,
            # and most of a long step's.
            placement = self._first_to_fit(rank, policy, room, exact=False)
            if room.budget is None or self.footprint(rank, placement).device <= room.budget - room.workspace:
                return placement
            return self._first_to_fit(rank, policy, room, exact=True)

    def _first_to_fit(self, rank: int, policy: Policy, room: Room, exact: bool) -> Placement:
        layers = self.owners.layers_of(rank)
        bundles = frozenset(self.profile.bundles_of(layers))
        # A gradient that is summed across positions comes last, so there is nothing for its update to run under.
        may_be_early = frozenset(
            bundle
            for bundle in bundles
            if self.profile.bundles[bundle].trainable
            and not self.owners.spans_positions(self.profile.bundles[bundle].layers)
        )
        muons = frozenset(bundle for bundle in bundles if self.profile.bundles[bundle].matrices)

        def settled(placement: Placement) -> Placement:
            """Applies what the job decides and a policy does not: how updates can run, and holding one stage."""
            relayed = placement.relayed | (muons - placement.resident)
            previewed = placement.previewed - muons
            deferred = frozenset(
                bundle for bundle in placement.deferred if self.profile.bundles[bundle].has_full_moments
            )
            late = placement.resident | placement.relayed | previewed | deferred
            early = may_be_early - late if self.early else frozenset()
            held = bundles if self.schedule.one_stage else placement.held
            placement = replace(placement, relayed=relayed, previewed=previewed, deferred=deferred)
            return replace(placement, early=early, held=held, on_disk=frozenset())

        @functools.lru_cache(_CACHED_PROGRAMS)
        def laid_out(placement: Placement) -> Program:
            program = self._laid_out(rank, settled(placement), training=True)
            if room.spill_above is None:
                return program
            in_memory = self._footprint(program, evaluation_slots(_for_evaluation(placement)))
            candidates = [bundle for bundle in spillable(self.profile, layers) if bundle not in placement.resident]
            on_disk = fewest_to_spill(self.profile, candidates, room.host_need(in_memory) - room.spill_above)
            return with_reads(program, self.profile, on_disk)

        @functools.cache
        def evaluation_slots(placement: Placement) -> int:
            if not exact:
                return 0
            return slot_offsets(self._laid_out(rank, settled(placement), training=False))[-1]

        @functools.cache
        def footprint(placement: Placement) -> Footprint:
            return self._footprint(laid_out(placement), evaluation_slots(_for_evaluation(placement)))

        @functools.cache
        def rough_footprint(placement: Placement) -> Footprint:
            if exact or not self._is_long_and_even or room.spill_above is not None or not grows_evenly(placement):
                return footprint(placement)
            return self._extrapolated_footprint(rank, settled(placement))

        size = math.inf if room.budget is None else room.budget - room.workspace

        def spare(placement: Placement) -> float:
            return size if room.budget is None else size - rough_footprint(placement).device

        def host_excess(placement: Placement) -> int:
            if room.host is None or room.host_need(rough_footprint(placement)) <= room.host:
                return 0
            return max(room.host_need(footprint(placement)) - room.host, 0)

        @functools.cache
        def seconds(placement: Placement) -> float:
            assert room.rates is not None
            program = _with_waits(laid_out(placement))
            return simulate([program], self.profile, [room.rates])[0].seconds

        refused = []
        waves = self.owners.depth == 1 and not self.schedule.one_stage and not self.profile.pooled
        questions = spare, host_excess, seconds
        may_spill = room.spill_above is not None
        request = Request(self.profile, layers, waves, self.micro_batches, self.early, *questions, may_spill, size)
        for placement in policy(request):
            if request.fits(placement):
                chosen = laid_out(placement).placement if may_spill else settled(placement)
                laid_out.cache_clear()  # or the collector would scan these programs before it freed them
                return chosen
            refused.append(placement)
        need = min(self.footprint(rank, settled(placement)).device for placement in refused) + room.workspace
        remedies = "use swap=auto, " if refused[-1].resident else ""
        remedies += "use schedule=looped, " if self.schedule.one_stage or self.schedule.fills_bubbles else ""
        # Rounds make the batch size free, but a router loss allows none.
        remedies += "set model.router_loss=0, lower train.batch_size, " if self.profile.pooled else ""
        raise HeadraceError(
            f"Rank {rank} needs at least {format_size(need)} of GPU memory, of which {format_size(room.workspace)} is "
            f"workspace, but has {format_size(room.budget or 0)}. Raise swap.gpu_memory, {remedies}"
            "or lower train.micro_batch_size or data.seq_len."
        )

    def footprint(self, rank: int, placement: Placement) -> Footprint:
        """Returns the memory that the rank would take with this placement."""
        evaluation_slots = slot_offsets(self._laid_out(rank, placement, training=False))[-1]
        return self._footprint(self._laid_out(rank, placement, training=True), evaluation_slots)

    def least_state(self, rank: int) -> int:
        """Returns the bytes that the rank's bundles take, wherever they are placed."""
        bundles = [self.profile.bundles[bundle] for bundle in self.profile.bundles_of(self.owners.layers_of(rank))]
        total = sum(bundle.state_bytes for bundle in bundles)
        if self.early:  # no gradient is stored
            total -= sum(bundle.shard_bytes for bundle in bundles if bundle.trainable)
        return total

    def channels(self) -> set[Channel]:
        """Returns the channels between all ranks. They do not depend on the placements."""
        programs = (self._laid_out(rank, Placement(), training=True) for rank in self.owners.ranks)
        return {lane for program in programs for lane in program.lanes if isinstance(lane, Channel)}

    def plans(self, placements: Sequence[Placement]) -> list[Plan]:
        """Builds a plan for every rank from a placement for each position, and proves the programs sound."""
        plans = [self.plan(rank, placements[rank // self.owners.replicas]) for rank in self.owners.ranks]
        check([plan.training for plan in plans], self.profile)
        check([plan.evaluation for plan in plans], self.profile)
        return plans

    def plan(self, rank: int, placement: Placement) -> Plan:
        """Builds one rank's plan, which only `plans` checks."""
        training = _with_waits(self._laid_out(rank, placement, training=True))
        evaluation = _with_waits(self._laid_out(rank, placement, training=False))
        return Plan(training, evaluation, self._footprint(training, slot_offsets(evaluation)[-1]))

    def _laid_out(self, rank: int, placement: Placement, training: bool) -> Program:
        """Builds the rank's program with its actions and slots, but with no waits yet."""
        training = training and self.trains
        placement = placement if training else _for_evaluation(placement)
        turns = self.schedule.turns(self.owners, rank, self.micro_batches)
        turns = in_waves(turns, placement.wave, placement.wave_start)
        turns = [turn for turn in turns if training or turn.forward]
        turns = with_weights_turns(turns, self.profile, placement)
        in_rounds, fills_bubbles = self.rounds > 1, self.schedule.fills_bubbles
        expansion = Expansion(self.profile, self.owners, rank, turns, placement, training, in_rounds, fills_bubbles)
        listed = expansion.by_turn()
        if training and self.paces_updates and placement.lookahead:
            listed = with_paced_updates(listed, self.profile, rank // self.owners.replicas / self.owners.depth)
        listed = with_deferred_updates(listed, placement)
        listed = with_decoding(listed, self.profile, placement)
        actions, slots, slot_of = assign_slots(listed, self.profile)
        program = Program(rank, placement, tuple(actions), tuple(slots), slot_of, self.micro_batches)
        return with_reads(program, self.profile, placement.on_disk)

    @property
    def _is_long_and_even(self) -> bool:
        """Whether a step has many micro-batches, and treats them alike. A user's schedule may not."""
        return self.micro_batches >= _LONG_STEP and self.owners.depth == 1 and self.schedule in SCHEDULES.values()

    def _extrapolated_footprint(self, rank: int, placement: Placement) -> Footprint:
        def footprint_at(count: int) -> Footprint:
            return self._footprint(replace(self, micro_batches=count)._laid_out(rank, placement, training=True), 0)

        offloaded = sum(self.profile.layers[layer].input_bytes for layer in placement.offloaded)
        return extrapolated(footprint_at, self.micro_batches, offloaded)

    def _footprint(self, training: Program, evaluation_slots: int) -> Footprint:
        return footprint_of(training, self.profile, self.owners.layers_of(training.rank), evaluation_slots)


def _for_evaluation(placement: Placement) -> Placement:
    """Returns the placement without the choices that only serve a backward pass."""
    none = frozenset[int]()
    recomputing = replace(placement, kept=none, kept_matmuls=none, kept_narrow=none, previewed=none, deferred=none)
    return replace(recomputing, held=none, offloaded=none, parts=1, wave=None, wave_start=0)


def _with_waits(program: Program) -> Program:
    return replace(program, actions=add_waits(program.actions, program.slot_of))
