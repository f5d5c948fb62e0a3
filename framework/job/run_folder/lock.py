"""Keeps a second job out of an output folder."""

import contextlib
import errno
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from framework.errors import require, warn_once

LOCK = ".lock"


@contextlib.contextmanager
def locked(folder: Path, seconds: float) -> Iterator[None]:
    """Holds the folder's lock, and refuses if another job still has it after `seconds`.

    The lock file stays afterwards, unless the folder has nothing else.
    """
    path, deadline = folder / LOCK, time.monotonic() + seconds
    while True:
        with contextlib.ExitStack() as stack:
            file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            stack.callback(os.close, file)
            if _take(file, folder, stack):
                try:
                    yield
                finally:
                    _remove_if_alone(file, path)
                return
        require(time.monotonic() < deadline, f"Another job is using {folder}. Stop it, or give another output_dir.")
        time.sleep(0.05)


def _take(file: int, folder: Path, stack: contextlib.ExitStack) -> bool:
    """Tries once to take the lock, and returns whether it has. Closing `stack` releases it."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):  # the second is how CIFS says that another has it
            return False
        cause = error.strerror
    else:
        stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # a forked child would keep it past the close
        return True
    # Without locks, as on some NFS and Lustre mounts, the file names the process that has it.
    if _is_running(os.read(file, 512).decode(errors="replace")):
        return False
    stack.callback(_name_holder, file, "")
    _name_holder(file, _name_of(psutil.Process()))
    warn_once(f"The file system of {folder} has no locks ({cause}), so a job on another machine is not kept out.")
    return True


def _name_holder(file: int, name: str) -> None:
    with contextlib.suppress(OSError):
        os.lseek(file, 0, os.SEEK_SET)
        os.write(file, name.ljust(512).encode())


def _name_of(process: psutil.Process) -> str:
    return f"{process.pid} {process.create_time():.0f} {socket.gethostname()}"


def _is_running(holder: str) -> bool:
    try:
        process = psutil.Process(int(holder.partition(" ")[0]))
        return _name_of(process) == holder.strip() and process.status() != psutil.STATUS_ZOMBIE
    except (ValueError, psutil.Error):
        return False


def _remove_if_alone(file: int, path: Path) -> None:
    """Deletes the lock file if the folder has nothing else."""
    with contextlib.suppress(OSError):
        # The folder may be gone, or be another job's with a lock file of its own.
        if os.path.samestat(os.fstat(file), path.stat()) and os.listdir(path.parent) == [LOCK]:
            path.unlink()
