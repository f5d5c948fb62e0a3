"""Tables that compare the layouts for several GPUs: that of `headrace plan`, and the reason for a choice of `auto`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from framework.plan.timeline import Delay
from framework.profiling.dry_run import Option
from framework.report.plans import DELAYS
from framework.sizes import format_size

_WIDTHS = (16, 15, 13, 14, 10, 13, 14)  # of the columns


def describe_layouts(options: Iterable[Option], ranks: int, tokens: int, other_passes: bool = False) -> Iterator[str]:
    """Yields a row for each layout, and then the one to use. `tokens` are those of a step."""
    left_out = ", and without the other passes" if other_passes else ""
    yield f"Layouts for {ranks} ranks, simulated with the same micro-batches{left_out}:"
    yield _row("pipeline depth", "parallel.data", "schedule", "tokens/s", "GPU busy", "fullest GPU", "host, in all")
    seen = []
    for option in options:
        seen.append(option)
        cells = [str(ranks // option.replicas), str(option.replicas), option.schedule]
        if (outlook := option.outlook) is None:
            yield _row(*cells, "does not fit")
            continue
        speed = f"{tokens / outlook.seconds:,.0f}", f"{outlook.busy:.1%}"
        yield _row(*cells, *speed, format_size(outlook.device), format_size(outlook.host))
    if best := recommendation(seen):
        yield f"Recommended: {best}"


def recommendation(options: Iterable[Option]) -> str | None:
    """Returns the overrides that choose the fastest layout that fits, or None if none does."""
    best = min((option for option in options if option.outlook), key=_seconds, default=None)
    return f"parallel.data={best.replicas} schedule={best.schedule}" if best else None


@dataclass(frozen=True)
class Candidate:
    """A layout that `auto` has tried, with its forecast or the reason that it has none."""

    depth: int
    replicas: int
    schedule: str
    micro_batch_size: int = 0
    seconds: float = math.inf  # of a step
    lost: dict[Delay, float] = field(default_factory=dict)  # shares of the step
    refusal: str = ""

    def __str__(self) -> str:
        return f"parallel.data={self.replicas} schedule={self.schedule}"


def fastest(candidates: Iterable[Candidate]) -> Candidate | None:
    """Returns the first of the fastest candidates, or None if all were refused."""
    return min((each for each in candidates if not each.refusal), key=lambda each: each.seconds, default=None)


def describe_choice(candidates: Sequence[Candidate], tokens: int) -> Iterator[str]:
    """Yields the choice, and a row for each candidate. The first one has the defaults. `tokens` are those of a step."""
    best, default = fastest(candidates), candidates[0]
    if best is None:
        yield f"No layout seems to fit by estimate, so auto takes the defaults, {default}."
        return
    if best is default:
        reason = "no other layout is simulated to be faster"
    elif default.refusal:
        reason = f"it is simulated to be the fastest, and {default} does not fit"
    else:
        reason = f"it is simulated to be the fastest, {default.seconds / best.seconds - 1:.1%} faster than {default}"
    yield f"Chose {best}, since {reason}. The layers' times are estimates:"
    yield (
        _row("pipeline depth", "parallel.data", "schedule", "micro-batch", "tokens/s", "GPU busy") + "  most time lost"
    )
    for each in candidates:
        cells = [str(each.depth), str(each.replicas), each.schedule]
        if each.refusal:
            yield f"{_row(*cells)}  {each.refusal.partition('. ')[0]}"
            continue
        worst = max(each.lost, key=each.lost.__getitem__)
        cells += [str(each.micro_batch_size), f"{tokens / each.seconds:,.0f}", f"{1 - sum(each.lost.values()):.1%}"]
        yield f"{_row(*cells)}  {each.lost[worst]:.1%} to {DELAYS[worst]}"


def _seconds(option: Option) -> float:
    assert option.outlook is not None
    return option.outlook.seconds


def _row(*cells: str) -> str:
    return "".join(cell.rjust(width) for cell, width in zip(cells, _WIDTHS, strict=False))
