"""What can be known of a folder's file system, even before the folder exists."""

import os
from pathlib import Path

import psutil

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")


def nearest_existing(folder: Path) -> Path:
    """Returns the folder, or else its nearest ancestor that exists, with links resolved."""
    path = Path(os.path.realpath(folder))
    return next(candidate for candidate in (path, *path.parents) if os.path.exists(candidate))


def memory_file_system(folder: Path) -> str | None:
    """Returns the type of the folder's file system if that keeps its files in RAM, and otherwise None."""
    # Of two mounts at one point, the later hides the earlier.
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = nearest_existing(folder)
    kind = next((types[candidate] for candidate in (path, *path.parents) if candidate in types), None)
    return kind if kind in _IN_MEMORY else None
