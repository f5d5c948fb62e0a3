"""A run's output folder. A job that ends before its first step leaves nothing, so it can be started again."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from framework.errors import HeadraceError, require
from framework.report.metrics import METRICS, TENSORBOARD

CONFIG, MODEL, ADAPTER = "config.yaml", "model", "adapter"


@contextlib.contextmanager
def new_folder(chosen: str | None) -> Iterator[Path]:
    """The named folder, or a new dated one."""
    folder = Path(chosen or "runs")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder = folder if chosen else _dated(folder)
    except OSError as error:
        raise HeadraceError(f"Cannot make the output folder {folder}: {error.strerror}") from error
    require(os.access(folder, os.W_OK), f"The output folder {folder} is not writable")
    used = [name for name in (CONFIG, METRICS, TENSORBOARD, MODEL, ADAPTER) if (folder / name).exists()]
    require(not used, f"{folder} already holds {', '.join(used)}, and is not overwritten. Name another output_dir.")
    try:
        yield folder
    finally:
        if not chosen and not any(folder.iterdir()):
            folder.rmdir()


@contextlib.contextmanager
def claimed(folder: Path, config: str) -> Iterator[None]:
    """Saves the config. Of two jobs that were given one folder, the second fails here."""
    try:
        with (folder / CONFIG).open("x", encoding="utf-8") as file:
            file.write(config)
    except OSError as error:
        raise HeadraceError(f"Cannot write {folder / CONFIG}: {error.strerror}") from error
    try:
        yield
    finally:
        if not (folder / METRICS).exists():
            shutil.rmtree(folder / TENSORBOARD, ignore_errors=True)
            (folder / CONFIG).unlink(missing_ok=True)


def _dated(parent: Path) -> Path:
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        folder = parent / (stamp if attempt == 1 else f"{stamp}_{attempt}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder
