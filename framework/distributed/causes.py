"""Puts the reason that a job ends into the words that the user reads."""

import signal
import traceback
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch.distributed as dist

from framework.distributed.activity import For, Status
from framework.errors import HeadraceError, first_line
from framework.sizes import count_of

_RANKS_SHOWN, _WAITS_SHOWN = 6, 4


class Cause(NamedTuple):
    """Why the job ends: the rank at fault, the message, and the exit status of every process."""

    rank: int
    text: str
    status: int = 1
    trace: str = ""  # shown on that rank's machine only


class Refusal(HeadraceError):
    """An error that one rank found and all ranks raise. `rank` is the one that found it."""

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank


class Terminated(BaseException):
    """Raised on SIGTERM, as KeyboardInterrupt is on SIGINT."""


def may_follow(error: BaseException) -> bool:
    """Whether the error may be only a result of another rank's end, and so not the cause to report.

    That end breaks the connections to the rank, and torchrun answers it with SIGTERM to the rest.
    """
    return isinstance(error, Terminated | dist.DistError) or (type(error) is RuntimeError and "/gloo/" in str(error))


def raised(error: BaseException, rank: int, hosts: Sequence[str]) -> Cause:
    """Describes an exception or a signal. Only an unexpected exception comes with its traceback."""
    rank = error.rank if isinstance(error, Refusal) else rank
    who = _named([rank], hosts)
    if isinstance(error, KeyboardInterrupt):
        return Cause(rank, f"Rank {rank} ({hosts[rank]}) was interrupted", 128 + signal.SIGINT)
    if isinstance(error, Terminated):
        return Cause(rank, f"error: {who} was told to stop (SIGTERM)", 128 + signal.SIGTERM)
    prefix = f"error on {who}" if len(hosts) > 1 else "error"
    if isinstance(error, HeadraceError):
        return Cause(rank, f"{prefix}: {error}")
    trace = "".join(traceback.format_exception(error))
    return Cause(rank, f"{prefix}: {type(error).__name__}: {first_line(error)}", trace=trace)


def died(rank: int, hosts: Sequence[str]) -> Cause:
    """Describes a rank whose process ended with no report."""
    reasons = "It was killed, as when its machine runs out of memory, or it crashed."
    return Cause(rank, f"error: {_named([rank], hosts)} died without a word. {reasons}")


def orphaned(rank: int, hosts: Sequence[str]) -> Cause:
    """Describes a rank whose launcher has ended."""
    return Cause(rank, f"error: the torchrun that started {_named([rank], hosts)} is gone")


def silent(ranks: Sequence[int], seconds: float, hosts: Sequence[str]) -> Cause:
    """Describes ranks whose heartbeats have stopped."""
    return Cause(
        ranks[0],
        f"error: nothing was heard from {_named(ranks, hosts)} for {seconds:.0f} s (see parallel.timeout). "
        "The network is cut, a machine is down, or a process is stopped.",
    )


def stalled(statuses: Mapping[int, Status], seconds: float, hosts: Sequence[str]) -> Cause:
    """Describes a job that makes no progress, by listing what its ranks wait for, the likeliest culprit first."""
    awaited = {peer for status in statuses.values() for wait in status.waits for peer in wait.peers}

    def blame(rank: int) -> tuple[int, bool]:
        """Sorts a stuck transfer or device first, and then a rank that is expected on a channel but is on none."""
        waits = statuses[rank].waits
        absent = rank in awaited and not any(wait.peers for wait in waits)
        return min(For.PEERS, *(wait.kind for wait in waits)), not absent

    stuck = sorted((rank for rank, status in statuses.items() if status.waits), key=blame)
    lines = [f"error: the job has stalled for {seconds:.0f} s (see parallel.timeout). The likeliest cause is first:"]
    for rank in stuck[:_RANKS_SHOWN]:
        lines += [f"  {_named([rank], hosts)} waits {wait.text}" for wait in statuses[rank].waits[:_WAITS_SHOWN]]
    if len(stuck) > _RANKS_SHOWN:
        lines.append(f"  and {count_of(len(stuck) - _RANKS_SHOWN, 'more rank waits', 'more ranks wait')}")
    return Cause(stuck[0], "\n".join(lines))


def listed(ranks: Sequence[int]) -> str:
    """Writes ranks for a message, as in "rank 2" or "ranks 0, 1"."""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def _named(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    names = dict.fromkeys(hosts[rank] for rank in ranks)
    return " and ".join(f"{listed([rank for rank in ranks if hosts[rank] == name])} ({name})" for name in names)
