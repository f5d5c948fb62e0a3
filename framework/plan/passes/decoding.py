"""Adds the decoding of packed weights to a rank's turns.

Packed weights cross the link, and rest on the device, as they are. Just before a pass needs them, they are decoded
into a slot, where they stay until another block needs that. So one slot serves all blocks, and a turn decodes once:

    upload   p1 p2      p3
    compute     D1 F1 F1 D2 F2 F2 D3 F3 F3 loss B3 B3 D2 B2 B2 D1 B1 B1       p: packed weights, D: their decoding

A block that keeps its activations keeps its decoded weights too, since its graph refers to them.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from framework.plan.placement import Placement
from framework.plan.profile import Profile
from framework.plan.program import COMPUTE, Action, Buffer, Kind, Role

_PASSES = (Kind.FORWARD, Kind.BACKWARD, Kind.BACKWARD_INPUT, Kind.LOSS)
_WEIGHTS = (Role.WEIGHTS, Role.STORED_WEIGHTS)


def with_decoding(turns: list[list[Action]], profile: Profile, placement: Placement) -> list[list[Action]]:
    """Returns the turns with every pass reading decoded weights in place of packed ones."""
    packed = {index for index, bundle in enumerate(profile.bundles) if bundle.decoded_bytes}
    if not packed:
        return turns
    decoding = _Decoding(packed, placement.kept)
    result = [[new for action in actions for new in decoding.in_place_of(action)] for actions in turns]
    result[-1] += decoding.release_unused(needed=set())
    return result


class _Decoding:
    """Rewrites actions in their order, and tracks which bundles are decoded."""

    def __init__(self, packed: set[int], kept: frozenset[int]) -> None:
        self._packed = packed
        self._kept = kept
        self._decoded: dict[int, Buffer] = {}
        self._visits: Counter[int] = Counter()
        self._graphs: Counter[int] = Counter()  # how many kept forward passes refer to each bundle

    def in_place_of(self, action: Action) -> Iterator[Action]:
        """Yields what becomes of an action. It is the decoding that points the parameters, and not the upload."""
        if action.kind in _PASSES:
            yield from self._pass(action)
        elif action.kind in (Kind.FETCH, Kind.GATHER) and action.index in self._packed:
            yield replace(action, writes=tuple(buffer for buffer in action.writes if buffer.role is not Role.BINDING))
        elif action.kind not in (Kind.ACQUIRE, Kind.RELEASE) or action.index not in self._packed:
            yield action

    def release_unused(self, needed: set[int]) -> Iterator[Action]:
        """Yields a release for each decoded bundle that is not `needed`, and that no graph refers to."""
        for bundle in list(self._decoded):
            if bundle not in needed and not self._graphs[bundle]:
                decoded, binding = self._decoded.pop(bundle), Buffer(Role.BINDING, bundle)
                yield Action(Kind.RELEASE, COMPUTE, bundle, reads=(decoded,), writes=(binding,))

    def _pass(self, action: Action) -> Iterator[Action]:
        sources = {b.owner: b for b in action.reads if b.role in _WEIGHTS and b.owner in self._packed}
        for bundle, source in sources.items():
            if bundle not in self._decoded:
                yield from self.release_unused(needed=set(sources))
                self._visits[bundle] += 1
                self._decoded[bundle] = Buffer(Role.DECODED, bundle, visit=self._visits[bundle])
                writes = self._decoded[bundle], Buffer(Role.BINDING, bundle)
                yield Action(Kind.DECODE, COMPUTE, bundle, reads=(source,), writes=writes)
            if action.index in self._kept:
                self._graphs[bundle] += 1 if action.kind is Kind.FORWARD else -1
        decoded = {source: self._decoded[bundle] for bundle, source in sources.items()}
        yield replace(action, reads=tuple(decoded.get(buffer, buffer) for buffer in action.reads))
