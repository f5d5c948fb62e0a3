"""A run's output folder, which one job at a time holds. A job that ends before its first step leaves nothing."""

import contextlib
import itertools
import json
import os
import shutil
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock
import psutil

from framework.checkpoint.manifest import write_whole
from framework.checkpoint.shelf import CHECKPOINTS, listed
from framework.errors import HeadraceError, first_line, require
from framework.report.metrics import METRICS, TENSORBOARD

CONFIG, MODEL, ADAPTER, RECORD, STOP = "config.yaml", "model", "adapter", "run.json", "STOP"
_LOCK = ".lock"
_LOCK_SECONDS = 5.0  # the ranks of a job that was just killed may take that long to go


@dataclass(frozen=True)
class Record:
    """What the folder is a run of, also where it has no checkpoint."""

    job: dict[str, Any]
    launcher: str | None = None
    exported: int | None = None  # the step of the model and the adapter, if they are there
    finished: bool = False

    @staticmethod
    def read(folder: Path) -> "Record | None":
        try:
            return Record(**json.loads((folder / RECORD).read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError) as error:
            raise HeadraceError(f"Cannot read {folder / RECORD}: {first_line(error)}. Delete it to go on.") from error

    def write(self, folder: Path) -> None:
        with writing_to(folder):
            write_whole(folder / RECORD, json.dumps(asdict(self), indent=2) + "\n")


@contextlib.contextmanager
def held_folder(chosen: str | None) -> Iterator[Path]:
    """The named folder, or a new dated one. When torchrun restarts its ranks, that is the one that they had."""
    folder = Path(chosen or "runs")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder = folder if chosen else _of_this_launcher(folder) or _dated(folder)
        require(os.access(folder, os.W_OK), f"The output folder {folder} is not writable")
        lock = filelock.FileLock(folder / _LOCK)
        lock.acquire(_LOCK_SECONDS)
    except filelock.Timeout:
        raise HeadraceError(f"Another job is using {folder}. Stop it, or give another output_dir.") from None
    except OSError as error:
        raise HeadraceError(f"Cannot make the output folder {folder}: {error.strerror}") from error
    try:
        used = [name for name in (CONFIG, METRICS, TENSORBOARD, MODEL, ADAPTER) if (folder / name).exists()]
        ours = (folder / RECORD).exists() or listed(folder / CHECKPOINTS)
        require(
            ours or not used,
            f"{folder} already holds {', '.join(used)}, and is not overwritten. Name another output_dir.",
        )
        yield folder
    finally:
        if [path.name for path in folder.iterdir()] == [_LOCK]:
            (folder / _LOCK).unlink()
        lock.release()
        if not chosen and not any(folder.iterdir()):
            folder.rmdir()


@contextlib.contextmanager
def begun(folder: Path, record: Record, config: str) -> Iterator[None]:
    record.write(folder)
    with writing_to(folder):
        write_whole(folder / CONFIG, config)
    try:
        yield
    finally:
        if not any((folder / name).exists() for name in (METRICS, CHECKPOINTS)):
            shutil.rmtree(folder / TENSORBOARD, ignore_errors=True)
            for name in (CONFIG, RECORD):
                (folder / name).unlink(missing_ok=True)


def set_exports_aside(folder: Path, step: int | None) -> list[Path]:
    """A run that goes on keeps what it exported before."""
    moved = []
    with writing_to(folder):
        for path in (folder / name for name in (MODEL, ADAPTER) if (folder / name).exists()):
            stem = f"{path.name}-step-{step}" if step else f"{path.name}-earlier"
            moved.append(path.rename(next(name for name in _numbered(folder, stem) if not name.exists())))
    return moved


def launcher() -> str | None:
    """Names the torchrun that started this process, if one did."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return f"{socket.gethostname()} {os.getppid()} {psutil.Process(os.getppid()).create_time():.0f}"


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HeadraceError(f"Cannot write to {folder}: {error.strerror}") from error


def _of_this_launcher(parent: Path) -> Path | None:
    if (own := launcher()) is None:
        return None
    for path in sorted(parent.glob(f"*/{RECORD}"), reverse=True):
        with contextlib.suppress(HeadraceError):
            if (record := Record.read(path.parent)) and record.launcher == own:
                return path.parent
    return None


def _dated(parent: Path) -> Path:
    for folder in _numbered(parent, datetime.now().strftime("%Y-%m-%d_%H-%M-%S")):
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _numbered(parent: Path, name: str) -> Iterator[Path]:
    return (parent / (name if attempt == 1 else f"{name}_{attempt}") for attempt in itertools.count(1))
