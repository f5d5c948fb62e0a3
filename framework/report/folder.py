"""A run's output folder."""

import itertools
import os
from datetime import datetime
from pathlib import Path

from framework.errors import HeadraceError, require
from framework.report.metrics import METRICS, TENSORBOARD

CONFIG, MODEL = "config.yaml", "model"


def make_folder(chosen: str | None) -> Path:
    """The named folder, or a new dated one. It stays empty until `claim`, so a refused job can be started again."""
    folder = Path("runs") if chosen is None else Path(chosen).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder = _dated(folder) if chosen is None else folder
    except OSError as error:
        raise HeadraceError(f"Cannot make the output folder {folder}: {error.strerror}") from error
    require(os.access(folder, os.W_OK), f"The output folder {folder} is not writable")
    used = [name for name in (CONFIG, METRICS, TENSORBOARD, MODEL) if (folder / name).exists()]
    require(not used, f"{folder} already holds {', '.join(used)}, and is not overwritten. Name another output_dir.")
    return folder


def claim(folder: Path, config: str) -> None:
    """Saves the config. Of two jobs that were given one folder, the second fails here."""
    try:
        with (folder / CONFIG).open("x", encoding="utf-8") as file:
            file.write(config)
    except OSError as error:
        raise HeadraceError(f"Cannot write {folder / CONFIG}: {error.strerror}") from error


def _dated(parent: Path) -> Path:
    stamp = datetime.now().strftime("%Y-%m-%d_%H-%M-%S")
    for attempt in itertools.count(1):
        folder = parent / (stamp if attempt == 1 else f"{stamp}_{attempt}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder
