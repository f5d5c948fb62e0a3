"""Writes lines and progress for the user, in a way that a closed pipe cannot end a run."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TextIO, TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

_LONGEST_SILENCE = 5.0  # seconds
_SHARE_OF_WAIT = 0.1  # that a silence may last in a long wait, so that an hour's export does not fill the log

Part = TypeVar("Part")


@dataclass(eq=False)
class SlowWork:
    """Work that the user may have to wait for."""

    text: str
    total: int | None = None  # of its parts, if they can be counted
    done: int = 0
    start: float = field(default_factory=time.monotonic)

    def counting(self, parts: Iterable[Part]) -> Iterator[Part]:
        """Yields the parts, and counts each as done when the next is asked for."""
        for part in parts:
            yield part
            self.done += 1

    def __str__(self) -> str:
        parts = f": {self.done} of {self.total}" if self.total else ""
        return f"{self.text}{parts} ({time.monotonic() - self.start:.0f} s)"


_waits: list[SlowWork] = []  # the innermost last
_last_output = time.monotonic()


@contextlib.contextmanager
def waiting_for(text: str, total: int | None = None) -> Iterator[SlowWork]:
    """Names work that may be slow, for `showing_waits`. It also serves as a decorator."""
    _waits.append(wait := SlowWork(text, total))
    try:
        yield wait
    finally:
        _waits.remove(wait)


@contextlib.contextmanager
def showing_waits() -> Iterator[None]:
    """Says what is being waited for, on standard error, whenever the console has been silent for five seconds."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_LONGEST_SILENCE / 20):
            for wait in _waits[-1:]:
                now = time.monotonic()
                if now - _last_output >= max(_LONGEST_SILENCE, _SHARE_OF_WAIT * (now - wait.start)):
                    write_line(sys.stderr, f"... {wait}")

    _note_output()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _note_output() -> None:
    global _last_output
    _last_output = time.monotonic()


def write_line(stream: TextIO, text: str) -> None:
    """Writes one line. If the reader has gone, as after `| head`, this and all later output is dropped."""
    _note_output()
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
            _note_output()
        elif seconds >= self._next_line_at or share == 1:
            write_line(self._stream, text)
            self._next_line_at = seconds + self._seconds_between_lines

    def close(self, erase: bool = False) -> None:
        """Stops the live bar, which stays on the screen unless `erase` is set."""
        if self.is_live:
            self._bar.live.transient = erase
            self._bar.stop()
