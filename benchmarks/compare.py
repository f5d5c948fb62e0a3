"""Times Headrace beside other systems, and prints tables. Logs go to standard error.

The peers are optional: pip install -r benchmarks/requirements.txt
"""

import argparse
import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.metadata import PackageNotFoundError

from launching import Failed, hardware
from systems import (
    AUTO,
    EARLY,
    FP8,
    FSDP2,
    MUON,
    NO_OFFLOAD,
    ON_DEMAND,
    PREFETCH,
    ROUNDPIPE,
    ZERO2,
    ZERO3,
    Headrace,
    Peer,
    Timing,
)
from workload import CACHES, Workload

BUDGETS = (8, 16, 24, 48)
_PREDICTED_SECONDS = r"Predicted for full rows: (\S+) s"

Table = Iterator[list[str]]


@functools.cache
def timing(system: Headrace | Peer, work: Workload) -> Timing | str:
    """Or why there is none. Tables share their runs."""
    try:
        return system.time(work)
    except PackageNotFoundError as error:
        return f"needs {error.name}"
    except Failed as error:
        return str(error).replace("|", "/")


def side_by_side(work: Workload, *systems: Headrace | Peer) -> Table:
    yield ["System", "tokens/s", "Step (s)", "GPU (GiB)", "Host (GiB)"]
    for system in systems:
        if isinstance(result := timing(system, work), str):
            yield [system.name, result]
        else:
            spread = f"{min(result.seconds):.2f}-{max(result.seconds):.2f}"
            host = result.outcome.peak_host_bytes / 2**30
            yield [result.name, f"{result.speed:,.0f}", spread, f"{result.gpu_gib:.1f}", f"{host:.1f}"]


def start(work: Workload) -> Table:
    """It comes first, while the caches are empty."""
    yield ["From launch to the end of step 1 (s)", "Empty caches", "Warm"]
    for system, job in ((AUTO, work), (NO_OFFLOAD, replace(work, gpu_gib=None))):
        results = [timing(system, each) for each in (replace(job, warm_up=0, timed_steps=1), job)]
        seconds = [each if isinstance(each, str) else f"{each.outcome.first_step_seconds:.1f}" for each in results]
        yield [system.name, *seconds]


def against_no_offload(work: Workload) -> Table:
    """Gives each speed as a share of the plain model's, which has the whole GPU."""
    whole = replace(work, gpu_gib=None)
    cases = {
        "No offload": (NO_OFFLOAD, whole),
        f"{work.gpu_gib:g} GiB": (AUTO, work),
        f"{work.gpu_gib:g} GiB, 4 cores": (AUTO, replace(work, cores=4)),
        f"{work.gpu_gib:g} GiB, FP8": (FP8, work),
        "Whole GPU": (AUTO, whole),
        "Whole GPU, FP8": (FP8, whole),
        f"{work.gpu_gib:g} GiB, {ZERO3.name}": (ZERO3, work),
    }
    yield ["Case", "tokens/s", "Of no offload", "Step (s)", "Predicted", "GPU (GiB)", "Host (GiB)"]
    plain = timing(NO_OFFLOAD, whole)
    for name, case in cases.items():
        if isinstance(result := timing(*case), str):
            yield [name, result]
            continue
        share = "" if isinstance(plain, str) else f"{result.speed / plain.speed:.3f}"
        speed = f"{result.speed:,.0f}", share, f"{result.mean_seconds:.2f}", found_in(result, _PREDICTED_SECONDS)
        yield [name, *speed, f"{result.gpu_gib:.1f}", f"{result.outcome.peak_host_bytes / 2**30:.1f}"]


def found_in(result: Timing, pattern: str) -> str:
    return "".join(re.findall(pattern, result.outcome.log))


def peers_swept(work: Workload) -> Table:
    """Tries the rows that each peer takes at a time, and DeepSpeed's stage. Rows that do not fit are halved."""
    sweeps = [
        (replace(work, gpu_gib=None), NO_OFFLOAD, (8, 4, 2)),
        (work, ZERO3, (16, 8)),
        (work, ZERO2, (16,)),
        (work, ROUNDPIPE, (8, 4, 2)),
        (work, FSDP2, (16, 8)),
    ]
    shown = []
    for job, peer, sizes in sweeps:
        for line in side_by_side(job, *(replace(peer, rows=rows) for rows in sizes)):
            if line not in shown:
                shown.append(line)
                yield line


