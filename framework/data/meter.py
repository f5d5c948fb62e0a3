"""Shows how far tokenising has come: a live bar on a terminal, and plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from framework.console import write_line

_QUIET_SECONDS = 2.0
_SECONDS_BETWEEN_LINES = 10.0


@contextlib.contextmanager
def meter() -> Iterator[Callable[[float, int], None]]:
    """Gives a function of the share done and the tokens so far. It does not log, since any rank may do the work."""
    console, start = Console(stderr=True), 0.0
    live = sys.stderr.isatty() and not console.is_dumb_terminal
    bar = Progress(BarColumn(bar_width=12), TextColumn("{task.description}"), console=console, transient=True)
    task, due = bar.add_task("", total=1), _QUIET_SECONDS

    def show(share: float, tokens: int) -> None:
        nonlocal start, due
        start = start or time.monotonic()  # once the tokenizer has loaded
        if (seconds := time.monotonic() - start) < due:
            return
        left = f"  {timedelta(seconds=round(seconds * (1 - share) / share))} left" if 0 < share < 1 else ""
        text = f"tokenising {min(share, 0.99):.0%}  {tokens:,} tokens{left}"
        if live:
            bar.update(task, completed=share, description=text)
            bar.start()
        else:
            write_line(sys.stderr, text)
            due = seconds + _SECONDS_BETWEEN_LINES

    try:
        yield show
    finally:
        if live:
            bar.stop()
