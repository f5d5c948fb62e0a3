"""Writes lines and progress for the user, in a way that a closed pipe cannot end a run."""

import os
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column


def write_line(stream: TextIO, text: str) -> None:
    """Writes one line. If the reader has gone, as after `| head`, this and all later output is dropped."""
    try:
        stream.write(f"{text}\n")  # a single write keeps the lines of several ranks whole
        stream.flush()
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


class ProgressBar:
    """Shows progress as rich's live bar on a terminal, and as a plain line now and then in a log or a pipe."""

    def __init__(self, stream: TextIO, seconds_between_lines: float) -> None:
        self._stream = stream
        self._seconds_between_lines = seconds_between_lines
        self._next_line_at = 0.0
        console = Console(file=stream, highlight=False)
        self.is_live = stream.isatty() and not console.is_dumb_terminal
        text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False))
        self._bar = Progress(BarColumn(bar_width=12), text, console=console, refresh_per_second=2)
        self._task = self._bar.add_task("", total=1)

    def show(self, share: float, text: str, seconds: float = 0.0) -> None:
        """Shows that `share` of the work is done, `seconds` after it began."""
        if self.is_live:
            self._bar.update(self._task, completed=share, description=text)
            self._bar.start()
        elif seconds >= self._next_line_at or share == 1:
            write_line(self._stream, text)
            self._next_line_at = seconds + self._seconds_between_lines

    def close(self, erase: bool = False) -> None:
        """Stops the live bar, which stays on the screen unless `erase` is set."""
        if self.is_live:
            self._bar.live.transient = erase
            self._bar.stop()
