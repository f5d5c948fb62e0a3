"""Adds, lists and deletes a run's checkpoints, so that a job killed at any moment leaves only whole ones.

A checkpoint is written in `step-N.TOKEN.partial`, and committed by renaming that to `step-N`. Readers see only the
second name. Machines need not share a file system, so each disk has a *keeper*: the lowest rank that sees it. Here
ranks 0 and 1 share one disk, and ranks 2 and 3 another. Each `|` is a barrier, at which one rank's failure is raised
on all:

    time -->          write and fsync       gather         other disks commit     rank 0 commits      later

    rank 0 (keeper)   its part, model/   |  checksums   |                      |  manifest, rename  |  deletes old ones
    rank 1            its part           |  of all      |                      |                    |
    rank 2 (keeper)   its part, model/   |  parts, and  |  manifest, rename    |                    |  deletes old ones
    rank 3            its part           |  a free name |                      |                    |

    after a kill      the run resumes from the checkpoint before this one ................... ^ from this one

Rank 0 chooses the checkpoint to resume from, and it renames last. So one that it has is whole on every disk. If the
job dies between the two renames, another disk has a `step-N` that rank 0 lacks. The resumed job counts it as its
own, and replaces it if it saves that step again. The next launch removes `.partial` folders.

Old checkpoints go only after the commit (`keep_only`). Deleting is the reverse of writing: a checkpoint first loses
its name, and then its files.
"""

import contextlib
import hashlib
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from framework.checkpoint.disk import free_name, numbered, sync
from framework.checkpoint.manifest import MANIFEST, MODEL_FILES, Manifest, checksums_of_files
from framework.checkpoint.parts import Damaged, Part, Piece, write_part
from framework.distributed.causes import Refusal
from framework.distributed.world import World
from framework.errors import HeadraceError, require

log = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
_NAME = re.compile(r"step-([0-9]+)(?:_([0-9]+))?")
# What a killed save, deletion or trial leaves.
_LEFTOVER = re.compile(r"step-[0-9]{8,}\.([0-9a-f]{8}|old)\.partial|\.(rank-[0-9]+|trial)-[0-9a-f]{8}")


class Checkpoint(NamedTuple):
    folder: Path
    manifest: Manifest


def listed(folder: Path) -> list[Path]:
    """Returns the paths that are named like checkpoints, the highest step first."""
    names = {path: _NAME.fullmatch(path.name) for path in folder.glob("step-*")}
    order = {path: (int(name[1]), int(name[2] or 1)) for path, name in names.items() if name}
    return sorted(order, key=order.__getitem__, reverse=True)


def is_checkpoint(path: Path) -> bool:
    """Whether a folder has a manifest or a rank's file, and not only a checkpoint's name. It may be damaged."""
    return os.path.exists(path / MANIFEST) or any(path.glob("rank-*.safetensors"))


def readable(folder: Path) -> tuple[list[Checkpoint], dict[Path, str]]:
    """Returns the checkpoints that seem intact, the highest step first, and what is wrong with each of the others.

    It checks manifests and small files. The tensors are checked as they load.
    """
    intact, faults = [], {}
    for path in listed(folder):
        try:
            manifest = Manifest.read(path)
            manifest.verify_files(path)
            intact.append(Checkpoint(path, manifest))
        except Damaged as error:
            faults[path] = str(error)
    return intact, faults


def number_of(checkpoint: Checkpoint) -> int:
    """Returns a checkpoint's number in the order of saving, or 0 if it has none.

    The step would not do: after a roll-back, the last save is not the one with the most steps.
    """
    return checkpoint.manifest.source.get("save", 0)


