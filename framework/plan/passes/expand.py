"""Spells out a rank's turns as actions: the compute, and the transfers that a placement calls for.

Throughout, `turn_index` is a turn's place in the rank's list, and `micro` is a micro-batch.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property

from framework.plan.passes.slots import size_of
from framework.plan.passes.usage import Usage
from framework.plan.program import (
    COMPUTE,
    DOWNLOAD,
    OPTIMIZER,
    PREVIEW,
    RELAYS,
    UPLOAD,
    Action,
    Buffer,
    Channel,
    Kind,
    Role,
)
from framework.plan.turns import SplitTurn, WeightsTurn


class Expansion(Usage):
    """Expands one rank's turns under one placement. `by_turn` gives the result."""

    def by_turn(self) -> list[list[Action]]:
        """Returns the actions of each turn.

        Transfers for a later turn are listed early, which is when they get their slots.
        """
        listed: list[list[Action]] = [[] for _ in self.turns]
        listed[0] += self._host_updates()
        for early, preview in self._previews_ahead():
            listed[early].append(preview)
        for bundle in self._fetched_first:
            listed[0] += self._fetch(bundle, self._uses[bundle][0])
        for turn_index in range(len(self.turns)):
            early = max(turn_index - self.placement.lookahead, 0)
            for bundle in self._arriving(turn_index):
                listed[early] += self._fetch(bundle, turn_index)
            for action in self._restores(turn_index):
                saved_in = self._forward_turns[action.index, action.micro_batch]
                listed[max(early, saved_in + 1)].append(action)
            listed[max(turn_index - 1, 0)] += self._receives(turn_index)
        if self._overlaps_rounds:
            for bundle, turns in self._gradient_turns.items():
                listed[max(turns[0] - 1, 0)].append(_restore_accumulator(bundle, UPLOAD))
        summed = set(self._gradient_turns if self.in_rounds else ())
        for turn_index in range(len(self.turns)):
            listed[turn_index] += self._compute(turn_index, summed)
        # These need backward passes at other positions, so nothing else may queue behind them.
        spanning = sorted(self._spanning & self._gradient_turns.keys())
        if len(self.owners.positions[0]) > 1:  # the head's then shares a channel with the stem's, and is ready sooner
            spanning.reverse()
        for bundle in spanning:
            listed[-1] += self._scatter(bundle, after=self._last_sent(bundle, listed))
        return listed

    def _last_sent(self, bundle: int, listed: list[list[Action]]) -> tuple[Buffer, ...]:
        """The gradient that the rank sends last, if the bundle's scatter should wait until that has gone.

        A rank is in one message at a time, so a spread head's scatter would hold up the pipeline. Ranks that are done
        before the first block's have time for it afterwards.
        """
        layers = self.profile.bundles[bundle].layers
        done_early = set(self.owners.positions[1]).isdisjoint(self.owners.positions[-1])
        if not (self.fills_bubbles and done_early and layers == (self.profile.head,)):
            return ()
        sent = [action.reads for actions in listed for action in actions if action.kind is Kind.SEND]
        return sent[-1]

    def _host_updates(self) -> Iterator[Action]:
        """Yields the updates of bundles on the host, in order of need, so each runs just ahead of its use."""
        profiles = self.profile.bundles
        largest = self._needing_most_staging(self.placement.relayed)
        at_other_times = self.placement.early | self.placement.previewed
        for bundle in self._in_order_of_need:
            if bundle in self.placement.relayed:
                for part, weights in enumerate(self._stored(bundle)):
                    reads = weights, Buffer(Role.STORED_GRADIENT, bundle)
                    staging = Buffer(Role.STAGING, largest, visit=part)
                    yield Action(Kind.RELAY, f"relay {part}", bundle, reads=reads, writes=(weights, staging))
            elif self._on_host(bundle) and profiles[bundle].trainable and bundle not in at_other_times:
                yield _update(bundle, OPTIMIZER)

    def _previews_ahead(self) -> Iterator[tuple[int, Action]]:
        """Yields each preview, with the turn in which it is listed.

        One takes as long as several turns. So a few run ahead however far off their turns are, or the link would be
        idle while the first layers, which are often resident, compute.
        """
        lookahead, previewed = self.placement.lookahead, self.placement.previewed
        bundles = [bundle for bundle in self._in_order_of_need if bundle in previewed]
        turns = [0 if bundle in self._fetched_first else self._uses[bundle][0] for bundle in bundles]
        staging = Buffer(Role.STAGING, self._needing_most_staging(previewed))
        for at, bundle in enumerate(bundles):
            early = max(turns[at] - lookahead, 0)
            if lookahead:
                early = min(early, turns[at - lookahead - 1] + 1 if at > lookahead else 0)
            reads = *self._stored(bundle), Buffer(Role.STORED_GRADIENT, bundle)
            writes = [*self._weights(bundle, self._uses[bundle][0])]
            writes += [staging._replace(visit=RELAYS + 1 + half) for half in range(2)]
            writes += [] if self._sharded(bundle) else [Buffer(Role.BINDING, bundle)]
            yield early, Action(Kind.PREVIEW, PREVIEW if lookahead else COMPUTE, bundle, None, reads, tuple(writes))

    def _resident_update(self, bundle: int, lane: str) -> Action:
        """Returns the update of a resident bundle. Muon's take turns at one slot for their temporaries."""
        if not self.profile.bundles[bundle].matrices:
            return _update(bundle, lane)
        return _update(bundle, lane, self._resident_staging)

    @cached_property
    def _resident_staging(self) -> Buffer:
        muons = (bundle for bundle in self.placement.resident if self.profile.bundles[bundle].matrices)
        return Buffer(Role.STAGING, self._needing_most_staging(muons), visit=RELAYS)

    def _needing_most_staging(self, bundles: Iterable[int]) -> int:
        return max(sorted(bundles), key=lambda bundle: size_of(Buffer(Role.STAGING, bundle), self.profile), default=0)

    def _fetch(self, bundle: int, turn_index: int) -> Iterator[Action]:
        """Yields the actions that bring a bundle's weights into a slot for a turn."""
        if self._updates_on_device(bundle, turn_index):
            yield self._resident_update(bundle, self._upload_lane)
        weights = self._weights(bundle, turn_index)
        binding = Buffer(Role.BINDING, bundle)
        if not self._previews(bundle, turn_index):
            writes = weights if self._sharded(bundle) else (*weights, binding)
            yield Action(Kind.FETCH, self._upload_lane, bundle, reads=self._stored(bundle), writes=writes)
        if self._sharded(bundle):
            channel = self._holders_channel(Kind.GATHER, bundle)
            yield Action(Kind.GATHER, channel, bundle, reads=weights, writes=(*weights, binding))

    def _restores(self, turn_index: int) -> Iterator[Action]:
        """Yields the uploads of the offloaded inputs that a backward turn needs."""
        turn = self.turns[turn_index]
        for micro in turn.micro_batches:
            for layer in turn.layers:
                if not turn.forward and self._offloads(layer) and not isinstance(turn, WeightsTurn):
                    stored = Buffer(Role.STORED_INPUT, layer, micro)
                    saved = self._saved_input(layer, micro)
                    yield Action(Kind.RESTORE, self._upload_lane, layer, micro, (stored,), (saved,))

    def _receives(self, turn_index: int) -> Iterator[Action]:
        """Yields a receive for each input of the turn that another rank makes."""
        turn = self.turns[turn_index]
        layer = turn.layers[0]
        source = layer - 1 if turn.forward else layer + 1
        if source < 0 or isinstance(turn, WeightsTurn):
            return
        for micro in turn.micro_batches:
            sender = self.owners.peer(self.rank, source, micro)
            if sender != self.rank:
                buffer = _output(turn.forward, source, micro)
                channel = _channel(turn.forward, sender, self.rank)
                yield Action(Kind.RECEIVE, channel, buffer.owner, micro, writes=(buffer,))

    def _compute(self, turn_index: int, summed: set[int]) -> Iterator[Action]:
        """Yields a turn's passes, with each bundle acquired just before its first and released after its last.

        `summed` collects the bundles that have an accumulator.
        """
        turn = self.turns[turn_index]
        bundles = {layer: self._bundles_of((layer,)) for layer in turn.layers}
        weights = {
            layer: [buffer for bundle in bundles[layer] for buffer in self._weights(bundle, turn_index)]
            for layer in bundles
        }
        passes = [(layer, micro) for micro in turn.micro_batches for layer in turn.layers]
        last = {bundle: order for order, (layer, _) in enumerate(passes) for bundle in bundles[layer]}
        waiting: dict[int, list[Buffer]] = {}  # each bundle's gradient parts that are not summed yet
        for order, (layer, micro) in enumerate(passes):
            for bundle in bundles[layer]:
                if bundle not in waiting:
                    waiting[bundle] = []
                    yield from self._arrival(bundle, turn_index)
            for action in self._pass(turn_index, layer, micro, bundles[layer], weights[layer]):
                for buffer in action.writes:
                    if buffer.role is Role.PART:
                        waiting[buffer.owner].append(buffer)
                    elif buffer.role is Role.ACCUMULATOR:
                        summed.add(buffer.owner)
                yield action
            # The stem's gradient is a whole table, which is too large to have several of.
            most = self.placement.parts if layer > 0 and len(turn.layers) == 1 else 1
            for bundle in bundles[layer]:
                if order == last[bundle]:
                    yield from self._departure(bundle, turn_index, waiting[bundle], summed)
                elif len(waiting[bundle]) == most:
                    yield _sum(bundle, waiting[bundle], summed)
                    waiting[bundle] = []

    def _arrival(self, bundle: int, turn_index: int) -> Iterator[Action]:
        """Yields what must happen before a turn's first pass over a bundle."""
        starts_gradient = self._gradient_turns.get(bundle, [None])[0] == turn_index
        if starts_gradient and self.in_rounds and not self._overlaps_rounds:
            yield _restore_accumulator(bundle, COMPUTE)
        if bundle not in self._streamed and self._updates_on_device(bundle, turn_index):
            yield self._resident_update(bundle, COMPUTE)
        if self._arrives(bundle, turn_index):
            binding = Buffer(Role.BINDING, bundle)
            yield Action(Kind.ACQUIRE, COMPUTE, bundle, reads=(*self._weights(bundle, turn_index), binding))

    def _pass(
        self, turn_index: int, layer: int, micro: int, bundles: list[int], weights: list[Buffer]
    ) -> Iterator[Action]:
        """Yields one micro-batch's pass over one layer, then the send of its output and the offload of its input."""
        layer_input = [Buffer(Role.INPUT, layer, micro)] if layer > 0 else []
        turn = self.turns[turn_index]
        forward = turn.forward and layer != self.profile.head
        trained = [bundle for bundle in bundles if bundle in self._gradient_turns]
        if forward:
            kind, reads, sums = Kind.FORWARD, layer_input, []
        elif layer == self.profile.head:
            kind, reads = Kind.LOSS, layer_input
            sums = [Buffer(Role.ACCUMULATOR, bundle) for bundle in trained]  # the head sums chunk by chunk
        else:
            saved = [self._saved_input(layer, micro)] if layer > 0 else []
            kind, reads = Kind.BACKWARD, [*saved, Buffer(Role.INPUT_GRADIENT, layer + 1, micro)]
            sums = [Buffer(Role.PART, bundle, micro) for bundle in trained]
            if isinstance(turn, SplitTurn) and micro in turn.deferred:
                kind, sums = Kind.BACKWARD_INPUT, []
        has_output = forward or (self.training and layer > 0 and not isinstance(turn, WeightsTurn))
        outputs = [_output(forward, layer, micro)] if has_output else []
        yield Action(kind, COMPUTE, layer, micro, (*reads, *weights), (*outputs, *sums))

        target = layer + 1 if forward else layer - 1
        receiver = self.owners.peer(self.rank, target, micro) if outputs else self.rank
        if receiver != self.rank:
            yield Action(Kind.SEND, _channel(forward, self.rank, receiver), outputs[0].owner, micro, tuple(outputs))
        if forward and self._offloads(layer):
            stored = Buffer(Role.STORED_INPUT, layer, micro)
            # In a gradient's place, it must follow the update that reads that gradient and writes these weights.
            lenders = [bundle for bundle in bundles if stored in self._aliased_inputs[bundle]]
            updated = [buffer for bundle in lenders for buffer in self._stored(bundle)]
            yield Action(Kind.OFFLOAD, DOWNLOAD, layer, micro, (*layer_input, *updated), (stored,))

    def _departure(self, bundle: int, turn_index: int, parts: list[Buffer], summed: set[int]) -> Iterator[Action]:
        """Yields what follows a turn's last pass over a bundle: its release, and its gradient's sum or finish."""
        if self._leaves(bundle, turn_index):
            binding = Buffer(Role.BINDING, bundle)
            yield Action(Kind.RELEASE, COMPUTE, bundle, reads=self._weights(bundle, turn_index), writes=(binding,))
        complete = self._gradient_turns.get(bundle, [None])[-1] == turn_index
        if complete and not self._sharded(bundle):
            if self.in_rounds and parts:  # only the last round finishes, so every round must sum
                yield _sum(bundle, parts, summed)
                parts = []
            yield from self._finish(bundle, _terms(bundle, parts, summed), COMPUTE)
        elif complete or parts:
            yield _sum(bundle, parts, summed)
            if complete and bundle not in self._spanning:
                yield from self._scatter(bundle)

    def _scatter(self, bundle: int, after: tuple[Buffer, ...] = ()) -> Iterator[Action]:
        """Yields the sum of a gradient over its ranks, and its finish. The compute lane goes on meanwhile.

        As the last reader of the buffers in `after`, it frees them, and so follows all that uses them.
        """
        total = (Buffer(Role.ACCUMULATOR, bundle),)
        yield Action(
            Kind.SCATTER, self._holders_channel(Kind.SCATTER, bundle), bundle, reads=total + after, writes=total
        )
        yield from self._finish(bundle, total, DOWNLOAD)

    def _finish(self, bundle: int, terms: tuple[Buffer, ...], lane: str) -> Iterator[Action]:
        """Yields the rounding of a complete gradient, its download, and its update if that is early."""
        stored = self._staged_gradients.get(bundle, Buffer(Role.STORED_GRADIENT, bundle))
        rounded = Buffer(Role.GRADIENT, bundle) if self._on_host(bundle) else stored
        yield Action(Kind.FINISH, lane, bundle, reads=terms, writes=(rounded,))
        if self.in_rounds:
            waiting = (Buffer(Role.STORED_ACCUMULATOR, bundle),)
            yield Action(Kind.OFFLOAD, DOWNLOAD if self._overlaps_rounds else lane, bundle, reads=terms, writes=waiting)
        if self._on_host(bundle):
            overwritten = self._aliased_inputs[bundle]
            yield Action(Kind.OFFLOAD, DOWNLOAD, bundle, reads=(rounded,), writes=(stored, *overwritten))
        if bundle in self.placement.early:
            weights = self._stored(bundle)
            yield Action(Kind.EARLY_UPDATE, OPTIMIZER, bundle, reads=(stored, *weights), writes=weights)


