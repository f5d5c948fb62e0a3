"""The policy that searches for the fastest placement, by simulating candidates.

Spare device memory can buy two things. A resident bundle needs no CPU update, which the forward pass would wait for;
the first ones are worth most, since nothing has run yet to hide them. A kept block needs no recomputation; the last
ones are freed first. So a candidate names how many blocks to keep, and fills what is left with resident bundles.
Blocks are kept at the level of saving that gains most for its bytes, and move up a level only once all are kept.

Frozen weights have no update, and cost only their uploads. Where those are the limit, as with experts, resident blocks
are better spread among the streamed ones: the link then works ahead during each, and is never idle.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from framework.plan import fixed
from framework.plan.placement import MOST_PARTS, Placement, Request
from framework.plan.saving import Saving, Trade, levels_by_worth

_GAIN = 0.998  # a candidate must beat the best by this factor, so that noise does not buy complexity
_TOLERANCE = 0.99  # offloading may start this far behind, since the room that it leaves can make up for it
_BUSY = 0.97  # the share of a step in passes, above which the link is taken to be hidden
_SMALL = 0.05  # of a frozen block's size: trained state up to this is always worth having resident


def auto(request: Request) -> Iterator[Placement]:
    """Offers the fastest placement that the search finds, and then those of the fixed policies."""
    search = _Search(request)
    if (best := search.best()) is not None:
        yield best
    yield from _fixed_placements(request)  # so that a refusal names the least that would do


def _fixed_placements(request: Request) -> Iterator[Placement]:
    """Yields, for `direct` and `on_demand`, the first placement that fits, or else the most frugal."""
    for policy in (fixed.direct, fixed.on_demand):
        first_fit = next(filter(request.fits, policy(request)), None)
        yield first_fit or fixed.most_frugal(policy, request)


@dataclass(frozen=True)
class _Choice:
    """The settings that define a candidate. The search fills the memory that they leave."""

    kept: int = 0  # how many of the last blocks keep activations. Past their number, it counts on at the next level
    offload: bool = False
    lookahead: int = 2
    parts: int = MOST_PARTS
    waves_throughout: bool = False
    wave: int = 1
    spread: bool = False  # whether resident frozen blocks lie evenly among the others, and not first
    relayed: int = 0  # how many eighths of the host's updates the link takes


class _Search:
    """A greedy search over one rank's placements, from a few starting points."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._bundles = request.bundles
        self._candidate = functools.cache(self._filled)
        self._levels = functools.cache(self._levels_for)
        self._choice_of: dict[Placement, _Choice] = {}

    def best(self) -> Placement | None:
        """Returns the fastest placement found, or None if none fits."""
        request = self._request
        # No fixed policy may be faster. With nothing resident, it also shows how the CPU and the link best share the
        # updates, which is much the same for every candidate.
        plain = next(filter(request.fits, _fixed_placements(request)), None)
        relayed = 0
        if plain:
            relayed = self._best_eighths(lambda eighths: self._relaying(plain, eighths), start=0)
        best = self._best_near(relayed)
        # Where the winner wants another share after all, so may those that it beat.
        if best and abs((tuned := self._choice_of[best].relayed) - relayed) > 1:
            best = self._fastest([best, self._best_near(tuned)])
        best = self._fastest([best and self._fewest_offloaded(best), plain and self._relaying(plain, relayed)])
        if best and self._frozen_blocks and self._is_held_up(best, _BUSY):
            return self._fastest([best, *self._spread_out(relayed)])
        return best

    def _best_near(self, relayed: int) -> Placement | None:
        """Compares candidates that have this share of relays, and then tunes the winner's."""
        request = self._request
        starts = [self._way_to_save_inputs(_Choice(relayed=relayed))]
        # One micro-batch at a time needs room for every fp32 gradient at once, but for far fewer activations.
        if request.allows_waves and request.micro_batches > 1:
            starts.append(_Choice(waves_throughout=True, relayed=relayed))
        # Replicas gather in the first wave and scatter in the last, and a longer wave hides more of that.
        if request.allows_waves and request.micro_batches > 2 and request.profile.bundles[0].shards > 1:
            starts.append(replace(starts[0], wave=2))
        found = [self._candidate(_Choice(relayed=relayed)), *map(self._with_kept_blocks, starts)]
        found.append(self._candidate(replace(starts[0], relayed=0)))  # the relays' slots may be worth more as state
        best = self._fastest(found)
        return best and self._with_tuned_relays(best)

    def _with_tuned_relays(self, placement: Placement) -> Placement:
        choice = self._choice_of[placement]

        def relaying(eighths: int) -> Placement | None:
            return self._candidate(replace(choice, relayed=eighths))

        return relaying(self._best_eighths(relaying, choice.relayed)) or placement

    def _is_held_up(self, placement: Placement, busy: float) -> bool:
        """Whether passes take less than this share of the step."""
        request, layers = self._request, self._request.profile.layers
        # In a pipeline, the head may see only some of the micro-batches here.
        own = request.layers if len(request.layers) == len(layers) else request.blocks
        passes = sum(sum(layers[at].cost(placement.saving(at)).passes) for at in own)
        return request.seconds(placement) * busy > request.micro_batches * passes

    def _spread_out(self, relayed: int) -> Iterator[Placement | None]:
        """Yields placements that spend all spare memory on frozen blocks, spread out to keep the link busy."""
        for lookahead in (1, 2):
            # An offloaded input crosses the link once each way, but a streamed weight goes up twice.
            choice = _Choice(lookahead=lookahead, spread=True, relayed=relayed)
            placement = self._candidate(replace(choice, offload=True))
            exceeds = placement and self._request.host_excess(placement)
            if placement and not exceeds:
                yield self._fewest_offloaded(self._with_tuned_relays(placement))
            # With a disk, offloaded inputs displace weights from host memory, which may cost more than they save.
            if exceeds or self._request.may_spill:
                yield self._candidate(choice)

    @functools.cached_property
    def _frozen_blocks(self) -> list[int]:
        """The frozen bundles that are the largest of their blocks."""
        profile = self._request.profile
        by_block = [profile.bundles_of([block]) for block in self._request.blocks]
        largest = [max(own, key=lambda bundle: profile.bundles[bundle].count) for own in by_block if own]
        return [bundle for bundle in dict.fromkeys(largest) if not profile.bundles[bundle].trainable]

    def _first(self, choice: _Choice, count: int) -> list[int]:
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

    def _way_to_save_inputs(self, staying: _Choice) -> _Choice:
        """Chooses whether the search starts with saved inputs on the device or on the host.

        Offloading leaves more room to search in, and what turns out not to need it is taken back afterwards.
        """
        request = self._request
        offloading = replace(staying, offload=True)
        with_offload, without = self._candidate(offloading), self._candidate(staying)
        if with_offload is None:
            return replace(offloading, lookahead=1, parts=1) if without is None else staying
        if without is None:
            return offloading
        slower = request.seconds(with_offload) * _TOLERANCE > request.seconds(without)
        return staying if slower or request.host_excess(with_offload) else offloading

    def _with_kept_blocks(self, start: _Choice) -> Placement | None:
        """Trades resident bundles for kept blocks, for as long as that is faster."""
        if self._candidate(start) is None:
            return None
        blocks = len(self._request.blocks)
        rungs = blocks * len(self._levels(start.waves_throughout, start.wave))

        def most_beside(resident: int) -> int:
            return _most_that_fit(
                rungs, lambda kept: self._request.spare(self._placed(replace(start, kept=kept), resident))
            )

        free = most_beside(self._resident_count(start))  # so many can be kept without displacing a bundle
        most = rungs if free == rungs else most_beside(0)
        counts = {free + round((most - free) * share) for share in (0, 0.25, 0.5, 0.75, 1)}
        counts |= {count for count in range(0, rungs, blocks or 1) if free < count < most}  # where a level is full
        best = self._while_faster(self._candidate(replace(start, kept=kept)) for kept in sorted(counts))
        # Even the blocks that displace no bundle may take the relays' room.
        return self._fastest([self._candidate(start), best])

    def _resident_count(self, choice: _Choice) -> int:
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

    def _filled(self, choice: _Choice) -> Placement | None:
        """Fills the choice's spare memory with resident bundles. Returns None if it does not fit."""
        placement = self._placed(choice, self._resident_count(choice))
        if not self._request.fits(placement):
            return self._candidate(replace(choice, relayed=0)) if choice.relayed else None  # the relays need slots
        self._choice_of.setdefault(placement, choice)
        return placement

    def _placed(self, choice: _Choice, count: int) -> Placement:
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
            relayed=self._relayed(resident, choice.relayed),
            kept=kept,
            kept_matmuls=frozenset(block for block in kept if saving[block] is Saving.MATMULS),
            kept_narrow=frozenset(block for block in kept if saving[block] is Saving.NARROW),
            offloaded=frozenset(blocks) - kept if choice.offload else frozenset(),
            lookahead=choice.lookahead,
            parts=choice.parts,
            wave=None if start is None else choice.wave,
            wave_start=start or 0,
        )
        return self._holding(placement)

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

    def _best_eighths(self, relaying: Callable[[int], Placement | None], start: int) -> int:
        """Gives the link a larger or smaller share of the updates, for as long as that helps, and returns the share."""
        best = start
        for step in (1, -1) if start else (2, 1, -1):
            for eighths in range(best + step, 9 if step > 0 else -1, step):
                current = relaying(best)
                if not current or (step > 0 and not self._is_held_up(current, _GAIN)):
                    break
                other = relaying(eighths)
                if other != current:  # with few bundles, several shares come to the same
                    if self._fastest([current, other]) == current:
                        break
                    best = eighths
        return best

    def _relaying(self, placement: Placement, eighths: int) -> Placement | None:
        """Returns the placement with that share of relays, or None if their slots do not fit."""
        relaying = replace(placement, relayed=self._relayed(placement.resident, eighths))
        return relaying if self._request.fits(relaying) else None

    def _relayed(self, resident: frozenset[int], eighths: int) -> frozenset[int]:
        """Chooses a share of the host's updates, spread evenly so that the CPU and the link keep pace.

        Muon's are no part of it, since the planner relays them all.
        """
        bundles = self._request.profile.bundles
        relayed, owed = set(), 0.0
        for bundle in () if self._request.early else self._bundles:
            if bundle not in resident and bundles[bundle].trainable and not bundles[bundle].matrices:
                owed += eighths / 8 * bundles[bundle].count
                if owed >= bundles[bundle].count / 2:
                    relayed.add(bundle)
                    owed -= bundles[bundle].count
        return frozenset(relayed)

    def _fewest_offloaded(self, placement: Placement) -> Placement:
        """Takes the last blocks' saved inputs back onto the device, as many as fit."""
        blocks = sorted(placement.offloaded)

        def staying(count: int) -> Placement:
            return replace(placement, offloaded=frozenset(blocks[: len(blocks) - count]))

        return staying(_most_that_fit(len(blocks), lambda count: self._request.spare(staying(count))))

    def _while_faster(self, candidates: Iterable[Placement | None]) -> Placement | None:
        """Walks the candidates until one is no better than the one before, and returns the best."""
        best = None
        for candidate in candidates:
            if candidate is None or candidate == best:
                continue
            if self._fastest([best, candidate]) is not candidate:
                break
            best = candidate
        return best

    def _fastest(self, candidates: Iterable[Placement | None]) -> Placement | None:
        """Returns the candidate that exceeds the host's budget least, and among those the fastest."""
        request = self._request
        best, score = None, (math.inf, math.inf)
        for candidate in filter(None, candidates):
            excess, seconds = request.host_excess(candidate), request.seconds(candidate)
            if (excess, seconds / _GAIN) < score:
                best, score = candidate, (excess, seconds)
        return best


def _most_that_fit(limit: int, spare: Callable[[int], float]) -> int:
    """The largest count up to `limit` that fits, or 0. Memory grows about evenly with it, so guesses interpolate."""
    if spare(limit) >= 0:
        return limit
    if spare(0) < 0:
        return 0
    low, high = 0, limit
    while high - low > 1:
        stride = int((high - low) * spare(low) / (spare(low) - spare(high)))
        guess = low + max(stride, 1)
        if spare(guess) >= 0:
            low = guess
        else:
            high = guess
    return low
