"""Checks a user's own schedule against the rules that the passes take for granted."""

import functools
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from framework.errors import HeadraceError, require
from framework.plan.ownership import Owners
from framework.plan.plugins.plugin import blaming, require_takes
from framework.plan.turns import Schedule, SplitTurn, Turn
from framework.sizes import count_of

_CACHED_LAYOUTS = 16


class _Pass(NamedTuple):
    """One micro-batch crossing one layer in one direction."""

    forward: bool
    layer: int
    micro_batch: int

    def __str__(self) -> str:
        return f"micro-batch {self.micro_batch} {'forward' if self.forward else 'back'} through layer {self.layer}"

    def source(self, head: int) -> "_Pass | None":
        """Returns the pass whose output this one takes, or None for the stem's forward pass."""
        if self.forward:
            return self._replace(layer=self.layer - 1) if self.layer else None
        return _Pass(self.layer + 1 == head, self.layer + 1, self.micro_batch)


def checked_schedule(name: str, given: Any) -> Schedule:
    """Wraps a user's `Schedule`, or its function alone, so that all ranks' turns are checked before use."""
    schedule = given if isinstance(given, Schedule) else Schedule(given, one_stage=False)
    with blaming("schedule", name):
        require_takes(schedule.turns, "owners", "rank", "micro_batches")

    @functools.lru_cache(_CACHED_LAYOUTS)
    def of_all_ranks(owners: Owners, micro_batches: int) -> list[list[Turn]]:
        with blaming("schedule", name):
            return _checked(schedule.turns, owners, micro_batches)

    return replace(schedule, turns=lambda owners, rank, micro_batches: list(of_all_ranks(owners, micro_batches)[rank]))


def _checked(turns_of: Callable[[Owners, int, int], Any], owners: Owners, count: int) -> list[list[Turn]]:
    """Returns every rank's turns, once they are known to be complete and free of deadlock."""
    turns = [_well_formed(turns_of(owners, rank, count)) for rank in owners.ranks]
    for rank, rank_turns in enumerate(turns):
        first = rank - rank % owners.replicas
        require(rank_turns == turns[first], f"ranks {first} and {rank} are replicas, and so must take the same turns")
    passes = {rank: _passes(turns[rank]) for rank in owners.first_replica}
    for rank, rank_passes in passes.items():
        _require_each_once(rank_passes, owners, rank, count)
    _require_progress(passes, owners.head)
    _require_messages_in_order(passes, owners.head)
    return turns


def _well_formed(given: Any) -> list[Turn]:
    """Checks the types and shapes in one rank's turns, and returns them without those that do nothing."""
    require(isinstance(given, Iterable), f"it must return a list of turns, but returned {given!r:.60}")
    turns: list[Turn] = []
    for turn in given:
        if not isinstance(turn, Turn):
            raise HeadraceError(f"it gave {turn!r:.60}, which is not a Turn")
        layers, batches = turn.layers, turn.micro_batches
        whole = isinstance(layers, Sequence) and all(isinstance(layer, int) for layer in layers)
        require(whole, f"the layers of {turn} must be a tuple of integers")
        require(isinstance(batches, range) and batches.step > 0, f"the micro_batches of {turn} must be a rising range")
        adjacent = all(b - a == (1 if turn.forward else -1) for a, b in itertools.pairwise(layers))
        require(adjacent, f"the layers of {turn} must be neighbours, in the order that they run")
        if isinstance(turn, SplitTurn) and len(layers) == 1 and batches:  # which may have been cut up since
            deferred = batches[: sum(micro in turn.deferred for micro in batches)]
            turns.append(SplitTurn(False, tuple(layers), batches, deferred))
        elif layers and batches:
            turns.append(Turn(bool(turn.forward), tuple(layers), batches))
    return turns


def _passes(turns: list[Turn]) -> list[_Pass]:
    return [
        _Pass(turn.forward, layer, micro) for turn in turns for micro in turn.micro_batches for layer in turn.layers
    ]


def _require_each_once(passes: list[_Pass], owners: Owners, rank: int, count: int) -> None:
    """Requires the rank to take exactly the passes that the owners give it."""
    due = {
        _Pass(forward, layer, micro)
        for layer in owners.layers_of(rank)
        for micro in owners.micro_batches_of(rank, layer, count)
        for forward in ((True,) if layer == owners.head else (True, False))
    }
    where = f"with {count_of(count, 'micro-batch', 'micro-batches')}, rank {rank}"
    for layer_pass, times in Counter(passes).items():
        if layer_pass not in due:
            at_head = layer_pass.layer == owners.head and not layer_pass.forward
            why = "the head has no backward turn" if at_head else "owners.layers_of and micro_batches_of do not give it"
            raise HeadraceError(f"{where} takes {layer_pass}, but {why}")
        if times > 1:
            raise HeadraceError(f"{where} takes {layer_pass} {times} times")
    if missing := due.difference(passes):
        raise HeadraceError(f"{where} never takes {min(missing)}")


def _require_progress(passes: dict[int, list[_Pass]], head: int) -> None:
    """Requires that all passes can run, each after the one whose output it takes."""
    queues = {rank: deque(rank_passes) for rank, rank_passes in passes.items()}
    done: set[_Pass | None] = {None}
    while ready := [queue for queue in queues.values() if queue and queue[0].source(head) in done]:
        for queue in ready:
            while queue and queue[0].source(head) in done:
                done.add(queue.popleft())
    stuck = [f"rank {rank} waits for ever to take {queue[0]}" for rank, queue in queues.items() if queue]
    require(not stuck, f"its turns deadlock: {'; '.join(stuck[:4])}")


def _require_messages_in_order(passes: dict[int, list[_Pass]], head: int) -> None:
    """Requires each rank to take its inputs in the order that they are sent, as a channel delivers them."""
    made = {
        layer_pass: (rank, index)
        for rank, rank_passes in passes.items()
        for index, layer_pass in enumerate(rank_passes)
    }
    for rank, rank_passes in passes.items():
        channels = defaultdict(list)
        for layer_pass in rank_passes:
            source = layer_pass.source(head)
            if source is None:
                continue
            sender, sent = made[source]
            if sender != rank:
                channels[layer_pass.forward, sender].append((sent, layer_pass))
        for (_, sender), taken in channels.items():
            for (sent, first), (next_sent, second) in itertools.pairwise(taken):
                if sent > next_sent:
                    raise HeadraceError(
                        f"rank {rank} takes {first} before {second}, but rank {sender} sends them in the other order"
                    )