def budgets(work: Workload) -> Table:
    yield ["Budget (GiB)", "`swap=`", "tokens/s", "Step (s)", "Predicted", "GPU (GiB)", "Predicted"]
    for gib in BUDGETS:
        for policy, system in (("auto", AUTO), ("prefetch", PREFETCH)):
            if isinstance(result := timing(system, replace(work, gpu_gib=gib)), str):
                yield [str(gib), policy, result]
                continue
            seconds, memory = found_in(result, _PREDICTED_SECONDS), found_in(result, r"Rank 0: (\S+) GiB")
            speed = f"{result.speed:,.0f}", f"{result.mean_seconds:.2f}"
            yield [str(gib), policy, *speed, seconds, f"{result.gpu_gib:.1f}", memory]


def scaling(work: Workload, most: int) -> Table:
    """Each rank adds a batch. Every number of replicas is tried, and each schedule on the deepest pipeline."""
    yield ["Ranks", "`parallel.data`", "`schedule=`", "tokens/s", "Against one rank", "GPU (GiB)", "Host (GiB)"]
    alone = timing(AUTO, work)
    for ranks in sorted({2**power for power in range(most.bit_length())} | {most}):
        layouts = [(replicas, "looped") for replicas in range(1, ranks + 1) if ranks % replicas == 0]
        for replicas, schedule in sorted(layouts + [(1, "gpipe"), (1, "1f1b")] * (ranks > 1)):
            system = Headrace("", (f"parallel.data={replicas}", f"schedule={schedule}"))
            result = timing(system, replace(work, ranks=ranks, batch=work.batch * ranks)) if ranks > 1 else alone
            if isinstance(result, str):
                yield [str(ranks), str(replicas), schedule, result]
                continue
            gain = "" if isinstance(alone, str) else f"{result.speed / alone.speed:.2f}"
            host = max(step["host_bytes"] for step in result.outcome.steps) / 2**30
            yield [
                str(ranks),
                str(replicas),
                schedule,
                f"{result.speed:,.0f}",
                gain,
                f"{result.gpu_gib:.1f}",
                f"{host:.1f}",
            ]


TABLES: dict[str, Callable[[Workload], Table]] = {
    "start": start,
    "no-offload": against_no_offload,
    "exact": lambda work: side_by_side(work, AUTO, PREFETCH, ON_DEMAND, ZERO3, FSDP2),
    "unclipped": lambda work: side_by_side(work, EARLY, ROUNDPIPE),
    "muon": lambda work: side_by_side(work, AUTO, MUON),
    "whole-gpu": lambda work: side_by_side(replace(work, gpu_gib=None), AUTO, NO_OFFLOAD),
    "four-cores": lambda work: side_by_side(replace(work, cores=4), AUTO),
    "four-rows": lambda work: side_by_side(replace(work, batch=4), AUTO, ZERO3),
    "budgets": budgets,
    "peers": peers_swept,
}


def show(name: str, rows: Table) -> None:
    head = next(rows)
    print(f"\n{name}\n\n| {' | '.join(head)} |\n|---{'|---:' * (len(head) - 1)}|", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"of {', '.join(TABLES)}; by default, all")
    for name in ("model", "batch", "length", "gpu_gib", "timed_steps"):
        default = getattr(Workload, name)
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    parser.add_argument("--ranks", type=int, default=1, help="above 1, times Headrace on up to so many GPUs instead")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="an override for Headrace")
    arguments = vars(parser.parse_args())
    ranks, arguments["overrides"] = arguments.pop("ranks"), tuple(arguments.pop("set"))
    if ranks < 1 or (ranks > 1 and arguments["tables"]):
        sys.exit("--ranks must be at least 1, and above that gives a table of its own, so name no others.")
    if unknown := set(tables := arguments.pop("tables") or list(TABLES)) - TABLES.keys():
        sys.exit(f"There is no table named {min(unknown)}. Choose from {', '.join(TABLES)}.")
    print(hardware())
    if ranks > 1:
        return show("scaling", scaling(Workload(**arguments), ranks))
    with tempfile.TemporaryDirectory() as folder:
        if "start" in tables:
            os.environ.update({name: f"{folder}/{name}" for name in CACHES})
        for name in filter(tables.__contains__, TABLES):
            show(name, TABLES[name](Workload(**arguments)))


if __name__ == "__main__":
    main()
