"""Errors and warnings for the user, and the checks that raise them."""

import functools
import importlib.util
import logging
import re
import threading

EXTRAS = {"hub": "datasets", "lora": "peft", "parquet": "pyarrow"}  # each extra, and the package that it installs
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


def require_extra(extra: str, purpose: str) -> None:
    """Refuses to go on without an optional package. It imports nothing, since these take seconds to import."""
    package = EXTRAS[extra]
    spec = importlib.util.find_spec(package)
    # A plain folder of that name in the working directory has a spec too, but no origin.
    # The advice names the package: from a bare clone, pip would look for `headrace[...]` in the index.
    require(spec and spec.origin, f"{purpose} needs the `{package}` package: pip install {package}")


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting as a cause."""
    line = re.sub(r":\s*\n\s*", ": ", str(error).strip()).partition("\n")[0]  # a heading takes what it announces
    return line[:300] or type(error).__name__
