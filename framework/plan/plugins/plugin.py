"""What a user's own policy and schedule have in common: how each is named, and how its errors are reported."""

import contextlib
import functools
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from framework.errors import HeadraceError, first_line, require
from framework.plan.passes.checker import ProgramError

_OTHERS_CODE = ("framework", "hydra", "omegaconf", "importlib", "contextlib")


@dataclass(frozen=True)
class Plugin:
    """A user's own policy or schedule. A config holds it beside its fields, so that those stay plain data."""

    value: Any  # the policy or the schedule, with its checks around it
    section: Mapping[str, Any] = field(default_factory=dict)  # the `_target_` and its arguments, if it came from one
    code: str | None = None  # a digest of that target's module


def plugin_of(config: object) -> Plugin | None:
    """Returns the plug-in of a swap or schedule config, or None for a built-in choice.

    `dataclasses.replace` carries the plug-in over, while `asdict`, `repr` and `==` go by its name.
    """
    return vars(config)["plugin"]


def name_of(function: Any) -> str:
    """Returns a name for a callable and its bound arguments that is the same in every process."""
    if isinstance(function, functools.partial):
        return with_arguments(name_of(function.func), function.keywords, *function.args)
    named = function if hasattr(function, "__qualname__") else type(function)
    name = f"{named.__module__}.{named.__qualname__}"
    return with_arguments(name, getattr(function, "__dict__", {})) if is_dataclass(function) else name


def with_arguments(name: str, keywords: Mapping[str, Any], *others: Any) -> str:
    """Formats a call, such as `name(1, key=2)`, leaving out objects' addresses."""
    arguments = [*map(repr, others), *(f"{key}={keywords[key]!r}" for key in sorted(keywords))]
    if not arguments:
        return name
    return re.sub(r" at 0x[0-9a-f]+>", ">", f"{name}({', '.join(arguments)})")


def require_takes(function: Callable[..., Any], *parameters: str) -> None:
    """Refuses a function that cannot be called with these positional parameters."""
    wanted = f"it must be a function of ({', '.join(parameters)})"
    require(callable(function), f"{wanted}, but is {function!r:.80}")
    # So that a misspelt argument is named, which the signature of a partial function does not do.
    inner = function if isinstance(function, functools.partial) else functools.partial(function)
    try:
        inspect.signature(inner.func).bind(*inner.args, *parameters, **inner.keywords)
    except TypeError as error:
        raise HeadraceError(f"{wanted} and of the arguments that it is given: {error}") from error


@contextlib.contextmanager
def blaming(group: str, name: str) -> Iterator[None]:
    """Turns any error into a `HeadraceError` that names the plug-in, as `group=name`."""
    try:
        yield
    except Exception as error:  # a user's code may raise anything
        raise HeadraceError(f"{group}={name}: {_describe(error)}") from error


@contextlib.contextmanager
def blaming_programs(**configs: Any) -> Iterator[None]:
    """Reports an unsound program as the fault of the plug-ins in `configs`, if they have any.

    It goes around planning, since some deadlocks show only once turns and placements have become programs.
    """
    try:
        yield
    except ProgramError as error:
        names = [f"{group}={config.name}" for group, config in configs.items() if plugin_of(config)]
        if not names:
            raise
        raise HeadraceError(f"{' with '.join(names)}: the ranks' programs would be unsound: {error}") from error


def _describe(error: BaseException) -> str:
    """Describes an error in one line, with the last place in the user's code that it passed through."""
    if isinstance(error, HeadraceError):
        return str(error)
    frames = [
        f" ({frame.f_code.co_filename}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _OTHERS_CODE
    ]
    return f"{type(error).__name__}: {first_line(error)}{frames[-1] if frames else ''}"
