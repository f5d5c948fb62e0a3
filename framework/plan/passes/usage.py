"""When a rank's turns use each bundle, and which buffers they find it in. `expand.py` makes actions from that."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

from framework.plan.ownership import Owners
from framework.plan.placement import Placement
from framework.plan.profile import Profile
from framework.plan.program import COMPUTE, RELAYS, UPLOAD, Buffer, Channel, Kind, Role
from framework.plan.turns import Turn

_STAGED_GRADIENTS = 4  # of each size: how far early updates may fall behind


@dataclass(slots=True)
class _Visit:
    """One upload of a bundle: the first and the last turn that use it, and the buffer that it goes to."""

    first: int
    last: int
    weights: tuple[Buffer]


@dataclass(frozen=True)
class Usage:
    """One rank's turns under one placement. `turn_index` is a turn's place in the list."""

    profile: Profile
    owners: Owners
    rank: int
    turns: list[Turn]
    placement: Placement
    training: bool
    in_rounds: bool = False  # whether accumulators start from the host, and go back there
    fills_bubbles: bool = False  # whether a spread head's gradient is summed in the bubble at the step's end

    @cached_property
    def _aliased_inputs(self) -> dict[int, list[Buffer]]:
        return {bundle: self._aliased_in(bundle) for bundle in self._uses}

    def _aliased_in(self, bundle: int) -> list[Buffer]:
        """The saved inputs that wait in the host memory of their layer's gradient, which is empty meanwhile."""
        profile = self.profile.bundles[bundle]
        layer = profile.layers[0]
        if not self._offloads(layer) or not self._on_host(bundle) or bundle in self.placement.early:
            return []
        if bundle in self.placement.previewed | self.placement.deferred:  # their last gradient is still needed
            return []
        candidates = [
            other
            for other in self.profile.bundles_of([layer])
            if other in self._gradient_turns and other not in self._spanning
        ]
        largest = max(candidates, key=lambda other: self.profile.bundles[other].shard_bytes, default=None)
        if len(profile.layers) > 1 or bundle != largest:
            return []
        count = min(profile.shard_bytes // self.profile.layers[layer].input_bytes, self._micro_batches)
        return [Buffer(Role.STORED_INPUT, layer, micro) for micro in range(count)]

    @cached_property
    def _micro_batches(self) -> int:
        return max(turn.micro_batches.stop for turn in self.turns)

    def _on_host(self, bundle: int) -> bool:
        return bundle not in self.placement.resident

    @cached_property
    def _streamed(self) -> set[int]:
        """The bundles whose weights pass through a slot."""
        staying = self.placement.resident | self.placement.direct
        return {bundle for bundle in self._uses if self._sharded(bundle) or bundle not in staying}

    def _sharded(self, bundle: int) -> bool:
        return self.profile.bundles[bundle].shards > 1

    def _updates_on_device(self, bundle: int, turn_index: int) -> bool:
        """Whether the bundle is resident and this turn is its first use, so that its update is due."""
        return (
            not self._on_host(bundle) and self.profile.bundles[bundle].trainable and self._uses[bundle][0] == turn_index
        )

    def _previews(self, bundle: int, turn_index: int) -> bool:
        """Whether the bundle's upload for this turn is its preview."""
        return bundle in self.placement.previewed and self._uses[bundle][0] == turn_index

    def _holders_channel(self, purpose: Kind, bundle: int) -> Channel:
        return Channel(str(purpose), self.owners.holders(self.profile.bundles[bundle].layers))

    def _stored(self, bundle: int) -> tuple[Buffer, ...]:
        """The bundle's weights in the store, in as many parts as there are lanes that update them."""
        parts = RELAYS if bundle in self.placement.relayed else 1
        return tuple(Buffer(Role.STORED_WEIGHTS, bundle, visit=part) for part in range(parts))

    def _offloads(self, layer: int) -> bool:
        return self.training and layer in self.placement.offloaded

    def _saved_input(self, layer: int, micro: int) -> Buffer:
        return Buffer(Role.INPUT, layer, micro, visit=int(self._offloads(layer)))

    def _weights(self, bundle: int, turn_index: int) -> tuple[Buffer, ...]:
        """The buffers from which the turn's passes read the bundle's weights."""
        visit = self._visits.get((bundle, turn_index))
        return visit.weights if visit else self._stored(bundle)

    def _arrives(self, bundle: int, turn_index: int) -> bool:
        """Whether the turn is the first to use an upload of the bundle."""
        visit = self._visits.get((bundle, turn_index))
        return visit is not None and visit.first == turn_index

    def _leaves(self, bundle: int, turn_index: int) -> bool:
        """Whether the turn is the last to use an upload of the bundle."""
        visit = self._visits.get((bundle, turn_index))
        return visit is not None and visit.last == turn_index

    def _arriving(self, turn_index: int) -> list[int]:
        """The bundles whose weights must be uploaded for this turn."""
        bundles = self._bundles_of(self.turns[turn_index].layers)
        return [bundle for bundle in bundles if self._arrives(bundle, turn_index) and bundle not in self._fetched_first]

    @cached_property
    def _bundles_of(self) -> Callable[[tuple[int, ...]], list[int]]:
        """`Profile.bundles_of` with a cache, since thousands of turns cross the same few stages."""
        return cache(self.profile.bundles_of)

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
        """The tied bundles that are gathered when the step starts, since positions reach them at different times."""
        return sorted(bundle for bundle in self._spanning if len(self.profile.bundles[bundle].layers) > 1)

    @cached_property
    def _in_order_of_need(self) -> list[int]:
        """All bundles, in the order in which their new weights must be ready."""
        return list(dict.fromkeys([*self._fetched_first, *self._uses]))

    @cached_property
    def _forward_turns(self) -> dict[tuple[int, int | None], int]:
        """The turn in which each micro-batch crosses each layer."""
        forwards = [(turn_index, turn) for turn_index, turn in enumerate(self.turns) if turn.forward]
        return {
            (layer, micro): turn_index
            for turn_index, turn in forwards
            for layer in turn.layers
            for micro in turn.micro_batches
        }

    @cached_property
    def _uses(self) -> dict[int, list[int]]:
        """The turns in which each bundle is used."""
        uses: dict[int, list[int]] = {}
        for turn_index, turn in enumerate(self.turns):
            for bundle in self._bundles_of(turn.layers):
                uses.setdefault(bundle, []).append(turn_index)
        return uses

    @cached_property
    def _visits(self) -> dict[tuple[int, int], _Visit]:
        """By streamed bundle and turn. Weights stay if they would be fetched again before they leave."""
        visits: dict[tuple[int, int], _Visit] = {}
        held = self.placement.held | self._spanning
        for bundle in self._streamed:
            visit = None
            for turn_index in self._uses[bundle]:
                if not visit or (bundle not in held and turn_index - visit.last > self.placement.lookahead + 1):
                    visit = _Visit(turn_index, turn_index, (Buffer(Role.WEIGHTS, bundle, visit=turn_index),))
                visit.last = turn_index
                visits[bundle, turn_index] = visit
        return visits

    @cached_property
    def _staged_gradients(self) -> dict[int, Buffer]:
        """The host buffer that each early bundle's gradient passes through.

        Like bundles take turns at a few buffers, in the order that their gradients are finished.
        """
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
        head = self.profile.head
        for turn_index, turn in enumerate(self.turns if self.training else []):
            layers = turn.layers if not turn.forward else (head,) if head in turn.layers else ()
            for bundle in self._bundles_of(layers):
                if self.profile.bundles[bundle].trainable:
                    found.setdefault(bundle, []).append(turn_index)
        return found
