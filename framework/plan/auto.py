"""The policy that searches for the fastest placement, by simulating candidates.

Spare device memory can buy two things. A resident bundle needs no CPU update, which the forward pass would wait for;
the first ones are worth most, since nothing has run yet to hide them. A kept block needs no recomputation; the last
ones are freed first. So a candidate names how many blocks to keep, and fills what is left with resident bundles.

Frozen weights have no update, and cost only their uploads. Where those are the limit, as with experts, resident blocks
are better spread among the streamed ones: the link then works ahead during each, and is never idle.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from framework.plan import fixed
from framework.plan.placement import MOST_PARTS, Placement, Request

_GAIN = 0.998  # a candidate must beat the best by this factor, so that noise does not buy complexity
_TOLERANCE = 0.99  # offloading may start this far behind, since the room that it leaves can make up for it
_EIGHTHS = (2, 4, 6, 8)  # of the updates that are relayed
_BUSY = 0.97  # the share of a step in passes, above which the link is taken to be hidden
_SMALL = 0.05  # of a frozen block's size: trained state up to this is always worth having resident


def auto(request: Request) -> Iterator[Placement]:
    """Offers the fastest placement that the search finds, and then those of the fixed policies."""
    search = _Search(request)
    if (best := search.best()) is not None:
        yield best
    yield from _fixed_placements(request)  # so that a refusal names the least that would do


def _fixed_placements(request: Request) -> list[Placement]:
    """Returns, for `direct` and `on_demand`, the first placement that fits, or else the most frugal."""
    placements = []
    for policy in (fixed.direct, fixed.on_demand):
        first_fit = next(filter(request.fits, policy(request)), None)
        placements.append(first_fit or fixed.most_frugal(policy, request))
    return placements


@dataclass(frozen=True)
class _Choice:
    """The settings that define a candidate. The search fills the memory that they leave."""

    kept: int = 0  # how many of the last blocks keep their activations
    offload: bool = False
    lookahead: int = 2
    parts: int = MOST_PARTS
    waves_throughout: bool = False
    wave: int = 1
    spread: bool = False  # whether resident frozen blocks lie evenly among the others, and not first


class _Search:
    """A greedy search over one rank's placements, from a few starting points."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._bundles = request.bundles
        self._candidate = functools.cache(self._filled)

    def best(self) -> Placement | None:
        """Returns the fastest placement found, or None if none fits."""
        request = self._request
        starts = [self._way_to_save_inputs()]
        # One micro-batch at a time needs room for every fp32 gradient at once, but for far fewer activations.
        if request.allows_waves and request.micro_batches > 1:
            starts.append(_Choice(waves_throughout=True))
        # Replicas gather in the first wave and scatter in the last, and a longer wave hides more of that.
        if request.allows_waves and request.micro_batches > 2 and request.profile.bundles[0].shards > 1:
            starts.append(replace(starts[0], wave=2))
        # No fixed policy may be faster.
        plain = next(filter(request.fits, _fixed_placements(request)), None)
        found = [self._candidate(_Choice()), *map(self._with_kept_blocks, starts)]
        best = self._fastest([*found, plain and self._with_relays(plain)])
        if best and self._frozen_blocks and self._is_held_up(best):
            return self._fastest([best, *self._spread_out()])
        return best

    def _is_held_up(self, placement: Placement) -> bool:
        """Whether the step takes notably longer than its passes do."""
        request, layers = self._request, self._request.profile.layers
        passes = (layers[at].keeping if at in placement.kept else layers[at].recomputing for at in request.layers)
        return request.seconds(placement) * _BUSY > request.micro_batches * sum(map(sum, passes))

    def _spread_out(self) -> Iterator[Placement | None]:
        """Yields placements that spend all spare memory on frozen blocks, spread out to keep the link busy."""
        for lookahead in (1, 2):
            # An offloaded input crosses the link once each way, but a streamed weight goes up twice.
            placement = self._candidate(_Choice(offload=True, lookahead=lookahead, spread=True))
            exceeds = placement and self._request.host_excess(placement)
            if placement and not exceeds:
                yield self._fewest_offloaded(placement)
            # With a disk, offloaded inputs displace weights from host memory, which may cost more than they save.
            if exceeds or self._request.may_spill:
                yield self._candidate(_Choice(lookahead=lookahead, spread=True))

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

    def _way_to_save_inputs(self) -> _Choice:
        """Chooses whether the search starts with saved inputs on the device or on the host.

        Offloading leaves more room to search in, and what turns out not to need it is taken back afterwards.
        """
        request = self._request
        staying, offloading = _Choice(), _Choice(offload=True)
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
        resident = len(self._resident_of(start))

        def most_beside(resident: int) -> int:
            return _most_that_fit(
                blocks, lambda kept: self._request.spare(self._placed(replace(start, kept=kept), resident))
            )

        free = most_beside(resident)  # so many can be kept without displacing a bundle
        most = most_beside(0)
        counts = sorted({free + round((most - free) * share) for share in (0, 0.25, 0.5, 0.75, 1)})
        best = self._while_faster(self._candidate(replace(start, kept=kept)) for kept in counts)
        # Even the blocks that displace no bundle may take the relays' room.
        return self._fastest(self._fewest_offloaded(found) for found in (self._candidate(start), best) if found)

    def _resident_of(self, choice: _Choice) -> list[int]:
        """Returns as many bundles as fit on the device beside the choice."""
        count = _most_that_fit(len(self._bundles), lambda count: self._request.spare(self._placed(choice, count)))
        return self._first(choice, count)

    def _filled(self, choice: _Choice) -> Placement | None:
        """Fills the choice's spare memory with resident bundles and relays. Returns None if it does not fit."""
        placement = self._placed(choice, len(self._resident_of(choice)))
        return self._with_relays(placement) if self._request.fits(placement) else None

    def _placed(self, choice: _Choice, count: int) -> Placement:
        """Spells the choice out as a placement with `count` resident bundles."""
        profile, blocks = self._request.profile, self._request.blocks
        resident = frozenset(self._first(choice, count))
        kept = frozenset(blocks[len(blocks) - choice.kept :])
        on_host = [bundle for bundle in self._request.bundles if bundle not in resident]
        start = None  # the first layer that runs in waves, if any does
        if choice.waves_throughout:
            start = 0
        elif kept and self._keeps_in_waves:
            start = min(kept)
        placement = Placement(
            resident=resident,
            direct=frozenset(bundle for bundle in on_host if profile.bundles[bundle].readable_in_place),
            kept=kept,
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

    @functools.cached_property
    def _keeps_in_waves(self) -> bool:
        """Whether kept blocks take less memory in waves.

        In waves a block keeps one micro-batch's activations, but holds its fp32 gradient throughout.
        """
        request, profile = self._request, self._request.profile
        bundles = [profile.bundles[bundle] for bundle in profile.bundles_of(request.blocks)]
        spared = (request.micro_batches - 1) * sum(profile.layers[block].kept_bytes for block in request.blocks)
        gradient_bytes = sum(4 * bundle.count for bundle in bundles if bundle.trainable)
        return request.allows_waves and spared > gradient_bytes

    def _with_relays(self, placement: Placement) -> Placement | None:
        """Gives the link more and more of the updates, for as long as that helps."""
        if self._request.early:
            return placement
        shares = {placement: 0}

        def relaying(eighths: int) -> Placement | None:
            if candidate := self._relaying(placement, eighths / 8):
                shares.setdefault(candidate, eighths)
            return candidate

        best = self._while_faster(itertools.chain([placement], map(relaying, _EIGHTHS))) or placement
        neighbours = [relaying(eighths) for eighths in (shares[best] - 1, shares[best] + 1) if 0 < eighths < 8]
        return self._fastest([best, *neighbours])

    def _relaying(self, placement: Placement, share: float) -> Placement | None:
        """Relays a share of the host's updates, spread evenly so that the CPU and the link keep pace."""
        bundles = self._request.profile.bundles
        resident = [bundle for bundle in self._bundles if bundle in placement.resident]
        while True:
            relayed, owed = set(), 0.0
            for bundle in self._bundles:
                if bundle not in placement.resident and bundles[bundle].trainable:
                    owed += share * bundles[bundle].count
                    if owed >= bundles[bundle].count / 2:
                        relayed.add(bundle)
                        owed -= bundles[bundle].count
            candidate = replace(placement, relayed=frozenset(relayed))
            if self._request.fits(candidate):
                return candidate
            if not resident:
                return None
            # The relays need slots.
            placement = replace(placement, resident=placement.resident - {resident.pop()})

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
