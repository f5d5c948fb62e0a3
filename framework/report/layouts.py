"""The table in which `headrace plan` compares the layouts for several GPUs."""

from collections.abc import Iterable, Iterator

from framework.profiling.dry_run import Option
from framework.report.plans import lost_shares
from framework.sizes import format_size

_WIDTHS = (16, 15, 10, 14, 10, 13, 14)  # of the columns


def describe_layouts(options: Iterable[Option], ranks: int, tokens: int) -> Iterator[str]:
    """Yields a row for each layout, and then the one to use. `tokens` are those of a step."""
    yield f"Layouts for {ranks} ranks, simulated with the same micro-batches:"
    yield _row("pipeline depth", "parallel.data", "schedule", "tokens/s", "GPU busy", "fullest GPU", "host, in all")
    seen = []
    for option in options:
        seen.append(option)
        cells = [str(ranks // option.replicas), str(option.replicas), option.schedule]
        if (planned := option.planned) is None:
            yield _row(*cells, "does not fit")
            continue
        assert planned.forecast is not None
        busy = 1 - sum(lost_shares(planned.forecast).values())
        device = max(planned.device_bytes(rank) for rank in range(ranks))
        host = sum(plan.footprint.host for plan in planned.plans)
        yield _row(*cells, f"{tokens / _seconds(option):,.0f}", f"{busy:.1%}", format_size(device), format_size(host))
    if best := recommendation(seen):
        yield f"Recommended: {best}"


def recommendation(options: Iterable[Option]) -> str | None:
    """Returns the overrides that choose the fastest layout that fits, or None if none does."""
    best = min((option for option in options if option.planned), key=_seconds, default=None)
    return f"parallel.data={best.replicas} schedule={best.schedule}" if best else None


def _seconds(option: Option) -> float:
    assert option.planned is not None
    return option.planned.step_seconds


def _row(*cells: str) -> str:
    return "".join(cell.rjust(width) for cell, width in zip(cells, _WIDTHS, strict=False))
