"""The policy that searches for the fastest placement, by simulating candidates.

Spare device memory can buy two things. A resident bundle needs no CPU update, which the forward pass would wait for;
the first ones are worth most, since nothing has run yet to hide them. A kept block needs no recomputation; the last
ones are freed first. So a candidate names how many blocks to keep, and fills what is left with resident bundles.
Blocks are kept at the level of saving that gains most for its bytes, and move up a level only once all are kept.

Frozen weights have no update, and cost only their uploads. Where those are the limit, as with experts, resident blocks
are better spread among the streamed ones: the link then works ahead during each, and is never idle.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from framework.plan import fixed
from framework.plan.auto.candidates import Candidates, Choice
from framework.plan.placement import Placement, Request

_GAIN = 0.998  # a candidate must beat the best by this factor, so that noise does not buy complexity
_TOLERANCE = 0.99  # offloading may start this far behind, since the room that it leaves can make up for it
_BUSY = 0.97  # the share of a step in passes, above which the link is taken to be hidden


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


class _Search(Candidates):
    """A greedy search over one rank's placements, from a few starting points."""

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
        starts = [self._way_to_save_inputs(Choice(relayed=relayed))]
        # One micro-batch at a time needs room for every fp32 gradient at once, but for far fewer activations.
        if request.allows_waves and request.micro_batches > 1:
            starts.append(Choice(waves_throughout=True, relayed=relayed))
        # Replicas gather in the first wave and scatter in the last, and a longer wave hides more of that.
        if request.allows_waves and request.micro_batches > 2 and request.profile.bundles[0].shards > 1:
            starts.append(replace(starts[0], wave=2))
        found = [self._candidate(Choice(relayed=relayed)), *map(self._with_kept_blocks, starts)]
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
            choice = Choice(lookahead=lookahead, spread=True, relayed=relayed)
            placement = self._candidate(replace(choice, offload=True))
            exceeds = placement and self._request.host_excess(placement)
            if placement and not exceeds:
                yield self._fewest_offloaded(self._with_tuned_relays(placement))
            # With a disk, offloaded inputs displace weights from host memory, which may cost more than they save.
            if exceeds or self._request.may_spill:
                yield self._candidate(choice)

    def _way_to_save_inputs(self, staying: Choice) -> Choice:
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

    def _with_kept_blocks(self, start: Choice) -> Placement | None:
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
