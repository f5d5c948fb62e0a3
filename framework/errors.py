"""How the user hears of trouble."""

import functools
import logging
import re
import threading

_warning = threading.Lock()


class HeadraceError(Exception):
    """A problem that the user can fix. The command line prints the message without a traceback."""


def warn_once(message: str) -> None:
    with _warning:  # a cache alone would let two threads through
        _warn(message)


@functools.cache
def _warn(message: str) -> None:
    logging.getLogger("framework").warning("%s", message)


def require(condition: object, message: str) -> None:
    if not condition:
        raise HeadraceError(message)


def require_choice(key: str, value: object, choices: tuple[str, ...]) -> None:
    require(value in choices, f"{key} is {value!r}, but must be one of: {', '.join(choices)}")


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting as a cause."""
    line = re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0]  # a heading takes what it announces
    return line[:300] or type(error).__name__
