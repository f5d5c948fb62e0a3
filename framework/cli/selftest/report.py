"""Puts the test's findings into lines. Each verdict is `ok`, or `!!` for a part that failed or gave a wrong result."""

import math
import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field

from framework.cli.selftest.findings import Failure, HostLink, PeerLink, Rank, ToyRun, ToySize
from framework.distributed.causes import listed

# Layouts differ only in the order of their fp32 sums, so by far less. One lost micro-batch makes far more.
TOLERANCE = 1e-3
_TRIAL_COLUMNS = "{:20}{:>11}{:>11}{:>8}{:>15}{:>12}"


@dataclass
class Report:
    """The lines so far, and the names of the parts that went wrong."""

    lines: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    def machines(self, machines: Sequence[tuple[str, str, str]]) -> None:
        """Adds each rank's machine, given as its host name, software and hardware. Machines get numbers for names."""
        hosts = [host for host, _, _ in machines]
        for number, host in enumerate(dict.fromkeys(hosts)):
            ranks = [rank for rank, theirs in enumerate(hosts) if theirs == host]
            self._heading(f"Machine {number}, with {listed(ranks)}")
            self._note(*dict.fromkeys(machines[rank][1] for rank in ranks), machines[ranks[0]][2])

    def ranks(self, ranks: Sequence[Rank] | Failure) -> None:
        self._heading("Ranks")
        if isinstance(ranks, Failure):
            self._failed("the start of the ranks", ranks)
            return
        for number, rank in enumerate(ranks):
            peers = "unknown" if rank.peers is None else listed(rank.peers) if rank.peers else "none"
            access = "" if rank.device == "CPU" else f", peer-to-peer access: {peers}"
            self._note(f"{number}: {rank.device}, threads: {rank.threads}{access}")
        settings = dict.fromkeys(f"{name}={value}" for rank in ranks for name, value in rank.variables.items())
        if settings:
            self._note(" ".join(settings))

    def host_links(self, links: Sequence[HostLink] | Failure, on_gpu: bool) -> None:
        self._heading("Host to GPU, in GB/s" if on_gpu else "Host to device, in GB/s (on the CPU, copies in memory)")
        if isinstance(links, Failure):
            self._failed("the host's links", links)
            return
        self._note(f"{'rank':4}{'up':>9}{'down':>9}{'up, all at once':>18}{'down, all at once':>20}")
        for rank, link in enumerate(links):
            rates = zip(link[:4], (9, 9, 18, 20), strict=True)
            row = f"{rank:<4}" + "".join(f"{rate / 1e9:{width}.2f}" for rate, width in rates)
            self._verdict(f"the host's link to rank {rank}", row, "" if link.intact else "the data arrived changed")

    def peer_links(self, links_by_rank: Sequence[Sequence[PeerLink]] | Failure) -> None:
        self._heading("Rank to rank, in GB/s")
        if isinstance(links_by_rank, Failure):
            self._failed("the links between ranks", links_by_rank)
            return
        size = len(links_by_rank)
        links = {(link.source, link.target): link for theirs in links_by_rank for link in theirs}
        # In a small job, a column is a rank. In a large one, only neighbours were timed.
        is_complete = len(links) == size * (size - 1)
        titles = [f"to {rank}" for rank in range(size)] if is_complete else ["to prior", "to next"]
        self._note(f"from{''.join(f'{title:>9}' for title in titles)}{'to next, all at once':>23}{'latency':>11}")
        for source in range(size):
            following = (source + 1) % size
            targets = range(size) if is_complete else ((source - 1) % size, following)
            cells = (
                f"{links[source, target].rate / 1e9:9.2f}" if target != source else f"{'-':>9}" for target in targets
            )
            own = [link for link in links.values() if link.source == source]
            crowded = links[source, following].crowded_rate or math.nan
            latency = statistics.median(link.latency for link in own)
            row = f"{source:<4}{''.join(cells)}{crowded / 1e9:23.2f}{latency * 1e3:8.2f} ms"
            spoiled = [link.target for link in own if not link.intact]
            problem = f"the data reached {listed(spoiled)} changed" if spoiled else ""
            self._verdict(f"the links from rank {source}", row, problem)

    def toy(self, size: ToySize) -> None:
        """Adds the heading of the trials."""
        model = f"{size.blocks} blocks of width {size.width} in fp32"
        self._heading(f"Training {model}, for {size.steps} steps of {size.micro_batches} micro-batches")
        self._note(
            "A layout is positions x replicas. The forecast is the simulator's, for a step.",
            f"Losses and gradient norms may differ by {TOLERANCE:g} from one rank's, and those from plain PyTorch's.",
            _TRIAL_COLUMNS.format("layout", "measured", "forecast", "ratio", "communicators", "difference"),
        )

    def trial(self, name: str, trials: Sequence[ToyRun] | Failure, reference: ToyRun | None) -> None:
        """Adds a layout's row, from each rank's trial. With no reference, the result cannot be judged."""
        if isinstance(trials, Failure):
            self._failed(name, trials)
            return
        seconds, forecast = max(trial.seconds for trial in trials), trials[0].forecast
        difference = max(_difference(trial, reference) for trial in trials) if reference else math.nan
        times = f"{seconds * 1e3:.0f} ms", f"{forecast * 1e3:.0f} ms", f"{seconds / forecast:.2f}"
        row = _TRIAL_COLUMNS.format(name, *times, max(trial.communicators for trial in trials), f"{difference:.0e}")
        problem = "the result is wrong" if reference else "there is nothing to compare it with"
        self._verdict(name, row, "" if difference <= TOLERANCE else problem)

    def text(self, seconds: float) -> str:
        """Returns the report as a block of Markdown, which keeps its columns when it is pasted."""
        verdict = f"Failed: {'; '.join(self.faults)}." if self.faults else "All results are right."
        return "\n".join(
            ["```", "headrace doctor", *self.lines, "", f"{verdict} The test took {seconds:.0f} s.", "```"]
        )

    def _heading(self, text: str) -> None:
        self.lines += ["", text]

    def _note(self, *texts: str) -> None:
        self.lines += [f"    {text}" for text in texts]

    def _verdict(self, name: str, row: str, problem: str) -> None:
        self.lines.append(f"!!  {row}  {problem}" if problem else f"ok  {row}")
        if problem:
            self.faults.append(name)

    def _failed(self, name: str, failure: Failure) -> None:
        self.faults.append(name)
        # So deep an indent keeps backticks in the cause from ending the block.
        self.lines += [f"!!  {name} failed:", textwrap.indent(failure.cause, " " * 6)]


def _difference(trial: ToyRun, reference: ToyRun) -> float:
    """Returns the largest relative difference between their figures, which is infinite if one is not a number."""
    pairs = zip(trial.figures, reference.figures, strict=True)
    differences = [abs(ours - theirs) / abs(theirs) if theirs else math.inf for ours, theirs in pairs]
    return max(differences) if all(map(math.isfinite, differences)) else math.inf
