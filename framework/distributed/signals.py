"""Handles SIGINT and SIGTERM, which either end the job or wait until the step can be saved.

Python runs a handler only on the main thread, which may be deep inside torch. So another thread listens too.
"""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from framework.console import write_line
from framework.distributed.causes import Terminated

_ERRORS: dict[int, type[BaseException]] = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: Terminated}
_ECHO_SECONDS = 1.0  # launchers and shells may each pass on the same signal


@dataclass
class _Deferral:
    """The first signal that arrived inside `deferred`, and when."""

    name: str | None = None
    since: float = 0.0

    def takes(self, number: int) -> bool:
        """Notes a signal, and returns whether it can wait. All can but a second Ctrl-C."""
        if self.name is None:
            self.name, self.since = signal.Signals(number).name, time.monotonic()
            if os.environ.get("LOCAL_RANK", "0") == "0":
                write_line(sys.stderr, f"{self.name}: saving after this step. Ctrl-C now ends the run without saving.")
        return number != signal.SIGINT or time.monotonic() - self.since < _ECHO_SECONDS


_deferral: _Deferral | None = None


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Keeps caught signals from ending the job. The caller looks at `received`, and stops where it can save."""
    global _deferral
    _deferral = _Deferral()
    try:
        yield
    finally:
        _deferral = None


def received() -> str | None:
    """Returns the name of the signal that has been deferred, if any."""
    return _deferral.name if _deferral else None


def catch(report: Callable[[BaseException], None]) -> None:
    """Passes both signals to `report` as exceptions, and raises them in the main thread.

    SIGTERM then no longer ends the process at once, since torchrun sends it before the real cause is printed.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def listen() -> None:
        while True:
            number = os.read(reader, 1)[0]
            if number in _ERRORS and not (_deferral and _deferral.takes(number)):
                report(_ERRORS[number]())
                return

    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, _unwind)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell's background jobs ignore it
        signal.signal(signal.SIGINT, _unwind)
    threading.Thread(target=listen, name="headrace signals", daemon=True).start()


def release() -> None:
    """Gives both signals their default handlers back, after `catch`."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is _unwind:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def interrupt_main() -> None:
    """Interrupts the main thread, if signals are caught, so that it closes its files and gives the terminal back."""
    global _deferral
    _deferral = None
    if signal.getsignal(signal.SIGTERM) is _unwind:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _unwind(number: int, frame: object) -> None:
    if _deferral is None and sys.exception() is None:  # or else it may be tidying up already
        raise _ERRORS[number]
