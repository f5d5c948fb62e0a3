"""SIGINT and SIGTERM, for a process whose main thread may be deep inside torch, where no handler runs."""

import os
import signal
import sys
import threading
from collections.abc import Callable

from framework.runtime.causes import Terminated

_ERRORS: dict[int, type[BaseException]] = {signal.SIGINT: KeyboardInterrupt, signal.SIGTERM: Terminated}


def catch(report: Callable[[BaseException], None]) -> None:
    """SIGTERM no longer ends the process at once, since torchrun sends it before the real cause is printed."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def listen() -> None:
        while (number := os.read(reader, 1)[0]) not in _ERRORS:
            pass
        report(_ERRORS[number]())

    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, _unwind)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell's background jobs ignore it
        signal.signal(signal.SIGINT, _unwind)
    threading.Thread(target=listen, name="headrace signals", daemon=True).start()


def release() -> None:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is _unwind:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def interrupt_main() -> None:
    """Lets the main thread close its files and give the terminal back, if signals are caught."""
    if signal.getsignal(signal.SIGTERM) is _unwind:
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _unwind(number: int, frame: object) -> None:
    if sys.exception() is None:  # or else it may be tidying up already
        raise _ERRORS[number]
