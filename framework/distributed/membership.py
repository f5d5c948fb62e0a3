"""Connects this process to the other ranks, and keeps its one watchdog from then until it leaves."""

import atexit
import os
import socket
import sys
import threading
import time
import uuid
from concurrent.futures import Future
from datetime import timedelta
from typing import NoReturn

import torch.distributed as dist

from framework.distributed import wire
from framework.distributed.watchdog import Machine, Watchdog
from framework.errors import HeadraceError, first_line

# The time-out of every process group, since torch cannot tell a slow rank from a dead one. Its milliseconds fit an int.
NEVER = timedelta(days=20)
_LEAST_SECONDS_TO_JOIN = 60.0  # ranks start apart, and have no heartbeat yet
_watch: Watchdog | None = None


def begin(rank: int, size: int, timeout: float) -> None:
    """Connects to the other ranks and starts the watchdog, unless that has been done."""
    global _watch
    if _watch is None:
        group, machines = _connect(rank, size, max(timeout, _LEAST_SECONDS_TO_JOIN))
        _watch = Watchdog(group, rank, machines, timeout)
        atexit.register(_at_exit)


def is_member() -> bool:
    """Whether this process is between `begin` and `end`."""
    return _watch is not None


def end() -> None:
    """Waits until all ranks are leaving, and stops the watchdog."""
    global _watch
    if _watch is not None:
        _watch.leave()
        _watch = None


def report(error: BaseException) -> None:
    """Tells the watchdog of an error, which ends the job. Any thread may call this."""
    if watch := _watch:
        watch.report(error)


def fail(error: BaseException) -> NoReturn:
    """Ends the job with this error. Before the ranks have joined or after they have left, it only raises it."""
    if _watch is None:
        raise error
    _watch.fail(error)


def _connect(rank: int, size: int, seconds: float) -> tuple[dist.ProcessGroup | None, list[Machine]]:
    """Makes the default process group, and returns a second one for the watchdog, with every rank's machine."""
    own = Machine(socket.gethostname(), os.environ.get("GROUP_RANK", ""))
    if size == 1:
        return None, [own]
    machines: list[Machine] = []
    group: Future[dist.ProcessGroup] = Future()

    def connect() -> None:
        try:
            if not dist.is_initialized():
                _stay_on_this_machine(size)
                dist.init_process_group(
                    "gloo", store=_fresh_store(rank, size), rank=rank, world_size=size, timeout=NEVER
                )
            machines.extend(wire.all_gather(own))
            group.set_result(dist.new_group(timeout=NEVER, backend="gloo"))
        except Exception as error:
            group.set_exception(error)

    # torch has one time-out for connecting and for use. So a thread connects with none, and this one keeps the time.
    threading.Thread(target=connect, name="headrace join", daemon=True).start()
    try:
        return group.result(seconds), machines
    except (TimeoutError, RuntimeError, ValueError) as error:
        reason = first_line(error) if group.done() else f"not all {size} came in {seconds:g} s"
        raise HeadraceError(
            f"Rank {rank} ({own.host}) cannot join the other ranks: {reason}. Look for an error on the other machines, "
            "and set GLOO_SOCKET_IFNAME to the network interface that joins them."
        ) from error


def _stay_on_this_machine(size: int) -> None:
    """Where all ranks are on one machine, they listen on its loopback interface alone, since none is authenticated."""
    if os.environ.get("LOCAL_WORLD_SIZE") == str(size):
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo")


def _fresh_store(rank: int, size: int) -> dist.Store:
    """Returns a part of torchrun's key-value store that no earlier attempt at the job has used.

    After a restart the store still holds the last attempt's addresses, and machines count restarts apart. So rank 0
    makes up a prefix, and tells it to each rank under a name that that rank has just made up.
    """
    store = next(dist.rendezvous("env://", rank, size, timeout=NEVER))[0]
    own = uuid.uuid4().hex
    if rank:
        store.set(f"headrace/rank/{rank}", own)
        prefix = store.get(f"headrace/prefix/{own}").decode()
        store.set(f"{prefix}/{rank}", "")
        return dist.PrefixStore(prefix, store)
    untold = list(range(1, size))
    while untold := [other for other in untold if not store.check([f"{own}/{other}"])]:
        for other in untold:
            their_name = store.get(f"headrace/rank/{other}").decode()
            store.set(f"headrace/prefix/{their_name}", own)
        time.sleep(0.01)
    return dist.PrefixStore(own, store)


def _at_exit() -> None:
    """Leaves for a script that has not, since the interpreter cannot end while the watchdog is inside gloo."""
    if _watch is not None and (error := getattr(sys, "last_value", None)):
        _watch.fail(error)
    end()
