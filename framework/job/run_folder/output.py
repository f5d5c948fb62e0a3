"""Holds the folder that a running job writes to, and moves the job to another if that is deleted or taken."""

import contextlib
import logging
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from framework.checkpoint.claim import Claim
from framework.checkpoint.directory import CHECKPOINTS, CheckpointDirectory
from framework.checkpoint.disk import new_folder
from framework.checkpoint.staging import remove_abandoned
from framework.distributed.world import World
from framework.errors import HeadraceError, require
from framework.job.run_folder.folder import (
    ADAPTER,
    CONFIG,
    MODEL,
    RECORD,
    STOP,
    RunRecord,
    begun,
    held_folder,
    remove_if_empty,
    require_unused,
    writing_to,
)
from framework.report.metrics import METRICS, MetricsWriter

log = logging.getLogger(__name__)


class OutputFolder:
    """A running job's output folder, whose `path` changes if the folder is lost.

    Every rank makes the same calls, except to `is_held`. Rank 0 has the lock, the record and the metrics.
    """

    directory: CheckpointDirectory  # from `take_over` on
    record: RunRecord  # from `begin` on

    def __init__(self, world: World, chosen: str | None, stack: contextlib.ExitStack) -> None:
        """Holds the folder until `stack` closes."""
        self._world, self._stack = world, stack
        self._claim: Claim | None = None  # one rank of each disk has one
        self._written: bytes | None = None  # to run.json
        self.metrics: MetricsWriter | None = None
        self._hold(chosen)
        self._first = self.path.resolve()  # while the working directory is sure to exist

    def take_over(self) -> None:
        """Opens the checkpoints, and clears away what killed launches have left."""
        self.directory = CheckpointDirectory(self._world, self.path, self.is_held)
        with self._world.together(), writing_to(self.path):
            if self.directory.first_rank == self._world.rank:
                (self._claim or self._new_claim(self.path)).take_over()
            if self._world.rank == 0:
                for name in (MODEL, ADAPTER):
                    remove_abandoned(self.path / name)

    def begin(self, record: RunRecord, config_for: Callable[[Path], str], step: int) -> None:
        """Writes the record and the config, and opens the metrics to go on after `step`."""
        self._config_for = config_for
        self._begin(record)
        if self._world.rank == 0:
            self.metrics = MetricsWriter(self.path, step)

    def is_held(self) -> bool:
        """Whether, on this rank's disk, the path still leads to this job's folder."""
        if self._claim and not self._claim.holds():
            return False
        try:
            return self._written is None or (self.path / RECORD).read_bytes() == self._written
        except OSError:
            return True  # no other run has been copied over it

    def require_held(self) -> None:
        """Refuses the job if its folder is lost. It is for the time before training, when giving up costs nothing."""
        with self._world.together():
            require(self.is_held(), f"{self.path} has been deleted, or taken by another job")

    def move_if_lost(self) -> bool:
        """Goes on in a new folder if the path has stopped being this job's. Returns whether it has."""
        if all(self._world.gather(self.is_held())):
            return False
        lost = f"{self.path} has been deleted, or taken by another job"
        for folder in self.spare_folders():
            try:
                self._hold(str(folder))
                self.take_over()
                self._begin(self.record)
            except HeadraceError:
                continue
            if self.metrics:
                self.metrics.go_on_in(folder, 0)
            log.warning("%s. This run goes on in %s.", lost, folder)
            return True
        raise HeadraceError(f"{lost}, and no other folder can be written.")

    def spare_folders(self) -> Iterator[Path]:
        """Yields new folders, one at a time, in other places that may take what the run's own cannot.

        One that the caller leaves empty is removed when it asks for the next.
        """
        places = _spare_places(self._first) if self._world.rank == 0 else []
        for place in self._world.gather(places)[0]:
            made = None
            if self._world.rank == 0:
                with contextlib.suppress(OSError):
                    made = new_folder(place / f"{self._first.name}-rescued")
            if folder := self._world.gather(made)[0]:
                yield folder
                remove_if_empty(folder / CHECKPOINTS)
                remove_if_empty(folder)

    def update(self, **changes: Any) -> None:
        """Changes the record. A failure only warns, since it must not cost the weights."""
        self.move_if_lost()
        self.record = replace(self.record, **changes)
        if self._world.rank == 0:
            try:
                self.record.write(self.path)
                self._written = self.record.text.encode()
            except HeadraceError as error:
                self._written = None
                log.warning("%s, so its %s is out of date.", error, RECORD)
        self._world.gather(None)  # no rank ends before it is written

    def remove_stop_file(self) -> None:
        if all(self._world.gather(self.is_held())):
            with contextlib.suppress(OSError):
                (self.path / STOP).unlink()

    def _hold(self, chosen: str | None) -> None:
        if self._claim:
            self._claim.release()
        self._claim, self._written, folder = None, None, Path()
        with self._world.together():
            if self._world.rank == 0:
                folder = self._stack.enter_context(held_folder(chosen))
                with writing_to(folder):
                    self._new_claim(folder)
        self.path = self._world.gather(folder)[0]

    def _new_claim(self, folder: Path) -> Claim:
        self._claim = Claim(folder)
        self._stack.callback(self._claim.release)
        return self._claim

    def _begin(self, record: RunRecord) -> None:
        self.require_held()
        config = self._config_for(self.path)
        self.record = replace(record, config=zlib.crc32(config.encode()))
        with self._world.together():
            if self._world.rank == 0:
                require_unused(self.path, (CONFIG, METRICS))  # again, since loading takes long
                self._stack.enter_context(begun(self.path, self.record, config))
                self._written = self.record.text.encode()


def _spare_places(run: Path) -> list[Path]:
    """Lists where spare folders may go: beside the run, and in the working, home and temporary directories."""
    places = [run.parent]
    with contextlib.suppress(OSError):  # it may have been deleted
        places.append(Path.cwd())
    places += _home_and_scratch()
    return [place for place in dict.fromkeys(places) if not place.is_relative_to(run)]


def _home_and_scratch() -> list[Path]:
    places = []
    for find in (Path.home, tempfile.gettempdir):
        with contextlib.suppress(OSError, RuntimeError):
            places.append(Path(find()).resolve())
    return places