def last_saved_first(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Sorts checkpoints from the last save to the first. Those without a number keep their order."""
    return sorted(checkpoints, key=number_of, reverse=True)


def in_order_of_loading(folder: Path) -> list[Path]:
    """Returns a `Trainer`'s checkpoints in the order to try them: the last save first.

    Those whose weights are not finite are left out, unless there are no others.
    """
    intact, faults = readable(folder)
    saves = last_saved_first(intact)
    finite = [each for each in saves if not each.manifest.progress.non_finite]
    if finite and finite[0] is not saves[0]:
        log.warning("%s has weights that are not finite, and is passed over.", saves[0].folder)
    # One whose manifest is unreadable may have been the last, so it is tried first, and reported.
    unreadable = [path for path in faults if is_checkpoint(path)]
    return [*unreadable, *(each.folder for each in finite or saves)]


class CheckpointDirectory:
    """Writes and deletes the checkpoints in a run's folder. Every rank makes the same calls.

    It deletes only checkpoints that it has written or adopted.
    """

    def __init__(self, world: World, run: Path, is_held: Callable[[], bool] = lambda: True) -> None:
        """Finds each disk's keeper, and removes what killed launches have left.

        Nothing is written once `is_held` says that the run's folder has become another job's.
        """
        self._world = world
        self.folder = run / CHECKPOINTS
        self._is_held = is_held
        self._own: dict[Path, str | None] = {}  # with the digest of each one's manifest
        self._token = world.gather(uuid.uuid4().hex[:8])[0]  # ranks of an earlier attempt may not be gone yet
        # Each rank leaves a mark. The lowest rank whose mark this one can see is the keeper of its disk.
        marks = [run / f".rank-{rank}-{self._token}" for rank in range(world.size)]
        with self._writing():
            run.mkdir(parents=True, exist_ok=True)
            marks[world.rank].write_bytes(b"")
        self.first_rank = next((rank for rank, mark in enumerate(marks) if mark.exists()), world.rank)
        self._keeps = self.first_rank == world.rank
        world.gather(None)  # every rank has looked before any mark is removed
        with self._writing():
            found = [*run.glob(".*"), *self.folder.glob("*")] if self._keeps else []
            for leftover in (path for path in found if _LEFTOVER.fullmatch(path.name)):
                if leftover.is_dir():
                    shutil.rmtree(leftover, ignore_errors=True)
                else:
                    leftover.unlink(missing_ok=True)

    def adopt(self, is_own: Callable[[Manifest], bool]) -> None:
        """Counts as its own the checkpoints on this disk that `is_own` accepts: those of the run's earlier launches."""
        with self._writing():
            for path, manifest in readable(self.folder)[0] if self._keeps else ():
                if is_own(manifest):
                    self._own[path] = _digest(path)

    def own_by_step(self) -> dict[int, Path]:
        """Returns its own checkpoints that rank 0 still has."""
        names = {path: _NAME.fullmatch(path.name) for path in self._own if self._owns(path)}
        return dict(self._world.gather([(int(name[1]), path) for path, name in names.items() if name])[0])

    def room(self) -> int:
        """Returns the bytes that checkpoints may take on this disk: the free space, plus what its own take now."""
        held = sum(file.stat().st_size for path in self._own for file in path.glob("*.safetensors"))
        disk = self.folder if self.folder.is_dir() else self.folder.parent  # it may be a link to another disk
        return shutil.disk_usage(disk).free + held

    def add(
        self,
        step: int,
        pieces: Mapping[str, Piece],
        write_model_files: Callable[[Path], None],
        describe: Callable[[dict[str, Part], dict[str, int]], Manifest],
        more: Iterable[Mapping[str, Piece]] = (),
    ) -> Checkpoint:
        """Writes and commits a checkpoint, as the module's timeline shows. A failure removes the partial folder.

        `pieces` are this rank's tensors. `describe` makes the manifest from all ranks' parts and the checksums of the
        small files. `more` yields tensors that memory cannot hold at once, and each lot gets a part of its own.
        """
        world = self._world
        first_choice = self.folder / f"step-{step:08}"
        partial = self.folder / f"{first_choice.name}.{self._token}.partial"
        name = f"rank-{world.rank:05}.safetensors"
        try:
            with self._writing():
                # Never the run's folder itself, which someone may just have deleted.
                for folder in (self.folder, partial, partial / MODEL_FILES):
                    folder.mkdir(exist_ok=True)
                own = {name: write_part(partial / name, pieces)}
                for number, lot in enumerate(more, start=1):
                    further = f"rank-{world.rank:05}-{number:05}.safetensors"
                    own[further] = write_part(partial / further, lot)
                if self._keeps:
                    write_model_files(partial / MODEL_FILES)
                    sync(*(partial / MODEL_FILES).rglob("*"), partial / MODEL_FILES)
                files = checksums_of_files(partial) if self._keeps else {}
            parts = {file: part for written in world.gather(own) for file, part in written.items()}
            manifest = describe(parts, files)
            whole = self._name_free_everywhere(first_choice, manifest)
            with self._writing():
                require((partial / name).exists(), f"{partial} was deleted while it was written")
            with self._writing():
                if self._keeps and world.rank != 0:
                    self._publish(partial, whole, manifest)
            with self._writing():
                if self._keeps and world.rank == 0:
                    self._publish(partial, whole, manifest)
        except HeadraceError:
            with world.together():
                shutil.rmtree(partial, ignore_errors=True)
            raise
        return Checkpoint(whole, manifest)

    def keep_only(self, count: int, newest: Path, best: Path | None = None) -> None:
        """Keeps `newest`, the `count - 1` before it, and `best`. Deletes its own older ones."""
        with self._writing():
            own = [path for path in listed(self.folder) if self._owns(path)]
            older = own[own.index(newest) + 1 :] if newest in own else []
            for path in older[count - 1 :]:
                if path != best:
                    self._delete(path)

    def set_aside(self, damaged: Path) -> None:
        """Renames a damaged checkpoint, so that it is neither tried again nor counted among those to keep."""
        with self._writing():
            if self._keeps and damaged.exists():
                damaged.rename(free_name(damaged, ".damaged"))

    def _owns(self, path: Path) -> bool:
        """Whether it wrote or adopted this checkpoint, and no other has been put in its place since."""
        return path in self._own and not path.is_symlink() and self._own[path] == _digest(path)

    def _name_free_everywhere(self, first_choice: Path, manifest: Manifest) -> Path:
        """Returns the first of `step-N`, `step-N_2` and so on that the new checkpoint may take on every disk."""
        return next(path for path in numbered(first_choice) if all(self._world.gather(self._may_take(path, manifest))))

    def _may_take(self, path: Path, manifest: Manifest) -> bool:
        """Whether a new checkpoint can have that name with nothing lost."""
        if not self._keeps or not os.path.lexists(path):
            return True
        if self._owns(path):  # a machine other than rank 0's may have it from an earlier attempt
            return True
        try:
            there = Manifest.read(path)
        except HeadraceError:
            return False
        same_run = there.source.get("run") == manifest.source.get("run")
        return same_run and there.parts == manifest.parts and not path.is_symlink()

    def _publish(self, partial: Path, whole: Path, manifest: Manifest) -> None:
        """Commits the checkpoint on this disk: writes its manifest, and gives it its name."""
        manifest.write(partial)
        require(self._may_take(whole, manifest), f"{whole} appeared while it was written")
        if whole.exists():
            self._delete(whole)
        partial.rename(whole)
        self._own[whole] = _digest(whole)
        sync(self.folder, self.folder.parent)

    def _delete(self, path: Path) -> None:
        """Deletes a checkpoint. Files that someone else has put in it stay, in `NAME.kept`."""
        manifest = Manifest.read(path)
        written = {MANIFEST, *manifest.parts, *manifest.files}
        found = {str(file.relative_to(path)) for file in path.rglob("*") if file.is_symlink() or not file.is_dir()}
        self._own.pop(path, None)
        if found <= written:
            old = self.folder / f"step-{manifest.progress.step:08}.{uuid.uuid4().hex[:8]}.partial"
            shutil.rmtree(path.rename(old))
            return
        kept = path.rename(free_name(path, ".kept"))
        for name in found & written:
            (kept / name).unlink()
        log.warning("%s is deleted, but for the files that were added to it. They are in %s.", path, kept)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Wraps a change to the disk in barriers. All ranks raise if the folder is lost, or if any rank fails."""
        if not all(self._world.gather(self._is_held())):
            raise Refusal(f"{self.folder.parent} has been deleted, or taken by another job", 0)
        with self._world.together():
            try:
                yield
            except OSError as error:
                raise HeadraceError(f"Cannot write to {self.folder}: {error.strerror}") from error


def _digest(checkpoint: Path) -> str | None:
    try:
        return hashlib.sha256((checkpoint / MANIFEST).read_bytes()).hexdigest()
    except OSError:
        return None
