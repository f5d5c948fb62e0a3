"""Spells out a rank's turns as actions: the compute, and the transfers that a placement calls for."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from framework.plan.ownership import Owners
from framework.plan.placement import Placement
from framework.plan.profile import Profile
from framework.plan.program import COMPUTE, DOWNLOAD, OPTIMIZER, RELAYS, UPLOAD, Action, Buffer, Channel, Kind, Role
from framework.plan.schedules import Turn

_STAGED_GRADIENTS = 4  # of each size: how far early updates may fall behind


@dataclass(frozen=True)
class Expansion:
    profile: Profile
    owners: Owners
    rank: int
    turns: list[Turn]
    placement: Placement
    training: bool
    in_rounds: bool = False  # whether accumulators start from the host, and go back there

    def by_turn(self) -> list[list[Action]]:
        """The actions of each turn. Transfers for a later turn are listed early, which is when they get their slots."""
        listed: list[list[Action]] = [[] for _ in self.turns]
        listed[0] += self._host_updates()
        for bundle in self._fetched_first:
            listed[0] += self._fetch(bundle, self._uses[bundle][0])
        for at in range(len(self.turns)):
            early = max(at - self.placement.lookahead, 0)
            for bundle in self._arriving(at):
                listed[early] += self._fetch(bundle, at)
            for action in self._restores(at):
                listed[max(early, self._forward_turns[action.index, action.micro_batch] + 1)].append(action)
            listed[max(at - 1, 0)] += self._receives(at)
        if self._overlaps_rounds:
            for bundle, turns in self._gradient_turns.items():
                listed[max(turns[0] - 1, 0)].append(_restore_accumulator(bundle, UPLOAD))
        summed = set(self._gradient_turns if self.in_rounds else ())
        for at in range(len(self.turns)):
            listed[at] += self._compute(at, summed)
        # These need backward passes at other positions, so nothing else may queue behind them.
        for bundle in sorted(self._spanning & self._gradient_turns.keys()):
            listed[-1] += self._scatter(bundle)
        return listed

    def _host_updates(self) -> Iterator[Action]:
        """In the order of need, so that each runs just ahead of its layer's forward pass."""
        profiles = self.profile.bundles
        largest = max(sorted(self.placement.relayed), key=lambda bundle: profiles[bundle].state_bytes, default=0)
        for bundle in dict.fromkeys([*self._fetched_first, *self._uses]):
            if bundle in self.placement.relayed:
                for part, weights in enumerate(self._stored(bundle)):
                    reads = weights, Buffer(Role.STORED_GRADIENT, bundle)
                    staging = Buffer(Role.STAGING, largest, visit=part)
                    yield Action(Kind.RELAY, f"relay {part}", bundle, reads=reads, writes=(weights, staging))
            elif self._on_host(bundle) and profiles[bundle].trainable and bundle not in self.placement.early:
                yield _update(bundle, OPTIMIZER)

    def _fetch(self, bundle: int, at: int) -> Iterator[Action]:
        if self._updates_on_device(bundle, at):
            yield _update(bundle, self._upload_lane)
        weights, binding = self._weights(bundle, at), Buffer(Role.BINDING, bundle)
        if self._sharded(bundle):
            yield Action(Kind.FETCH, self._upload_lane, bundle, reads=self._stored(bundle), writes=weights)
            yield Action(
                Kind.GATHER, self._among(Kind.GATHER, bundle), bundle, reads=weights, writes=(*weights, binding)
            )
        else:
            yield Action(Kind.FETCH, self._upload_lane, bundle, reads=self._stored(bundle), writes=(*weights, binding))

    def _restores(self, at: int) -> Iterator[Action]:
        turn = self.turns[at]
        for micro in turn.micro_batches:
            for layer in turn.layers:
                if not turn.forward and self._offloads(layer):
                    stored, saved = Buffer(Role.STORED_INPUT, layer, micro), self._saved_input(layer, micro)
                    yield Action(Kind.RESTORE, self._upload_lane, layer, micro, (stored,), (saved,))

    def _receives(self, at: int) -> Iterator[Action]:
        turn = self.turns[at]
        layer = turn.layers[0]
        source = layer - 1 if turn.forward else layer + 1
        for micro in turn.micro_batches if source >= 0 else ():
            if (sender := self.owners.peer(self.rank, source, micro)) != self.rank:
                buffer = _output(turn.forward, source, micro)
                yield Action(
                    Kind.RECEIVE, _channel(turn.forward, sender, self.rank), buffer.owner, micro, writes=(buffer,)
                )

    def _compute(self, at: int, summed: set[int]) -> Iterator[Action]:
        """A bundle is awaited just before the turn's first pass over it, and let go just after the last.

        `summed` collects the bundles that have an accumulator.
        """
        turn = self.turns[at]
        bundles = {layer: self.profile.bundles_of([layer]) for layer in turn.layers}
        weights = {layer: [b for bundle in own for b in self._weights(bundle, at)] for layer, own in bundles.items()}
        passes = [(layer, micro) for micro in turn.micro_batches for layer in turn.layers]
        last = {bundle: order for order, (layer, _) in enumerate(passes) for bundle in bundles[layer]}
        waiting: dict[int, list[Buffer]] = {}
        for order, (layer, micro) in enumerate(passes):
            for bundle in bundles[layer]:
                if bundle not in waiting:
                    waiting[bundle] = []
                    yield from self._arrival(bundle, at)
            for action in self._pass(at, layer, micro, bundles[layer], weights[layer]):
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
                    yield from self._departure(bundle, at, waiting[bundle], summed)
                elif len(waiting[bundle]) == most:
                    yield _sum(bundle, waiting[bundle], summed)
                    waiting[bundle] = []

    def _arrival(self, bundle: int, at: int) -> Iterator[Action]:
        starts_gradient = self._gradient_turns.get(bundle, [None])[0] == at
        if starts_gradient and self.in_rounds and not self._overlaps_rounds:
            yield _restore_accumulator(bundle, COMPUTE)
        if not self._streamed(bundle) and self._updates_on_device(bundle, at):
            yield _update(bundle, COMPUTE)
        if self._streamed(bundle) and self._visit(bundle, at)[0] == at:
            yield Action(
                Kind.ACQUIRE, COMPUTE, bundle, reads=(*self._weights(bundle, at), Buffer(Role.BINDING, bundle))
            )

    def _pass(self, at: int, layer: int, micro: int, bundles: list[int], weights: list[Buffer]) -> Iterator[Action]:
        own_input = [Buffer(Role.INPUT, layer, micro)] if layer > 0 else []
        forward = self.turns[at].forward and layer != self.profile.head
        trained = [bundle for bundle in bundles if bundle in self._gradient_turns]
        if forward:
            kind, reads, sums = Kind.FORWARD, own_input, []
        elif layer == self.profile.head:
            # It sums chunk by chunk.
            kind, reads, sums = Kind.LOSS, own_input, [Buffer(Role.ACCUMULATOR, bundle) for bundle in trained]
        else:
            saved = [self._saved_input(layer, micro)] if layer > 0 else []
            kind, reads = Kind.BACKWARD, [*saved, Buffer(Role.INPUT_GRADIENT, layer + 1, micro)]
            sums = [Buffer(Role.PART, bundle, micro) for bundle in trained]
        outputs = [_output(forward, layer, micro)] if forward or (self.training and layer > 0) else []
        yield Action(kind, COMPUTE, layer, micro, (*reads, *weights), (*outputs, *sums))

        target = layer + 1 if forward else layer - 1
        if outputs and (receiver := self.owners.peer(self.rank, target, micro)) != self.rank:
            yield Action(Kind.SEND, _channel(forward, self.rank, receiver), outputs[0].owner, micro, tuple(outputs))
        if forward and self._offloads(layer):
            stored = Buffer(Role.STORED_INPUT, layer, micro)
            # In a gradient's place, it must follow the update that reads that gradient and writes these weights.
            updated = [b for bundle in bundles if stored in self._aliased_inputs[bundle] for b in self._stored(bundle)]
            yield Action(Kind.OFFLOAD, DOWNLOAD, layer, micro, (*own_input, *updated), (stored,))

    def _departure(self, bundle: int, at: int, parts: list[Buffer], summed: set[int]) -> Iterator[Action]:
        if self._streamed(bundle) and self._visit(bundle, at)[-1] == at:
            binding = Buffer(Role.BINDING, bundle)
            yield Action(Kind.RELEASE, COMPUTE, bundle, reads=self._weights(bundle, at), writes=(binding,))
        complete = self._gradient_turns.get(bundle, [None])[-1] == at
        if complete and not self._sharded(bundle):
            if self.in_rounds and parts:  # only the last round finishes, so every round must sum
                yield _sum(bundle, parts, summed)
                parts = []
            yield from self._finish(bundle, _terms(bundle, parts, summed), COMPUTE)
        elif complete or parts:
            yield _sum(bundle, parts, summed)
            if complete and bundle not in self._spanning:
                yield from self._scatter(bundle)

    def _scatter(self, bundle: int) -> Iterator[Action]:
        """The compute lane goes on meanwhile."""
        total = (Buffer(Role.ACCUMULATOR, bundle),)
        yield Action(Kind.SCATTER, self._among(Kind.SCATTER, bundle), bundle, reads=total, writes=total)
        yield from self._finish(bundle, total, DOWNLOAD)

    def _finish(self, bundle: int, terms: tuple[Buffer, ...], lane: str) -> Iterator[Action]:
        stored = self._staged_gradients.get(bundle, Buffer(Role.STORED_GRADIENT, bundle))
        rounded = Buffer(Role.GRADIENT, bundle) if self._on_host(bundle) else stored
        yield Action(Kind.FINISH, lane, bundle, reads=terms, writes=(rounded,))
        if self.in_rounds:
            waiting = (Buffer(Role.STORED_ACCUMULATOR, bundle),)
            yield Action(Kind.OFFLOAD, DOWNLOAD if self._overlaps_rounds else lane, bundle, reads=terms, writes=waiting)
        if self._on_host(bundle):
            yield Action(
                Kind.OFFLOAD, DOWNLOAD, bundle, reads=(rounded,), writes=(stored, *self._aliased_inputs[bundle])
            )
        if bundle in self.placement.early:
            weights = self._stored(bundle)
            yield Action(Kind.EARLY_UPDATE, OPTIMIZER, bundle, reads=(stored, *weights), writes=weights)

    @cached_property
    def _aliased_inputs(self) -> dict[int, list[Buffer]]:
        return {bundle: self._aliased_in(bundle) for bundle in self._uses}

    def _aliased_in(self, bundle: int) -> list[Buffer]:
        """The saved inputs that wait in the host memory of their layer's gradient, which is empty meanwhile."""
        profile = self.profile.bundles[bundle]
        layer = profile.layers[0]
        if not self._offloads(layer) or not self._on_host(bundle) or bundle in self.placement.early:
            return []
        own = [b for b in self.profile.bundles_of([layer]) if b in self._gradient_turns and b not in self._spanning]
        largest = max(own, key=lambda b: self.profile.bundles[b].shard_bytes, default=None)
        if len(profile.layers) > 1 or bundle != largest:
            return []
        count = min(profile.shard_bytes // self.profile.layers[layer].input_bytes, self._micro_batches)
        return [Buffer(Role.STORED_INPUT, layer, micro) for micro in range(count)]

    @cached_property
    def _micro_batches(self) -> int:
        return max(turn.micro_batches.stop for turn in self.turns)

    def _on_host(self, bundle: int) -> bool:
        return bundle not in self.placement.resident

    def _streamed(self, bundle: int) -> bool:
        """Whether its weights pass through a slot."""
        return self._sharded(bundle) or (self._on_host(bundle) and bundle not in self.placement.direct)

    def _sharded(self, bundle: int) -> bool:
        return self.profile.bundles[bundle].shards > 1

    def _updates_on_device(self, bundle: int, at: int) -> bool:
        return not self._on_host(bundle) and self.profile.bundles[bundle].trainable and self._uses[bundle][0] == at

    def _among(self, purpose: Kind, bundle: int) -> Channel:
        return Channel(str(purpose), self.owners.holders(self.profile.bundles[bundle].layers))

    def _stored(self, bundle: int) -> tuple[Buffer, ...]:
        """The bundle's weights in the store, in as many parts as there are lanes that update them."""
        parts = RELAYS if bundle in self.placement.relayed else 1
        return tuple(Buffer(Role.STORED_WEIGHTS, bundle, visit=part) for part in range(parts))

    def _offloads(self, layer: int) -> bool:
        return self.training and layer in self.placement.offloaded

    def _saved_input(self, layer: int, micro: int) -> Buffer:
        return Buffer(Role.INPUT, layer, micro, visit=int(self._offloads(layer)))

    def _weights(self, bundle: int, at: int) -> tuple[Buffer, ...]:
        if not self._streamed(bundle):
            return self._stored(bundle)
        return (Buffer(Role.WEIGHTS, bundle, visit=self._visit(bundle, at)[0]),)

    def _arriving(self, at: int) -> list[int]:
        bundles = (b for b in self.profile.bundles_of(self.turns[at].layers) if b not in self._fetched_first)
        return [bundle for bundle in bundles if self._streamed(bundle) and self._visit(bundle, at)[0] == at]

    def _visit(self, bundle: int, at: int) -> list[int]:
        return next(visit for visit in self._visits[bundle] if at in visit)

    @property
    def _upload_lane(self) -> str:
        return UPLOAD if self.placement.lookahead else COMPUTE

    @property
    def _overlaps_rounds(self) -> bool:
        """Whether accumulators travel beside compute. That takes more slots, which a short lookahead must spare."""
        return self.in_rounds and self.placement.lookahead > 1

    @cached_property
    def _spanning(self) -> set[int]:
        """Bundles that other positions use too. They are gathered once a step."""
        return {bundle for bundle in self._uses if self.owners.spans_positions(self.profile.bundles[bundle].layers)}

    @cached_property
    def _fetched_first(self) -> list[int]:
        """Positions reach different layers at different times, so they gather what those share when the step starts."""
        return sorted(bundle for bundle in self._spanning if len(self.profile.bundles[bundle].layers) > 1)

    @cached_property
    def _forward_turns(self) -> dict[tuple[int, int | None], int]:
        """The turn in which each micro-batch crosses each layer."""
        forwards = [(at, turn) for at, turn in enumerate(self.turns) if turn.forward]
        return {(layer, micro): at for at, turn in forwards for layer in turn.layers for micro in turn.micro_batches}

    @cached_property
    def _uses(self) -> dict[int, list[int]]:
        """The turns in which each bundle is used."""
        uses: dict[int, list[int]] = {}
        for at, turn in enumerate(self.turns):
            for bundle in self.profile.bundles_of(turn.layers):
                uses.setdefault(bundle, []).append(at)
        return uses

    @cached_property
    def _visits(self) -> dict[int, list[list[int]]]:
        """Those turns, grouped by upload. Weights stay if they would be fetched again by the time that they leave."""
        visits: dict[int, list[list[int]]] = {}
        held = self.placement.held | self._spanning
        for bundle, turns in self._uses.items():
            visits[bundle] = [[turns[0]]]
            for at in turns[1:]:
                if at - visits[bundle][-1][-1] > self.placement.lookahead + 1 and bundle not in held:
                    visits[bundle].append([])
                visits[bundle][-1].append(at)
        return visits

    @cached_property
    def _staged_gradients(self) -> dict[int, Buffer]:
        """Like bundles take turns at a few host buffers, in the order that their gradients are finished."""
        alike: dict[tuple[int, int], list[int]] = {}
        staged = {}
        # The last wave finishes its kept blocks in quick succession.
        count = _STAGED_GRADIENTS + (len(self.placement.kept) // 2 if self.placement.wave else 0)
        for bundle in sorted(self._gradient_turns, key=lambda bundle: self._gradient_turns[bundle][-1]):
            if bundle in self.placement.early:
                profile = self.profile.bundles[bundle]
                group = alike.setdefault((profile.shard, profile.itemsize), [])
                group.append(bundle)
                staged[bundle] = Buffer(Role.STAGED_GRADIENT, group[(len(group) - 1) % count])
        return staged

    @cached_property
    def _gradient_turns(self) -> dict[int, list[int]]:
        """The turns that add to each bundle's gradient."""
        found: dict[int, list[int]] = {}
        for at, turn in enumerate(self.turns if self.training else []):
            layers = [layer for layer in turn.layers if not turn.forward or layer == self.profile.head]
            for bundle in self.profile.bundles_of(layers):
                if self.profile.bundles[bundle].trainable:
                    found.setdefault(bundle, []).append(at)
        return found


def _update(bundle: int, lane: str) -> Action:
    weights = Buffer(Role.STORED_WEIGHTS, bundle)
    return Action(Kind.UPDATE, lane, bundle, reads=(weights, Buffer(Role.STORED_GRADIENT, bundle)), writes=(weights,))


def _restore_accumulator(bundle: int, lane: str) -> Action:
    stored, accumulator = Buffer(Role.STORED_ACCUMULATOR, bundle), Buffer(Role.ACCUMULATOR, bundle)
    return Action(Kind.RESTORE, lane, bundle, reads=(stored,), writes=(accumulator,))


def _terms(bundle: int, parts: list[Buffer], summed: set[int]) -> tuple[Buffer, ...]:
    return (*parts, Buffer(Role.ACCUMULATOR, bundle)) if bundle in summed else tuple(parts)


def _sum(bundle: int, parts: list[Buffer], summed: set[int]) -> Action:
    reads = _terms(bundle, parts, summed)
    summed.add(bundle)
    return Action(Kind.SUM, COMPUTE, bundle, reads=reads, writes=(Buffer(Role.ACCUMULATOR, bundle),))


def _output(forward: bool, layer: int, micro: int) -> Buffer:
    return Buffer(Role.INPUT, layer + 1, micro) if forward else Buffer(Role.INPUT_GRADIENT, layer, micro)


def _channel(forward: bool, source: int, target: int) -> Channel:
    return Channel("forward" if forward else "backward", (source, target))
