"""Compares the ways to use a number of ranks."""

from collections.abc import Iterable, Iterator

from framework.profiling.dry_run import Option
from framework.report.plans import lost_shares
from framework.sizes import format_size


def describe_layouts(options: Iterable[Option], ranks: int, tokens: int) -> Iterator[str]:
    yield f"Layouts for {ranks} ranks, simulated with the same micro-batches:"
    yield _row("depth", "parallel.data", "schedule", "tokens/s", "busy", "device", "host")
    seen = []
    for option in options:
        seen.append(option)
        cells = [str(ranks // option.replicas), str(option.replicas), option.schedule]
        if (planned := option.planned) is None:
            yield _row(*cells, "does not fit")
            continue
        assert planned.forecast is not None
        busy = 1 - sum(lost_shares(planned.forecast).values())
        device, host = max(map(planned.device_bytes, range(ranks))), sum(plan.footprint.host for plan in planned.plans)
        yield _row(*cells, f"{tokens / _seconds(option):,.0f}", f"{busy:.1%}", format_size(device), format_size(host))
    if best := recommendation(seen):
        yield f"Recommended: {best}"


def recommendation(options: Iterable[Option]) -> str | None:
    """The overrides of the fastest that fits."""
    best = min((option for option in options if option.planned), key=_seconds, default=None)
    return f"parallel.data={best.replicas} schedule={best.schedule}" if best else None


def _seconds(option: Option) -> float:
    assert option.planned is not None
    return option.planned.step_seconds


def _row(*cells: str) -> str:
    return "".join(cell.rjust(width) for cell, width in zip(cells, (7, 15, 10, 14, 8, 12, 12), strict=False))
