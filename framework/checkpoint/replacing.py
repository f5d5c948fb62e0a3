"""Lets an export take the place of an earlier one, and of nothing else.

Names do not tell an export from a downloaded model. So a replaceable export lists its files, each with a digest, and
a folder is replaced only if it holds nothing but those files, unchanged.
"""

import contextlib
import ctypes
import hashlib
import json
import logging
import os
from pathlib import Path

from framework.checkpoint.disk import UNSUPPORTED, free_name, sync
from framework.checkpoint.staging import Staging
from framework.errors import HeadraceError, require, warn_once
from framework.model.hf.fingerprint import fingerprint_of

log = logging.getLogger(__name__)

LISTING = ".headrace-export.json"

_MOST_BYTES = 1 << 24  # of a listing
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class ListedStaging(Staging):
    """Stages an export that lists its files. With `overwrite`, it replaces an earlier one of that kind."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self._replaces = folder if overwrite else None
        super().__init__(folder)

    def publish(self, folder: Path) -> Path:
        with self.writing() as path:
            names = [name for name in _files_in(path) if name != self._claim.name]
            listing = {"files": {name: _digest(path / name) for name in names}}
            (path / LISTING).write_text(json.dumps(listing, indent=2) + "\n")
        return super().publish(folder)

    def _require_available(self, folder: Path) -> None:
        if not os.path.lexists(folder):
            return
        obstacle = _obstacle_in(folder)
        advice = "" if obstacle else ". Give overwrite=True to replace it"
        require(self._replaces, f"{folder} exists already, and is not overwritten{advice}")
        require(not obstacle, f"{folder} is not overwritten, since {obstacle}.")

    def _move(self, path: Path, folder: Path) -> Path:
        # An export with a flaw has another name. And the earlier one may have changed while this was written.
        if folder != self._replaces or not os.path.lexists(folder) or _obstacle_in(folder):
            return super()._move(path, folder)
        names = _files_in(folder)
        earlier = _swap(path, folder)
        sync(folder.parent)
        _delete(earlier, names)
        return folder


def _obstacle_in(folder: Path) -> str | None:
    """Says why deleting the folder would lose more than an export. None if it would not."""
    if folder.is_symlink() or not folder.is_dir():
        return "it is a link or a file. Name a folder"
    if Path.cwd().is_relative_to(folder.resolve()):
        return "it is the working directory. Name another folder"
    try:
        names = _files_in(folder)
        listed = _listed_in(folder) if names else {}
        if listed is None:
            return "it is not an export of a Trainer. Delete it yourself, or name another folder"
        for name in (name for name in names if name != LISTING):
            if name not in listed:
                return f"the export did not write its {name}. Move that away. A tokenizer can be given as tokenizer="
            if (folder / name).is_symlink() or _digest(folder / name) != listed[name]:
                return f"its {name} has changed since the export. Move that away"
    except (OSError, HeadraceError) as error:
        return f"it cannot be read: {error}"
    return None


def _listed_in(folder: Path) -> dict[str, str] | None:
    """Returns the digests of an export's files by name, or None if the folder has no listing."""
    path = folder / LISTING
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        return None
    try:
        return dict(json.loads(path.read_bytes())["files"])
    except (ValueError, KeyError, TypeError):
        return None


def _files_in(folder: Path) -> list[str]:
    """Names all that is in the folder and its subfolders, apart from the subfolders themselves."""
    paths = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _digest(path: Path) -> str:
    """Returns a digest of a small file's bytes, or of samples of a file of weights."""
    if path.suffix == ".safetensors":
        return fingerprint_of([path])
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _swap(new: Path, folder: Path) -> Path:
    """Gives `new` the folder's name, and returns where the earlier folder is now."""
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.renameat2(_AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(folder), _RENAME_EXCHANGE) == 0:
        return new
    code = ctypes.get_errno()
    if code not in UNSUPPORTED:
        raise OSError(code, os.strerror(code), str(folder))
    earlier = folder.rename(free_name(folder, ".earlier"))
    warn_once(
        f"This file system cannot exchange two folders ({os.strerror(code)}), so an export is replaced in two steps. "
        "A crash between them leaves the earlier one in FOLDER.earlier."
    )
    try:
        new.rename(folder)
    except OSError:
        earlier.rename(folder)
        raise
    return earlier


def _delete(folder: Path, names: list[str]) -> None:
    """Deletes these files, and then the folders that are empty. A file that has appeared meanwhile stays."""
    for name in names:
        with contextlib.suppress(OSError):
            (folder / name).unlink()
    for inner, _, _ in os.walk(folder, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(inner)
    if folder.exists():
        log.warning("A part of the earlier export could not be deleted, and is in %s.", folder)
