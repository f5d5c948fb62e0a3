"""Marks a folder as this process's, so that it notices if the folder is deleted or replaced under the same path."""

import contextlib
import errno
import re
import uuid
from pathlib import Path

_NAME = re.compile(r"\.claim-[0-9a-f]{32}")
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


class Claim:
    """A mark on a folder: an empty file with a random name, which goes if the folder is deleted, moved or taken over.

    Inode numbers would not do: some mounts make them up, and others reuse them at once.
    """

    def __init__(self, folder: Path) -> None:
        self.name = f".claim-{uuid.uuid4().hex}"
        self._path = folder / self.name
        self._path.write_bytes(b"")

    def holds(self) -> bool:
        """Whether the path still leads to the folder that was claimed."""
        try:
            self._path.stat()
        except OSError as error:
            return error.errno not in _GONE  # a disk that does not answer has not changed hands
        return True

    def take_over(self) -> None:
        """Ends all other claims on the folder, such as those of killed jobs."""
        for other in claims_in(self._path.parent):
            if other != self._path:
                other.unlink(missing_ok=True)

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def claims_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob(".claim-*") if _NAME.fullmatch(path.name)]
