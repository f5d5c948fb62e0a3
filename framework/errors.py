"""Errors and warnings for the user, and the checks that raise them."""

import functools
import importlib.util
import logging
import re
import threading

# Each extra, and the package that it installs.
EXTRAS = {
    "hub": "datasets",
    "images": "pillow",
    "lora": "peft",
    "parquet": "pyarrow",
    "mlflow": "mlflow",
    "wandb": "wandb",
}
_MODULES = {"pillow": "PIL"}  # of the packages that are imported under another name
_warning = threading.Lock()


class HeadraceError(Exception):
    """A problem that the user can fix. The command line prints the message without a traceback."""


def warn_once(message: str) -> None:
    """Logs a warning, unless this process has already logged the same text."""
    with _warning:  # a cache alone would let two threads through
        _warn(message)


@functools.cache
def _warn(message: str) -> None:
    logging.getLogger("framework").warning("%s", message)


def require(condition: object, message: str) -> None:
    """Raises a `HeadraceError` with `message` unless `condition` is true. Use it for mistakes that a user can fix."""
    if not condition:
        raise HeadraceError(message)


def require_choice(key: str, value: object, choices: tuple[str, ...]) -> None:
    """Raises a `HeadraceError` that lists the choices, unless the config key has one of them as its value."""
    require(value in choices, f"{key} is {value!r}, but must be one of: {', '.join(choices)}")


def require_extra(extra: str, purpose: str) -> None:
    """Raises a `HeadraceError` unless the package of that optional extra is installed."""
    package = EXTRAS[extra]
    spec = importlib.util.find_spec(_MODULES.get(package, package))  # importing it would take seconds
    # A plain folder of that name in the working directory has a spec too, but no origin.
    # The advice names the package: from a bare clone, pip would look for `headrace[...]` in the index.
    require(spec and spec.origin, f"{purpose} needs the `{package}` package: pip install {package}")


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, shortened, to quote as a cause."""
    # A line that ends in a colon says little by itself, so it is joined to the next.
    text = re.sub(r":\s*\n\s*", ": ", str(error).strip())
    line = text.partition("\n")[0]
    return line[:300] or type(error).__name__
