"""Slows CPU ranks' copies, updates and messages to the rates of a described machine, inside their own processes.

Bytes cross a wire in small pieces, for which its users take turns. Sizes are those of the real tensors, and nothing
here comes from the simulator, so it can check how that shares links out.
"""

import contextlib
import fcntl
import functools
import math
import struct
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from framework.distributed.links import Links
from framework.engine.executor import Executor, Run
from framework.plan.program import Action, Channel, Kind

_PIECE_SECONDS = 0.004
_STATE_BYTES = 16  # of an fp32 parameter, which an update reads and writes


class Wire:
    """Carries `rate` bytes a second, for all threads and processes that name its file."""

    def __init__(self, path: Path, rate: float) -> None:
        self.rate, self._path = rate, path
        path.touch()

    def book(self, size: float, earliest: float) -> float:
        """Takes the wire's next turn, and returns when so many bytes will have crossed."""
        with self._path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            (free_at,) = struct.unpack("d", file.read() or bytes(8))
            end = max(free_at, earliest) + size / self.rate
            file.seek(0)
            file.write(struct.pack("d", end))
        return end


def cross(wires: Sequence[Wire], size: float) -> None:
    """Returns once `size` bytes have passed through all the wires. A wire that is listed twice carries them twice."""
    pieces = math.ceil(size / min(wire.rate for wire in wires) / _PIECE_SECONDS)
    end = time.monotonic()
    for _ in range(pieces):
        # From the last piece's end and not from now, so that late wake-ups do not add up.
        end = max([wire.book(size / pieces, end) for wire in wires])
        time.sleep(max(end - time.monotonic(), 0))


@contextlib.contextmanager
def throttled(folder: Path, rank: int, links: Sequence[float], update: float, host_bandwidth: float) -> Iterator[None]:
    """Makes this rank's steps run as on GPUs with links of these rates, and no peer-to-peer access.

    All ranks give the same empty folder. `update` is the rate at which a rank's cores get through optimizer state.
    """
    up = [Wire(folder / f"up{at}", rate) for at, rate in enumerate(links)]
    down = [Wire(folder / f"down{at}", rate) for at, rate in enumerate(links)]
    cores, memory = Wire(folder / f"cores{rank}", 2 * update), Wire(folder / "memory", host_bandwidth)
    perform, agreed = Executor.perform, Links._agreed
    waiting: dict[Channel, functools.partial[None]] = {}  # until the channel's ranks have met

    def slow_perform(executor: Executor, run: Run, action: Action) -> None:
        kind, lane = action.kind, action.lane
        if run.needs(action) and kind in (Kind.FETCH, Kind.RESTORE, Kind.OFFLOAD):
            size = executor._tensor(run, action.reads[0]).nbytes
            cross([down[rank] if kind is Kind.OFFLOAD else up[rank], memory], size)
        elif kind is Kind.UPDATE and run.update:
            cross([cores, memory], 2 * _STATE_BYTES * executor.shards.states[action.index].layout.count)
        elif run.needs(action) and isinstance(lane, Channel) and kind is not Kind.RECEIVE:
            size = executor._tensor(run, (action.reads + action.writes)[0]).nbytes
            share = 1 if kind is Kind.SEND else 1 - 1 / len(lane.ranks)  # in a ring, each sends to the next
            target = lane.ranks[(lane.ranks.index(rank) + 1) % len(lane.ranks)]
            waiting[lane] = functools.partial(cross, [down[rank], memory, memory, up[target]], size * share)
        perform(executor, run, action)

    @contextlib.contextmanager
    def slow_agreed(links: Links, channel: Channel) -> Iterator[Any]:
        with agreed(links, channel) as group:
            if channel in waiting:
                waiting.pop(channel)()
            yield group

    with mock.patch.object(Executor, "perform", slow_perform), mock.patch.object(Links, "_agreed", slow_agreed):
        yield
