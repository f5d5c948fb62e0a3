"""Runs the parts of the test in child processes, so that the test outlasts one that fails, hangs or crashes.

A failure on one rank leaves the others waiting inside gloo or NCCL, and the watchdog then ends them all. So each rank
that torchrun starts only supervises, and never opens a GPU. Its child is the rank of a second job, which does the work:

    rank 0 ---- gloo ---- rank 1        these agree on how a part went, and after a failure start new children
      |                     |
    child 0 --- NCCL --- child 1        these have the devices, and a watchdog of their own
"""

import contextlib
import json
import multiprocessing
import os
import pkgutil
import sys
import tempfile
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from framework.cli.selftest.findings import Failure
from framework.cli.selftest.privacy import anonymous
from framework.cli.startup import importing
from framework.distributed import activity
from framework.distributed.world import ParallelConfig, World, joined

_LONGEST_PART = 600.0  # seconds. The watchdog ends a hang sooner, but not an endless loop or a stopped process
_PATIENCE = 15.0  # for a child that is ending


class Child:
    """This rank's child, which is started when it is needed. Every rank makes the same calls."""

    def __init__(self, world: World, device: str, config: ParallelConfig) -> None:
        self._world, self._device, self._config = world, device, config
        self._folder = tempfile.TemporaryDirectory(prefix="headrace-doctor-")
        self._cause_file = Path(self._folder.name, "cause.json")
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, function: str, *arguments: object) -> list[Any] | Failure:
        """Returns each child's `function(world, *arguments)`, or why they failed.

        The function is named as `module:name`, so that only the children import it.
        """
        process, connection = self._running = self._running or self._start()
        try:
            connection.send((function, arguments))
            timed_out = not connection.poll(_LONGEST_PART)
            outcome = Failure(f"It did not end in {_LONGEST_PART:g} s.") if timed_out else connection.recv()
        except (EOFError, OSError):
            process.join(_PATIENCE)
            outcome = Failure("")
        outcomes = self._world.gather(outcome)
        failures = [outcome.cause for outcome in outcomes if isinstance(outcome, Failure)]
        if not failures:
            return outcomes
        ending = f"Rank {self._world.rank} ended with status {process.exitcode}." if process.exitcode else ""
        self._kill()
        recorded, endings = zip(*self._world.gather((self._recorded_cause(), ending)), strict=True)
        cause = next(filter(None, (*recorded, *failures, *endings)), "A rank ended early.")
        return Failure(anonymous(cause, self._world))

    def close(self) -> None:
        if self._running:
            process, connection = self._running
            connection.close()  # on which it leaves its job
            process.join(_PATIENCE)
            self._kill()
        self._folder.cleanup()

    def _start(self) -> tuple[BaseProcess, Connection]:
        self._cause_file.unlink(missing_ok=True)
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._device, self._config, self._cause_file))
        process.start()
        theirs.close()
        return process, ours

    def _kill(self) -> None:
        assert self._running is not None
        (process, connection), self._running = self._running, None
        process.kill()
        process.join(_PATIENCE)
        connection.close()

    def _recorded_cause(self) -> str:
        """Returns what the child's watchdog wrote as if for torchrun. One rank of each machine has that."""
        with contextlib.suppress(FileNotFoundError):
            return json.loads(self._cause_file.read_text())["message"]["message"]
        return ""


def _serve(connection: Connection, device: str, config: ParallelConfig, cause_file: Path) -> None:
    """Runs the functions that the parent names, until it closes the connection."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # NCCL's log has host names, so it must stay out of the report
    os.environ["TORCHELASTIC_ERROR_FILE"] = str(cause_file)
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # the store is there already, be it torchrun's or rank 0's
    os.environ.setdefault("TORCHELASTIC_RUN_ID", "doctor")  # so that the watchdog notices if the parent dies
    with joined(device, config) as world:
        while True:
            try:
                with activity.waiting(activity.For.ALL, "the other ranks to end this part"):
                    name, arguments = connection.recv()
            except EOFError:
                return
            with importing():
                function = pkgutil.resolve_name(name)
            connection.send(function(world, *arguments))
