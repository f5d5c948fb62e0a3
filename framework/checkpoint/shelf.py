"""A run's checkpoints. Each gets its name once it is whole and on the disk, and loses it before it is deleted.

Machines need not share a file system. The lowest of the ranks that see one folder keeps it, and rank 0 names a
checkpoint last, so one that it has is whole everywhere.
"""

import contextlib
import logging
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from framework.checkpoint.manifest import MODEL_FILES, Manifest, checksums_of_files, sync
from framework.checkpoint.parts import Damaged, Part, Piece, write_part
from framework.errors import HeadraceError
from framework.runtime.world import World

log = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"


class Checkpoint(NamedTuple):
    folder: Path
    manifest: Manifest


def listed(folder: Path) -> list[Path]:
    """Newest first."""
    found = (path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name))
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))


def readable(folder: Path) -> tuple[list[Checkpoint], dict[Path, str]]:
    """The checkpoints whose manifests and small files are intact, newest first, and what is wrong with the others."""
    intact, faults = [], {}
    for path in listed(folder):
        try:
            manifest = Manifest.read(path)
            manifest.verify_files(path)
            intact.append(Checkpoint(path, manifest))
        except Damaged as error:
            faults[path] = str(error)
    return intact, faults


class Shelf:
    """Every rank makes the same calls."""

    def __init__(self, world: World, run: Path) -> None:
        self._world, self.folder = world, run / CHECKPOINTS
        self._token = world.gather(uuid.uuid4().hex[:8])[0]  # ranks of an earlier attempt may not be gone yet
        marks = [run / f".rank-{rank}-{self._token}" for rank in range(world.size)]
        with self._writing():
            run.mkdir(parents=True, exist_ok=True)
            marks[world.rank].touch()
        self.keeper = next(rank for rank, mark in enumerate(marks) if mark.exists())
        self._keeps = self.keeper == world.rank
        world.gather(None)  # every rank has looked before any mark is removed
        with self._writing():
            for leftover in [*run.glob(".rank-*"), *self.folder.glob("*.partial")] if self._keeps else ():
                if leftover.is_dir():
                    shutil.rmtree(leftover, ignore_errors=True)
                else:
                    leftover.unlink()

    def room(self) -> int:
        """The bytes that checkpoints may take, with what they take now."""
        held = sum(file.stat().st_size for path in listed(self.folder) for file in path.glob("*.safetensors"))
        return shutil.disk_usage(self.folder.parent).free + held

    def add(
        self,
        step: int,
        pieces: Mapping[str, Piece],
        write_model_files: Callable[[Path], None],
        describe: Callable[[dict[str, Part], dict[str, int]], Manifest],
    ) -> Checkpoint:
        """If this fails, it leaves the folder as it was."""
        world, whole = self._world, self.folder / f"step-{step:08}"
        partial, name = self.folder / f"{whole.name}.{self._token}.partial", f"rank-{world.rank:05}.safetensors"
        try:
            with self._writing():
                (partial / MODEL_FILES).mkdir(parents=True, exist_ok=True)
                part = write_part(partial / name, pieces)
                if self._keeps:
                    write_model_files(partial / MODEL_FILES)
                    sync(*(partial / MODEL_FILES).rglob("*"), partial / MODEL_FILES)
                files = checksums_of_files(partial) if self._keeps else {}
            manifest = describe(dict(world.gather((name, part))), files)
            for last in (False, True):
                with self._writing():
                    if self._keeps and (world.rank == 0) == last:
                        manifest.write(partial)
                        self._delete(whole)  # a machine other than rank 0's may have it from an earlier attempt
                        partial.rename(whole)
                        sync(self.folder, self.folder.parent)
        except HeadraceError:
            with world.together():
                shutil.rmtree(partial, ignore_errors=True)
            raise
        return Checkpoint(whole, manifest)

    def keep_only(self, count: int, newest: Path) -> None:
        """`newest` has just been written."""
        with self._writing():
            older = [path for path in listed(self.folder) if path.name < newest.name] if self._keeps else []
            for path in older[count - 1 :]:
                self._delete(path)

    def set_aside(self, damaged: Path) -> None:
        """So that it is neither tried again nor counted among those to keep."""
        with self._writing():
            if self._keeps and damaged.exists():
                aside = damaged.with_suffix(".damaged")
                self._delete(aside)
                damaged.rename(aside)

    def _delete(self, path: Path) -> None:
        if path.exists():
            shutil.rmtree(path.rename(path.with_name(f"{path.name}.old.partial")))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._world.together():
            try:
                yield
            except OSError as error:
                raise HeadraceError(f"Cannot write to {self.folder}: {error.strerror}") from error
