"""Spells a few settings out as a whole placement, with the memory that they leave filled by resident bundles."""

import bisect
import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from framework.plan.placement import MOST_PARTS, Placement, Request
from framework.plan.saving import Saving, Trade, levels_by_worth

_SMALL = 0.05  # of a frozen block's size: trained state up to this is always worth having resident


class Share(NamedTuple):
    """How the link and the CPU share the host's updates."""

    eighths: int = 0  # the link's
    previews: bool = False  # whether those are previewed, and not relayed
    defers: bool = False  # whether the CPU writes the moments of its own after the forward pass


NO_SHARE = Share()


@dataclass(frozen=True)
class Choice:
    """The settings that define a candidate. The search fills the memory that they leave."""

    kept: int = 0  # how many of the last blocks keep activations. Past their number, it counts on at the next level
    offload: bool = False
    lookahead: int = 2
    parts: int = MOST_PARTS
    waves_throughout: bool = False
    wave: int = 1
    spread: bool = False  # whether resident frozen blocks lie evenly among the others, and not first
    share: Share = NO_SHARE


class Candidates:
    """Makes one rank's placements from choices. `search.py` decides which to try."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._bundles = request.bundles
        self._candidate = functools.cache(self._filled)
        self._levels = functools.cache(self._levels_for)
        self._choice_of: dict[Placement, Choice] = {}

    @functools.cached_property
    def _frozen_blocks(self) -> list[int]:
        """The frozen bundles that are the largest of their blocks."""
        profile = self._request.profile
        by_block = [profile.bundles_of([block]) for block in self._request.blocks]
        largest = [max(own, key=lambda bundle: profile.bundles[bundle].count) for own in by_block if own]
        return [bundle for bundle in dict.fromkeys(largest) if not profile.bundles[bundle].trainable]

    def _first(self, choice: Choice, count: int) -> list[int]:
        """Returns the `count` bundles that the choice would rather have resident than any others."""
        if not choice.spread:
            return self._bundles[:count]
        bundles, frozen = self._request.profile.bundles, self._frozen_blocks
        others = [bundle for bundle in self._bundles if bundle not in frozen and not bundles[bundle].readable_in_place]
        # Small adapters and the head come first. Large adapters come last, since their state is 7 times their upload.
        small = _SMALL * bundles[frozen[0]].state_bytes
        first = [bundle for bundle in others if not bundles[bundle].trainable or bundles[bundle].state_bytes <= small]
        blocks = min(max(count - len(first), 0), len(frozen))
        spread = [frozen[at * len(frozen) // blocks] for at in range(blocks)]
        return [*first, *spread, *(bundle for bundle in others if bundle not in first)][:count]

    def _resident_count(self, choice: Choice) -> int:
        """Returns how many bundles fit on the device beside the choice.

        Trying a count means building a program, so the bundles' sizes tell which to try.
        """
        request, limit = self._request, len(self._bundles)
        bundles, held = request.profile.bundles, self._placed(choice, 0).held

        def state(count: int) -> int:
            return sum(bundles[bundle].state_bytes for bundle in self._first(choice, count))

        def growth(count: int) -> int:
            """A held bundle gives up its slot when it becomes resident."""
            freed = (bundles[bundle] for bundle in self._first(choice, count) if bundle in held)
            return state(count) - sum(bundle.weight_bytes for bundle in freed if bundle.shards == 1)

        counts = range(limit + 1)
        fitting, too_many = 0, limit + 1
        count = bisect.bisect_right(counts, request.room, key=state) - 1
        while too_many - fitting > 1:
            count = min(max(count, fitting + 1), too_many - 1)
            spare = request.spare(self._placed(choice, count))
            likely = bisect.bisect_right(counts, growth(count) + spare, key=growth) - 1
            if spare >= 0 and likely <= count:
                return count
            fitting, too_many = (count, too_many) if spare >= 0 else (fitting, count)
            count = likely if 0 <= likely < too_many else (fitting + too_many) // 2 if likely > 0 else 0
        return fitting

    def _filled(self, choice: Choice) -> Placement | None:
        """Fills the choice's spare memory with resident bundles. Returns None if it does not fit."""
        placement = self._placed(choice, self._resident_count(choice))
        if not self._request.fits(placement):
            return self._candidate(replace(choice, share=NO_SHARE)) if choice.share.eighths else None  # it needs slots
        self._choice_of.setdefault(placement, choice)
        return placement

    def _placed(self, choice: Choice, count: int) -> Placement:
        """Spells the choice out as a placement with `count` resident bundles."""
        profile, blocks = self._request.profile, self._request.blocks
        resident = frozenset(self._first(choice, count))
        levels = self._levels(choice.waves_throughout, choice.wave)
        saving = {blocks[-1 - rung % len(blocks)]: levels[rung // len(blocks)] for rung in range(choice.kept)}
        kept = frozenset(saving)
        on_host = [bundle for bundle in self._request.bundles if bundle not in resident]
        start = None  # the first layer that runs in waves, if any does
        if choice.waves_throughout:
            start = 0
        elif kept and self._keeps_in_waves(saving[blocks[-1]]):
            start = min(kept)
        placement = Placement(
            resident=resident,
            direct=frozenset(bundle for bundle in on_host if profile.bundles[bundle].readable_in_place),
            kept=kept,
            kept_matmuls=frozenset(block for block in kept if saving[block] is Saving.MATMULS),
            kept_narrow=frozenset(block for block in kept if saving[block] is Saving.NARROW),
            offloaded=frozenset(blocks) - kept if choice.offload else frozenset(),
            lookahead=choice.lookahead,
            parts=choice.parts,
            wave=None if start is None else choice.wave,
            wave_start=start or 0,
        )
        return self._sharing(self._holding(placement), choice.share)

    def _holding(self, placement: Placement) -> Placement:
        """Marks as held the weights that waves or kept activations need to stay in their slots."""
        layers = self._request.layers[placement.wave_start :] if placement.wave else placement.kept
        return replace(placement, held=frozenset(self._request.profile.bundles_of(layers)))

    def _levels_for(self, waves_throughout: bool, wave: int) -> list[Saving]:
        """Returns the levels that kept blocks go through, of those that all blocks offer."""
        request, profile = self._request, self._request.profile
        layers = [profile.layers[block] for block in request.blocks]
        weights = sum(profile.bundles[bundle].weight_bytes for bundle in profile.bundles_of(request.blocks))

        def trade(level: Saving) -> Trade:
            gain = sum(sum(layer.recomputing) - sum(layer.cost(level).passes) for layer in layers)
            activations = self._activation_bytes(level)
            if waves_throughout:  # which hold all weights and gradients anyway
                return Trade(wave * activations, gain)
            if self._keeps_in_waves(level):
                return Trade(weights + self._gradient_bytes + wave * activations, gain)
            return Trade(weights + request.micro_batches * activations, gain)

        offered = [level for level in Saving if all(level in layer.costs for layer in layers)]
        return levels_by_worth({level: trade(level) for level in offered if level is not Saving.NOTHING})

    def _keeps_in_waves(self, level: Saving) -> bool:
        """Whether kept blocks take less memory in waves.

        In waves a block keeps one micro-batch's activations, but holds its fp32 gradient throughout.
        """
        spared = (self._request.micro_batches - 1) * self._activation_bytes(level)
        return self._request.allows_waves and spared > self._gradient_bytes

    def _activation_bytes(self, level: Saving) -> int:
        """What all blocks save of one micro-batch."""
        return sum(self._request.profile.layers[block].cost(level).kept_bytes for block in self._request.blocks)

    @functools.cached_property
    def _gradient_bytes(self) -> int:
        """The size of all blocks' fp32 gradients."""
        profile = self._request.profile
        bundles = [profile.bundles[bundle] for bundle in profile.bundles_of(self._request.blocks)]
        return sum(4 * bundle.count for bundle in bundles if bundle.trainable)

    def _sharing(self, placement: Placement, share: Share) -> Placement:
        """Gives the link its share of the host's updates, spread evenly so that it and the CPU keep pace.

        Muon's are no part of it, since the planner relays them all. Nor can a bundle with no upload be previewed.
        """
        bundles = self._request.profile.bundles
        others = placement.resident | placement.direct if share.previews else placement.resident
        taken, owed = set(), 0.0
        for bundle in () if self._request.early else self._bundles:
            if bundle not in others and bundles[bundle].trainable and not bundles[bundle].matrices:
                owed += share.eighths / 8 * bundles[bundle].count
                if owed >= bundles[bundle].count / 2:
                    taken.add(bundle)
                    owed -= bundles[bundle].count
        relayed, previewed = (set(), taken) if share.previews else (taken, set())
        on_cpu = set(self._bundles) - placement.resident - taken if share.defers else ()
        deferred = frozenset(bundle for bundle in on_cpu if bundles[bundle].has_full_moments)
        return replace(placement, relayed=frozenset(relayed), previewed=frozenset(previewed), deferred=deferred)
