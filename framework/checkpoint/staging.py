"""Keeps an export under a temporary name until it is whole, so that nobody loads half a model."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from framework.checkpoint.claim import Claim, claims_in
from framework.checkpoint.disk import free_name, new_folder, sync
from framework.checkpoint.model_files import writing_model
from framework.errors import require, warn_once


class Staging:
    """The folder that an export is written in: `FOLDER.partial`, or `FOLDER_2.partial` and so on if that is taken."""

    def __init__(self, folder: Path) -> None:
        self._require_available(folder)
        with writing_model(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            self._path = new_folder(folder, ".partial")
            self._claim = Claim(self._path)
        self._weights: set[Path] = set()

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields the folder to write in, after checking that it is still the same one and has lost no weights."""
        with writing_model(self._path):
            require(self.is_intact(), f"{self._path} was deleted while the model was written to it")
            yield self._path
            self._weights.update(self._path.glob("*.safetensors"))

    def publish(self, folder: Path) -> Path:
        """Syncs the files, and renames the folder to `folder` or else the next free name. Returns the new path."""
        with self.writing() as path:
            for file in self._weights:
                _share(file, path.stat().st_mode & 0o666)
            sync(*path.rglob("*"), path)
        with self.writing() as path:  # again, since syncing takes long
            folder = self._move(path, folder)
            (folder / self._claim.name).unlink()
            sync(folder.parent)
        return folder

    def is_intact(self) -> bool:
        """Whether the folder is still this export's, and has all the weights that were written to it."""
        return self._claim.holds() and all(os.path.exists(file) for file in self._weights)

    def keep(self) -> Path:
        """Leaves the folder for good under its temporary name, and returns that."""
        self._claim.release()
        return self._path

    def discard(self) -> None:
        """Deletes the folder, unless it has been published or kept, or its path has become another's."""
        if self._claim.holds():
            shutil.rmtree(self._path, ignore_errors=True)

    def _require_available(self, folder: Path) -> None:
        require_free(folder)

    def _move(self, path: Path, folder: Path) -> Path:
        return path.rename(free_name(folder))


def require_free(folder: Path) -> None:
    require(not os.path.lexists(folder), f"{folder} exists already, and is not overwritten")


def remove_abandoned(folder: Path) -> None:
    """Deletes what killed exports to `folder` have left. The caller knows that none is running."""
    for pattern in (f"{folder.name}.partial", f"{folder.name}_[0-9]*.partial"):
        for path in folder.parent.glob(pattern):
            if claims_in(path):
                shutil.rmtree(path, ignore_errors=True)


def _share(file: Path, mode: int) -> None:
    """Gives a file the usual permissions. safetensors makes its files private, whatever the umask."""
    try:
        file.chmod(mode)
    except OSError as error:
        if file.stat().st_mode & mode != mode:  # a mount that refuses it usually sets the modes itself
            warn_once(f"The output's file system refuses chmod ({error.strerror}), so only you may read the weights.")
