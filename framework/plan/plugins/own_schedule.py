"""Holds a user's schedule to the rules that the passes take for granted."""

import functools
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from framework.errors import HeadraceError, require
from framework.plan.ownership import Owners
from framework.plan.plugins.plugin import blaming, require_takes
from framework.plan.turns import Schedule, Turn

_LAYOUTS_AT_HAND = 16


class _Pass(NamedTuple):
    forward: bool
    layer: int
    micro_batch: int

    def __str__(self) -> str:
        return f"micro-batch {self.micro_batch} {'forward' if self.forward else 'back'} through layer {self.layer}"

    def after(self, head: int) -> "_Pass | None":
        """The pass whose output this one takes."""
        if self.forward:
            return self._replace(layer=self.layer - 1) if self.layer else None
        return _Pass(self.layer + 1 == head, self.layer + 1, self.micro_batch)


def checked_schedule(name: str, given: Any) -> Schedule:
    """Of a `Schedule`, or of its function alone."""
    schedule = given if isinstance(given, Schedule) else Schedule(given, one_stage=False)
    with blaming("schedule", name):
        require_takes(schedule.turns, "owners", "rank", "micro_batches")

    @functools.lru_cache(_LAYOUTS_AT_HAND)
    def of_all_ranks(owners: Owners, micro_batches: int) -> list[list[Turn]]:
        with blaming("schedule", name):
            return _checked(schedule.turns, owners, micro_batches)

    return replace(schedule, turns=lambda owners, rank, micro_batches: list(of_all_ranks(owners, micro_batches)[rank]))


def _checked(turns_of: Callable[[Owners, int, int], Any], owners: Owners, count: int) -> list[list[Turn]]:
    turns = [_well_formed(turns_of(owners, rank, count)) for rank in owners.ranks]
    for rank, own in enumerate(turns):
        first = rank - rank % owners.replicas
        require(own == turns[first], f"ranks {first} and {rank} are replicas, and so must take the same turns")
    passes = {rank: _passes(turns[rank]) for rank in owners.first_replica}
    for rank, own_passes in passes.items():
        _require_each_once(own_passes, owners, rank, count)
    _require_progress(passes, owners.head)
    _require_messages_in_order(passes, owners.head)
    return turns


def _well_formed(given: Any) -> list[Turn]:
    """Without the turns that do nothing."""
    require(isinstance(given, Iterable), f"it must return a list of turns, but returned {given!r:.60}")
    turns = []
    for turn in given:
        if not isinstance(turn, Turn):
            raise HeadraceError(f"it gave {turn!r:.60}, which is not a Turn")
        layers, batches = turn.layers, turn.micro_batches
        whole = isinstance(layers, Sequence) and all(isinstance(layer, int) for layer in layers)
        require(whole, f"the layers of {turn} must be a tuple of integers")
        require(isinstance(batches, range) and batches.step > 0, f"the micro_batches of {turn} must be a rising range")
        adjacent = all(b - a == (1 if turn.forward else -1) for a, b in itertools.pairwise(layers))
        require(adjacent, f"the layers of {turn} must be neighbours, in the order that they run")
        if layers and batches:
            turns.append(Turn(bool(turn.forward), tuple(layers), batches))
    return turns


def _passes(turns: list[Turn]) -> list[_Pass]:
    return [
        _Pass(turn.forward, layer, micro) for turn in turns for micro in turn.micro_batches for layer in turn.layers
    ]


def _require_each_once(passes: list[_Pass], owners: Owners, rank: int, count: int) -> None:
    due = {
        _Pass(forward, layer, micro)
        for layer in owners.layers_of(rank)
        for micro in owners.micro_batches_of(rank, layer, count)
        for forward in ((True,) if layer == owners.head else (True, False))
    }
    where = f"with {count} micro-batch(es), rank {rank}"
    for each, times in Counter(passes).items():
        if each not in due:
            at_head = each.layer == owners.head and not each.forward
            why = "the head has no backward turn" if at_head else "owners.layers_of and micro_batches_of do not give it"
            raise HeadraceError(f"{where} takes {each}, but {why}")
        if times > 1:
            raise HeadraceError(f"{where} takes {each} {times} times")
    if missing := due.difference(passes):
        raise HeadraceError(f"{where} never takes {min(missing)}")


def _require_progress(passes: dict[int, list[_Pass]], head: int) -> None:
    queues = {rank: deque(own) for rank, own in passes.items()}
    done: set[_Pass | None] = {None}
    while ready := [queue for queue in queues.values() if queue and queue[0].after(head) in done]:
        for queue in ready:
            while queue and queue[0].after(head) in done:
                done.add(queue.popleft())
    stuck = [f"rank {rank} waits for ever to take {queue[0]}" for rank, queue in queues.items() if queue]
    require(not stuck, f"its turns deadlock: {'; '.join(stuck[:4])}")


def _require_messages_in_order(passes: dict[int, list[_Pass]], head: int) -> None:
    """A channel is first in, first out."""
    made = {each: (rank, at) for rank, own in passes.items() for at, each in enumerate(own)}
    for rank, own in passes.items():
        channels = defaultdict(list)
        for each in own:
            if (source := each.after(head)) and made[source][0] != rank:
                channels[each.forward, made[source][0]].append((made[source][1], each))
        for (_, sender), taken in channels.items():
            for (sent, first), (next_sent, second) in itertools.pairwise(taken):
                if sent > next_sent:
                    raise HeadraceError(
                        f"rank {rank} takes {first} before {second}, but rank {sender} sends them in the other order"
                    )
