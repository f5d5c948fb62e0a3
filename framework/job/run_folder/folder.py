"""Makes and locks a run's output folder, and writes its run.json and config.yaml.

One job at a time holds the folder. A job that ends before its first step leaves nothing.
"""

import contextlib
import json
import logging
import os
import socket
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil

from framework.checkpoint.directory import CHECKPOINTS, listed
from framework.checkpoint.disk import free_name, new_folder, write_whole
from framework.errors import HeadraceError, first_line, require
from framework.job.run_folder.lock import locked
from framework.report.metrics import METRICS, TENSORBOARD, has_steps, remove_events

log = logging.getLogger(__name__)

CONFIG, MODEL, ADAPTER, RECORD, STOP = "config.yaml", "model", "adapter", "run.json", "STOP"
_LOCK_SECONDS = 5.0  # the ranks of a job that was just killed may take that long to go


@dataclass(frozen=True)
class RunRecord:
    """The contents of run.json, which says what run the folder holds even if it has no checkpoint.

    docs/checkpoints.md describes the fields.
    """

    job: dict[str, Any]
    launcher: str | None = None
    exported: int | None = None  # the step after which the model and the adapter were written, if they are there
    finished: bool = False
    run: str | None = None  # a random name, which its checkpoints have too
    config: int | None = None  # the CRC-32 of config.yaml as it was written
    exports: dict[str, dict[str, str]] | None = None  # for the model and the adapter, a `folder` and its `weights`
    evaluations: dict[str, Any] | None = None  # a `LossHistory`, if the run chooses by it
    best: int | None = None  # the step whose weights were exported, if `checkpoint.best` chose it

    @staticmethod
    def read(folder: Path) -> "RunRecord | None":
        """Reads the folder's record. Returns None if it has none."""
        try:
            record = RunRecord(**json.loads((folder / RECORD).read_bytes()))
            if not isinstance(record.job, dict):
                raise TypeError("it is another program's")
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError) as error:
            cause = first_line(error)
            raise HeadraceError(f"Cannot read {folder / RECORD}: {cause}. Move it away to go on.") from error
        return record

    def write(self, folder: Path) -> None:
        with writing_to(folder):
            write_whole(folder / RECORD, self.text)

    @property
    def text(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


@contextlib.contextmanager
def held_folder(chosen: str | None) -> Iterator[Path]:
    """Makes and locks the output folder: the chosen one, or a new dated one under `runs`.

    When torchrun restarts its ranks, they get the dated folder that they had.
    """
    folder = Path(chosen or "runs")
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not chosen:
                folder = _of_this_launcher(folder) or new_folder(folder / datetime.now().strftime("%Y-%m-%d_%H-%M-%S"))
                stack.callback(remove_if_empty, folder)
            require(os.access(folder, os.W_OK), f"The output folder {folder} is not writable")
            stack.enter_context(locked(folder, _LOCK_SECONDS))
        except OSError as error:
            raise HeadraceError(f"Cannot make the output folder {folder}: {error.strerror}") from error
        require_unused(folder, (CONFIG, METRICS, TENSORBOARD, MODEL, ADAPTER))
        yield folder


def require_unused(folder: Path, names: Sequence[str]) -> None:
    """Refuses a folder that holds no run, but has something under one of these names."""
    used = [name for name in names if (folder / name).exists()]
    ours = (folder / RECORD).exists() or listed(folder / CHECKPOINTS)
    require(
        ours or not used,
        f"{folder} already holds {', '.join(used)}, and is not overwritten. Name another output_dir.",
    )


@contextlib.contextmanager
def begun(folder: Path, record: RunRecord, config: str) -> Iterator[None]:
    """Writes the record and the config, and takes them back if the job ends with nothing to show."""
    with writing_to(folder):
        _keep_edited_config(folder, config)
        record.write(folder)
        write_whole(folder / CONFIG, config)
    try:
        yield
    finally:
        with contextlib.suppress(OSError, HeadraceError):
            untouched = (folder / RECORD).read_bytes() == record.text.encode()
            if untouched and not (folder / CHECKPOINTS).exists() and not has_steps(folder):
                (folder / METRICS).unlink(missing_ok=True)
                remove_events(folder)
                remove_if_empty(folder / TENSORBOARD)
                (folder / RECORD).unlink()
                if (folder / CONFIG).read_bytes() == config.encode():
                    (folder / CONFIG).unlink()


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def launcher() -> str | None:
    """Names the torchrun that started this process, if one did."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    return f"{socket.gethostname()} {os.getppid()} {psutil.Process(os.getppid()).create_time():.0f}"


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turns an `OSError` inside the `with` into a `HeadraceError` that names the folder."""
    try:
        yield
    except OSError as error:
        raise HeadraceError(f"Cannot write to {folder}: {error.strerror}") from error


def _of_this_launcher(parent: Path) -> Path | None:
    if (own := launcher()) is None:
        return None
    for path in sorted(parent.glob(f"*/{RECORD}"), reverse=True):
        with contextlib.suppress(HeadraceError):
            if (record := RunRecord.read(path.parent)) and record.launcher == own:
                return path.parent
    return None


def _keep_edited_config(folder: Path, config: str) -> None:
    """Moves config.yaml aside unless a job wrote that very text. It is a recipe, so a user may have edited it."""
    path, earlier = folder / CONFIG, RunRecord.read(folder)
    if not path.exists():
        return
    found = path.read_bytes()
    if found == config.encode() or (earlier and earlier.config == zlib.crc32(found)):
        return
    kept = path.rename(free_name(folder / "config-earlier", ".yaml"))
    log.info("The earlier %s is now %s", CONFIG, kept)
