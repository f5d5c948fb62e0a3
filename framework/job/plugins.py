"""What a `_target_` needs beside Hydra: where its module is looked for, and whether it is to be called."""

import hashlib
import importlib
import inspect
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from framework.errors import HeadraceError, require
from framework.plan.plugins.plugin import with_arguments

TARGET = "_target_"
_FOR_HYDRA = (TARGET, "_partial_", "_recursive_", "_convert_", "_args_")


def search_in(folder: str) -> None:
    """Launchers differ in what they put on the path. These go last, so that no file there hides a library."""
    require(os.path.isdir(folder), f"plugin_dir is {folder}, which is not a folder")
    for path in map(os.path.abspath, (os.curdir, folder)):
        if path not in sys.path:
            sys.path.append(path)
    importlib.invalidate_caches()


def import_fault(target: str, folder: str, error: BaseException) -> BaseException:
    """The module's own error, unless it is the target that is missing."""
    if not (isinstance(error, ModuleNotFoundError) and f"{target}.".startswith(f"{error.name}.")):
        return error
    parent, _, name = str(error.name).rpartition(".")
    if parent:
        return HeadraceError(f"{sys.modules.get(parent, parent)} has no {name}")
    places = "the working directory" if folder == os.curdir else f"the working directory or in {folder}"
    return HeadraceError(f"no module {name} is installed, or lies in {places}")


def arguments_of(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in _FOR_HYDRA}


def name_in(section: Mapping[str, Any]) -> str:
    return with_arguments(str(section[TARGET]), arguments_of(section), *section.get("_args_", ()))


def takes_more(target: Any, section: Mapping[str, Any]) -> bool:
    """Whether the target is the policy or schedule itself, as against a class or a factory that makes one."""
    if inspect.isclass(target):
        return False
    try:
        inspect.signature(target).bind(*section.get("_args_", ()), **arguments_of(section))
    except TypeError:
        return True
    return False


def code_of(target: str) -> str | None:
    """A digest of the imported module that the name lies in."""
    while target and target not in sys.modules:
        target = target.rpartition(".")[0]
    file = getattr(sys.modules.get(target), "__file__", None)
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16] if file and os.path.isfile(file) else None
