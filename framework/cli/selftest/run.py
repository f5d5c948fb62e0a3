"""Runs the parts of the test in order, and prints the report."""

import contextlib
import socket
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from framework.cli.selftest import facts
from framework.cli.selftest.child import Child
from framework.cli.selftest.findings import Failure, ToySize
from framework.cli.selftest.report import Report
from framework.console import write_line
from framework.distributed.world import ParallelConfig, joined
from framework.errors import require, require_choice
from framework.plan.schedules import SCHEDULES, ScheduleConfig

_TIMEOUT = 30.0  # no part of a toy's step takes long, and a link that hangs costs this much in each layout
_USAGE = "Under torchrun, `headrace doctor` takes only device=cpu|cuda|auto and parallel.share_gpu=true|false"

# Takes the part's description, its function as `module:name` in this package, and that function's arguments.
Runner = Callable[..., list[Any] | Failure]


def main(words: Sequence[str]) -> None:
    """Tests the ranks that torchrun has started, and raises on all of them if a part failed or was wrong."""
    device, config = _options(words)
    start, report = time.monotonic(), Report()
    with (
        joined("cpu", replace(config, timeout=ParallelConfig.timeout)) as world,
        contextlib.closing(Child(world, device, config)) as child,
    ):

        def run(description: str, function: str, *arguments: object) -> list[Any] | Failure:
            if world.rank == 0:
                write_line(sys.stderr, f"... {description} ({time.monotonic() - start:.0f} s)")
            return child.run(f"{__package__}.{function}", *arguments)

        report.machines(world.gather((socket.gethostname(), facts.software(), facts.hardware())))
        examine(run, report)
        if world.rank == 0:
            write_line(sys.stdout, report.text(time.monotonic() - start))
    require(not report.faults, f"The doctor's test failed at: {'; '.join(report.faults)}. Its report has the causes.")


def examine(run: Runner, report: Report) -> None:
    """Runs every part, whichever fail, unless the ranks cannot even start."""
    ranks = run("Starting the ranks", "facts:rank")
    report.ranks(ranks)
    if isinstance(ranks, Failure):
        return
    on_gpu = all(rank.device != "CPU" for rank in ranks)
    report.host_links(run("Timing the host's links", "links:host_link"), on_gpu)
    if len(ranks) > 1:
        report.peer_links(run("Timing the links between ranks", "links:peer_links"))

    size = ToySize.suiting(len(ranks), on_gpu)
    report.toy(size)
    plain = run("Training with plain PyTorch", "toy:plainly", size)
    if isinstance(plain, Failure):
        report.trial("plain PyTorch", plain, None)
    reference = None if isinstance(plain, Failure) else plain[0]
    alone = run("Training on one rank", "toy:on_one_rank", size)
    report.trial("one rank", alone if isinstance(alone, Failure) else alone[:1], reference)
    if not isinstance(alone, Failure) and (reference is None or "one rank" not in report.faults):
        reference = alone[0]
    for schedule, replicas in layouts(len(ranks), size.blocks):
        name = f"{len(ranks) // replicas} x {replicas} {schedule}"
        report.trial(name, run(f"Training as {name}", "toy:in_layout", size, schedule, replicas), reference)


def layouts(ranks: int, blocks: int) -> list[tuple[str, int]]:
    """Returns each schedule with each number of replicas. With no pipeline, the default schedule stands for all."""
    if ranks == 1:
        return []
    pipelined = [replicas for replicas in range(1, ranks) if ranks % replicas == 0 and ranks // replicas <= blocks]
    return [*((schedule, replicas) for replicas in pipelined for schedule in SCHEDULES), (ScheduleConfig.name, ranks)]


def _options(words: Sequence[str]) -> tuple[str, ParallelConfig]:
    values = {"device": "auto", "parallel.share_gpu": "false"}
    for word in words:
        key, _, value = word.partition("=")
        require(key in values, f"{_USAGE}, and not {word!r}")
        values[key] = value.lower()
    require_choice("device", values["device"], ("auto", "cuda", "cpu"))
    require_choice("parallel.share_gpu", values["parallel.share_gpu"], ("true", "false"))
    return values["device"], ParallelConfig(share_gpu=values["parallel.share_gpu"] == "true", timeout=_TIMEOUT)
