"""The policy that searches for the fastest placement, by simulating candidates.

Spare device memory can buy two things. A resident bundle needs no CPU update, which the forward pass would wait for;
the first ones are worth most, since nothing has run yet to hide them. A kept block needs no recomputation; the last
ones are freed first. So a candidate names how many blocks to keep, and fills what is left with resident bundles.
Blocks are kept at the level of saving that gains most for its bytes, and move up a level only once all are kept.

Frozen weights have no update, and cost only their uploads. Where those are the limit, as with experts, resident blocks
are better spread among the streamed ones: the link then works ahead during each, and is never idle.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from framework.plan import fixed
from framework.plan.auto.candidates import NO_SHARE, Candidates, Choice, Share
from framework.plan.placement import Placement, Request

_GAIN = 0.998  # a candidate must beat the best by this factor, so that noise does not buy complexity
_TOLERANCE = 0.99  # offloading may start this far behind, since the room that it leaves can make up for it
_STRIDES = 18  # into which the blocks are divided, to refine how many are kept
_MUCH = 0.1  # of the store. With less of it in AdamW's state, as with most adapters, updates hold nothing up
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
        # No fixed policy may be faster. With nothing resident, it also shows how the CPU and the link best share the
        # updates, which is much the same for every candidate.
        plain = self._plain
        share = self._best_share(functools.partial(self._if_fits, plain), NO_SHARE) if plain else NO_SHARE
        best = self._best_near(share)
        # Where the winner wants another share after all, so may those that it beat.
        if best and abs((tuned := self._choice_of[best].share).eighths - share.eighths) > 1:
            best = self._fastest([best, self._best_near(tuned)])
        if best and self._tries_deferring:
            best = self._refined(best)
        best = self._fastest([best and self._fewest_offloaded(best), plain and self._if_fits(plain, share)])
        if best and self._frozen_blocks and self._is_held_up(best, _BUSY):
            return self._fastest([best, *self._spread_out(share)])
        return best

    def _best_near(self, share: Share) -> Placement | None:
        """Compares candidates in which the link has this share of the updates, and then tunes the winner's."""
        request = self._request
        starts = [self._way_to_save_inputs(Choice(share=share))]
        # One micro-batch at a time needs room for every fp32 gradient at once, but for far fewer activations.
        if request.allows_waves and request.micro_batches > 1:
            starts.append(Choice(waves_throughout=True, share=share))
        # Replicas gather in the first wave and scatter in the last, and a longer wave hides more of that.
        if request.allows_waves and request.micro_batches > 2 and request.profile.bundles[0].shards > 1:
            starts.append(replace(starts[0], wave=2))
        found = [self._candidate(Choice(share=share)), *map(self._with_kept_blocks, starts)]
        # The share's slots may be worth more as state.
        found.append(self._candidate(replace(starts[0], share=NO_SHARE)))
        best = self._fastest(found)
        return best and self._with_tuned_share(best)

    def _refined(self, placement: Placement) -> Placement:
        """Moves to the fastest neighbour for as long as that gains."""
        while True:
            best = self._fastest([placement, *map(self._candidate, self._near(placement))])
            if best is None or best == placement:
                return placement
            placement = best

    def _near(self, placement: Placement) -> Iterator[Choice]:
        """Yields choices that spend the memory a little differently, each with a few ways to share the updates.

        One such change alone is often a loss, so tuning them in turn does not find the best.
        """
        choice = self._choice_of[placement]
        blocks, levels = len(self._request.blocks), len(self._levels(choice.waves_throughout, choice.wave))
        stride, eighths = math.ceil(blocks / _STRIDES), choice.share.eighths
        counts = [kept for kept in (choice.kept + stride, choice.kept - stride) if 0 <= kept <= blocks * levels]
        others = [choice, replace(choice, offload=not choice.offload), *(replace(choice, kept=kept) for kept in counts)]
        shares = [
            choice.share,
            *(Share(some, True, True) for some in (eighths - 1, eighths, eighths + 1) if 0 <= some <= 8),
        ]
        return (replace(other, share=share) for other in others for share in shares)

    @functools.cached_property
    def _plain(self) -> Placement | None:
        """The first fixed policy's placement that fits."""
        return next(filter(self._request.fits, _fixed_placements(self._request)), None)

    @functools.cached_property
    def _tries_deferring(self) -> bool:
        """Whether previews and deferred moments may gain enough to be worth a longer search.

        A long step hides its updates anyway, as a pipeline does, and both are slow to search.
        """
        request = self._request
        if request.early or len(request.layers) < len(request.profile.layers) or self._plain is None:
            return False
        bundles = request.profile.bundles
        trained = sum(bundle.state_bytes for bundle in bundles if bundle.trainable and not bundle.matrices)
        is_much = trained > _MUCH * sum(bundle.state_bytes for bundle in bundles)
        if not is_much or not self._is_held_up(self._plain, _BUSY):
            return False
        sharing = functools.partial(self._if_fits, self._plain)
        others = filter(None, (sharing(Share(2)), sharing(Share(2, True, True)), sharing(Share(0, True, True))))
        return any(request.seconds(other) < _TOLERANCE * request.seconds(self._plain) for other in others)

    def _with_tuned_share(self, placement: Placement) -> Placement:
        choice = self._choice_of[placement]

        def sharing(share: Share) -> Placement | None:
            return self._candidate(replace(choice, share=share))

        return sharing(self._best_share(sharing, choice.share)) or placement

    def _is_held_up(self, placement: Placement, busy: float) -> bool:
        """Whether passes take less than this share of the step."""
        request, layers = self._request, self._request.profile.layers
        # In a pipeline, the head may see only some of the micro-batches here.
        own = request.layers if len(request.layers) == len(layers) else request.blocks
        passes = sum(sum(layers[at].cost(placement.saving(at)).passes) for at in own)
        return request.seconds(placement) * busy > request.micro_batches * passes

    def _spread_out(self, share: Share) -> Iterator[Placement | None]:
        """Yields placements that spend all spare memory on frozen blocks, spread out to keep the link busy."""
        for lookahead in (1, 2):
            # An offloaded input crosses the link once each way, but a streamed weight goes up twice.
            choice = Choice(lookahead=lookahead, spread=True, share=share)
            placement = self._candidate(replace(choice, offload=True))
            exceeds = placement and self._request.host_excess(placement)
            if placement and not exceeds:
                yield self._fewest_offloaded(self._with_tuned_share(placement))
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
        # Even the blocks that displace no bundle may take the room of the link's share.
        return self._fastest([self._candidate(start), best])

    def _best_share(self, sharing: Callable[[Share], Placement | None], start: Share) -> Share:
        """Tunes the link's share of the updates for each way to do them, and returns the best."""
        ways = [(False, False), (True, False), (True, True)] if self._tries_deferring else [(False, False)]
        shares = [self._best_eighths(sharing, Share(start.eighths, *way)) for way in ways]
        best = self._fastest(map(sharing, shares))
        return next(share for share in shares if sharing(share) == best)

    def _best_eighths(self, sharing: Callable[[Share], Placement | None], start: Share) -> Share:
        """Makes the share larger or smaller, for as long as that helps."""
        best = start
        for step in (1, -1) if start.eighths else (2, 1, -1):
            for eighths in range(best.eighths + step, 9 if step > 0 else -1, step):
                current = sharing(best)
                if not current or (step > 0 and not self._is_held_up(current, _GAIN)):
                    break
                other = sharing(start._replace(eighths=eighths))
                if other != current:  # with few bundles, several shares come to the same
                    if self._fastest([current, other]) == current:
                        break
                    best = start._replace(eighths=eighths)
        return best

    def _if_fits(self, placement: Placement, share: Share) -> Placement | None:
        """Returns the placement with that share of updates on the link, or None if their slots do not fit."""
        sharing = self._sharing(placement, share)
        return sharing if self._request.fits(sharing) else None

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
