"""What each thread of this process is doing. A thread is at work unless it says that it waits.

So slow code needs no marks to be safe from the time-out, and only code that waits for other ranks or lanes has any.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from enum import IntEnum, auto
from typing import NamedTuple

from framework.ops.streams import Stream


class For(IntEnum):
    """What is waited for. The earlier, the likelier to be the root of a stall."""

    TRANSFER = auto()  # which all its ranks have begun, so that nobody's work can hold it up
    DEVICE = auto()
    PEERS = auto()
    ALL = auto()
    LANE = auto()


class Wait(NamedTuple):
    kind: int
    text: str
    peers: Sequence[int] = ()


class Status(NamedTuple):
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
    """Counts this thread among those that may be at work."""
    turn_to(task)
    try:
        yield
    finally:
        del _tasks[threading.get_ident()]


def turn_to(task: object) -> None:
    _tasks[threading.get_ident()] = task


@contextlib.contextmanager
def waiting(kind: For, what: object, peers: Sequence[int] = ()) -> Iterator[None]:
    """These do not nest. `what` becomes text only when it is reported."""
    global _progress
    thread = threading.get_ident()
    _waits[thread] = next(_numbers), kind, what, peers
    try:
        yield
    finally:
        _progress = _waits.pop(thread)[0]


def drain(stream: Stream) -> None:
    with waiting(For.DEVICE, "the device"):
        stream.drain()


def status(main_thread: int) -> Status:
    tasks, waits = _tasks.copy(), _waits.copy()
    working = any(thread not in waits for thread in (main_thread, *tasks))
    transfer = max((number for number, kind, _, _ in waits.values() if kind is For.TRANSFER), default=0)
    described = [
        Wait(kind, f"{f'at {tasks[thread]} ' if thread in tasks else ''}for {what}", peers)
        for thread, (_, kind, what, peers) in waits.items()
        if transfer or not working
    ]
    return Status(working, _progress, transfer, sorted(described))
