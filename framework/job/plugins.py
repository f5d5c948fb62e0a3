"""Helps Hydra load a user's policy, schedule or objective from a `_target_`: finds it, and may call it."""

import hashlib
import importlib
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.errors import HeadraceError, require
from framework.plan.plugins.plugin import blaming, with_arguments

TARGET = "_target_"
_FOR_HYDRA = (TARGET, "_partial_", "_recursive_", "_convert_", "_args_")


def search_in(folder: str) -> None:
    """Puts the working directory and `folder` on Python's path, since launchers differ in what they put there."""
    require(os.path.isdir(folder), f"plugin_dir is {folder}, which is not a folder")
    for path in map(os.path.abspath, (os.curdir, folder)):
        if path not in sys.path:
            # They go last, so that no file there hides a library.
            sys.path.append(path)
    importlib.invalidate_caches()


def import_fault(target: str, folder: str, error: BaseException) -> BaseException:
    """Returns the error to report for a failed import: the module's own, or a plain one if the target is missing."""
    if not (isinstance(error, ModuleNotFoundError) and f"{target}.".startswith(f"{error.name}.")):
        return error
    parent, _, name = str(error.name).rpartition(".")
    if parent:
        return HeadraceError(f"{sys.modules.get(parent, parent)} has no {name}")
    places = "the working directory" if folder == os.curdir else f"the working directory or in {folder}"
    return HeadraceError(f"no module {name} is installed, or lies in {places}")


def arguments_of(section: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments that a config section gives its target."""
    return {key: value for key, value in section.items() if key not in _FOR_HYDRA}


def name_in(section: Mapping[str, Any]) -> str:
    """Returns the name by which a plug-in is shown: its target, with its arguments."""
    return with_arguments(str(section[TARGET]), arguments_of(section), *section.get("_args_", ()))


def takes_more(target: Any, section: Mapping[str, Any]) -> bool:
    """Whether the target needs more arguments than the section gives.

    If so it is the policy or schedule itself, and not a class or a factory that makes one.
    """
    if inspect.isclass(target):
        return False
    try:
        inspect.signature(target).bind(*section.get("_args_", ()), **arguments_of(section))
    except TypeError:
        return True
    return False


def checked_objective(name: str, objective: object) -> object:
    """Refuses what a target has made, unless it is an objective that a job can feed."""
    from framework.objectives.sequences import require_own_objective  # which imports transformers

    with blaming("objective", name):
        require_own_objective(objective)
    return objective


def code_of(target: str) -> str | None:
    """Returns a digest of the file that the target's module was imported from, for ranks to compare."""
    while target and target not in sys.modules:
        target = target.rpartition(".")[0]
    file = getattr(sys.modules.get(target), "__file__", None)
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16] if file and os.path.isfile(file) else None
