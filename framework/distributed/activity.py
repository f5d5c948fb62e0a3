"""Tracks what each thread of this process is doing, so that the watchdog can tell a slow rank from a stalled one.

A thread counts as working unless it says that it waits. So slow code needs no marks to be safe from the time-out,
and only code that waits for other ranks, lanes or the device has any.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from framework.ops.streams import Stream


class For(IntEnum):
    """What a thread waits for. The earlier a kind is listed, the likelier it is to be the root of a stall."""

    TRANSFER = auto()  # which all its ranks have begun, so that nobody's work can hold it up
    DEVICE = auto()
    PEERS = auto()
    ALL = auto()
    LANE = auto()


class Wait(NamedTuple):
    """One waiting thread, as reported: a `For`, the words for the user, and the ranks that it waits for."""

    kind: int
    text: str
    peers: Sequence[int] = ()


class Status(NamedTuple):
    """What a rank is doing, as each of its heartbeats reports it."""

    working: bool = True
    progress: int = 0  # changes whenever a wait ends
    transfer: int = 0  # tells one transfer in flight from the next; 0 with none
    waits: Sequence[Wait] = ()


# By thread. Single operations on a dict are atomic, so a step takes no lock for these.
_tasks: dict[int, object] = {}
_waits: dict[int, tuple[int, For, object, Sequence[int]]] = {}
_numbers = itertools.count(1)
_progress = 0
failure: BaseException | None = None  # of a lane, until the thread that started the lanes has raised it


@contextlib.contextmanager
def doing(task: object) -> Iterator[None]:
    """Registers this thread for the length of the block. It counts as working on `task` except while it waits."""
    turn_to(task)
    try:
        yield
    finally:
        del _tasks[threading.get_ident()]


def turn_to(task: object) -> None:
    """Changes the task that a report of a stall names for this thread. Call it inside `doing`."""
    _tasks[threading.get_ident()] = task


@contextlib.contextmanager
def waiting(kind: For, what: object, peers: Sequence[int] = ()) -> Iterator[None]:
    """Marks this thread as waiting, and so not working, for the length of the block. These blocks do not nest."""
    global _progress
    thread = threading.get_ident()
    _waits[thread] = next(_numbers), kind, what, peers  # `what` becomes text only when it is reported
    try:
        yield
    finally:
        _progress = _waits.pop(thread)[0]


def drain(stream: Stream) -> None:
    """Waits for a stream's work to end, marked as a wait for the device."""
    with waiting(For.DEVICE, "the device"):
        stream.drain()


def status(main_thread: int) -> Status:
    """Sums up the threads for a heartbeat. Waits are listed only if no thread works, or a transfer is in flight."""
    tasks, waits = _tasks.copy(), _waits.copy()
    working = any(thread not in waits for thread in (main_thread, *tasks))
    transfer = max((number for number, kind, _, _ in waits.values() if kind is For.TRANSFER), default=0)
    described = []
    if transfer or not working:
        for thread, (_, kind, what, peers) in waits.items():
            where = f"at {tasks[thread]} " if thread in tasks else ""
            described.append(Wait(kind, f"{where}for {what}", peers))
    return Status(working, _progress, transfer, sorted(described))