def _update(bundle: int, lane: str, *staging: Buffer) -> Action:
    weights, gradient = Buffer(Role.STORED_WEIGHTS, bundle), Buffer(Role.STORED_GRADIENT, bundle)
    return Action(Kind.UPDATE, lane, bundle, reads=(weights, gradient), writes=(weights, *staging))


def _restore_accumulator(bundle: int, lane: str) -> Action:
    stored, accumulator = Buffer(Role.STORED_ACCUMULATOR, bundle), Buffer(Role.ACCUMULATOR, bundle)
    return Action(Kind.RESTORE, lane, bundle, reads=(stored,), writes=(accumulator,))


def _terms(bundle: int, parts: list[Buffer], summed: set[int]) -> tuple[Buffer, ...]:
    """Returns what a sum reads: the waiting parts, and the accumulator if it has been started."""
    return (*parts, Buffer(Role.ACCUMULATOR, bundle)) if bundle in summed else tuple(parts)


def _sum(bundle: int, parts: list[Buffer], summed: set[int]) -> Action:
    reads = _terms(bundle, parts, summed)
    summed.add(bundle)
    return Action(Kind.SUM, COMPUTE, bundle, reads=reads, writes=(Buffer(Role.ACCUMULATOR, bundle),))


def _output(forward: bool, layer: int, micro: int) -> Buffer:
    """Returns the buffer that a pass makes: the next layer's input, or the gradient of its own."""
    return Buffer(Role.INPUT, layer + 1, micro) if forward else Buffer(Role.INPUT_GRADIENT, layer, micro)


def _channel(forward: bool, source: int, target: int) -> Channel:
    return Channel("forward" if forward else "backward", (source, target))
