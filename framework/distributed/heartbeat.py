"""Carries the watchdog's messages between ranks, as JSON on a gloo group of their own.

gloo connects each pair of ranks directly, and fails a receive as soon as its sender's process ends. A TCPStore would
notice a death only by its silence, and would go away with its agent.
"""

import json
from typing import NamedTuple

import torch
import torch.distributed as dist

from framework.distributed.activity import Status, Wait
from framework.distributed.causes import Cause

_CHARACTERS = 10_000  # of a cause's text, of its trace, or of all waits
_BYTES = 20 * _CHARACTERS  # JSON takes at most 6 for each
_WAITS = 8


class Beat(NamedTuple):
    """One message of the watchdog: a rank's report to rank 0, or rank 0's answer."""

    status: Status = Status()
    cause: Cause | None = None
    done: bool = False  # to rank 0: this rank is leaving. From it: the job is over
    speak: bool = False  # from rank 0: print the cause, for your machine


class Line:
    """The watchdog's connection to one other rank. Both methods raise RuntimeError once that rank's process ends."""

    def __init__(self, group: dist.ProcessGroup, peer: int) -> None:
        self._group, self._peer = group, peer
        self._received = bytearray(_BYTES)  # gloo lets a message be shorter than its buffer

    def send(self, beat: Beat) -> None:
        """Sends a beat, with its texts cut to fit the receiver's buffer."""
        waits = [wait._replace(text=wait.text[: _CHARACTERS // _WAITS]) for wait in beat.status.waits[:_WAITS]]
        if cause := beat.cause:
            cause = cause._replace(text=cause.text[:_CHARACTERS], trace=cause.trace[-_CHARACTERS:])
        shortened = beat._replace(status=beat.status._replace(waits=waits), cause=cause)
        text = json.dumps(shortened, ensure_ascii=False)
        data = bytearray(f"{text}\0", "utf-8", "replace")
        self._group.send([torch.frombuffer(data, dtype=torch.uint8)], self._peer, 0).wait()

    def receive(self) -> Beat:
        self._group.recv([torch.frombuffer(self._received, dtype=torch.uint8)], self._peer, 0).wait()
        text = self._received[: self._received.find(0)]
        (working, progress, transfer, waits), cause, done, speak = json.loads(text)
        status = Status(working, progress, transfer, [Wait(*wait) for wait in waits])
        return Beat(status, cause and Cause(*cause), done, speak)
