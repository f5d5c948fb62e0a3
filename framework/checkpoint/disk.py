"""Small operations on files that survive a crash, replace nothing by accident, and work on network and FUSE mounts."""

import errno
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from framework.errors import warn_once

# How file systems say that they do not have an operation. None of these means that data was lost.
UNSUPPORTED = (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS, errno.EPERM, errno.EACCES, errno.EBADF)


def write_whole(path: Path, text: str) -> None:
    """Replaces a file's text atomically: after a crash, it has all of the old text or all of the new."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        scratch.write_text(text, encoding="utf-8")
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
    sync(path.parent)


def sync(*paths: Path) -> None:
    """Waits for files, or for a folder's list of them, to reach the disk."""
    for path in paths:
        try:
            file = os.open(path, os.O_RDONLY)
            try:
                os.fsync(file)
            finally:
                os.close(file)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            warn_once(f"The output's file system refuses fsync ({error.strerror}), so a power cut may undo a save.")


def numbered(path: Path, suffix: str = "") -> Iterator[Path]:
    """Yields `path`, `path_2`, `path_3` and so on, each with the suffix."""
    yield path.with_name(f"{path.name}{suffix}")
    for number in itertools.count(2):
        yield path.with_name(f"{path.name}_{number}{suffix}")


def free_name(path: Path, suffix: str = "") -> Path:
    """Returns the first of the `numbered` names that nothing has, not even a broken link."""
    return next(name for name in numbered(path, suffix) if not os.path.lexists(name))


def new_folder(path: Path, suffix: str = "") -> Path:
    """Makes a folder under the first of the `numbered` names that is free. Two processes never get the same one."""
    names = numbered(path, suffix)
    while True:
        folder = next(names)
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
