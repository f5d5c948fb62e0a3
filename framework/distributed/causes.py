"""Why a job ends, in the words that the user reads."""

import signal
import traceback
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch.distributed as dist

from framework.distributed.activity import For, Status
from framework.errors import HeadraceError, first_line

_RANKS_SHOWN, _WAITS_SHOWN = 6, 4


class Cause(NamedTuple):
    rank: int
    text: str
    status: int = 1
    trace: str = ""  # shown on that rank's machine only


class Refusal(HeadraceError):
    """One rank's error, which all ranks raise."""

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message)
        self.rank = rank


class Terminated(BaseException):
    """What KeyboardInterrupt is to SIGINT, for SIGTERM."""


def may_follow(error: BaseException) -> bool:
    """Whether another rank's end would explain the error. torchrun answers one with SIGTERM to the rest."""
    return isinstance(error, Terminated | dist.DistError) or (type(error) is RuntimeError and "/gloo/" in str(error))


def raised(error: BaseException, rank: int, hosts: Sequence[str]) -> Cause:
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
    reasons = "It was killed, as when its machine runs out of memory, or it crashed."
    return Cause(rank, f"error: {_named([rank], hosts)} died without a word. {reasons}")


def orphaned(rank: int, hosts: Sequence[str]) -> Cause:
    return Cause(rank, f"error: the torchrun that started {_named([rank], hosts)} is gone")


def silent(ranks: Sequence[int], seconds: float, hosts: Sequence[str]) -> Cause:
    return Cause(
        ranks[0],
        f"error: nothing was heard from {_named(ranks, hosts)} for {seconds:.0f} s (see parallel.timeout). "
        "The network is cut, a machine is down, or a process is stopped.",
    )


def stalled(statuses: Mapping[int, Status], seconds: float, hosts: Sequence[str]) -> Cause:
    awaited = {peer for status in statuses.values() for wait in status.waits for peer in wait.peers}

    def blame(rank: int) -> tuple[int, bool]:
        """After a stuck transfer or device comes a rank that is expected on a channel, and is on none."""
        waits = statuses[rank].waits
        absent = rank in awaited and not any(wait.peers for wait in waits)
        return min(For.PEERS, *(wait.kind for wait in waits)), not absent

    stuck = sorted((rank for rank, status in statuses.items() if status.waits), key=blame)
    lines = [f"error: the job has stalled for {seconds:.0f} s (see parallel.timeout). The likeliest cause is first:"]
    for rank in stuck[:_RANKS_SHOWN]:
        lines += [f"  {_named([rank], hosts)} waits {wait.text}" for wait in statuses[rank].waits[:_WAITS_SHOWN]]
    if len(stuck) > _RANKS_SHOWN:
        lines.append(f"  and {len(stuck) - _RANKS_SHOWN} more rank(s) wait")
    return Cause(stuck[0], "\n".join(lines))


def listed(ranks: Sequence[int]) -> str:
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks))}"


def _named(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    names = dict.fromkeys(hosts[rank] for rank in ranks)
    return " and ".join(f"{listed([rank for rank in ranks if hosts[rank] == name])} ({name})" for name in names)
