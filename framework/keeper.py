"""A job's checkpoints: finding the one to go on from, making room for more, and saving them."""

import functools
import logging
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from framework.checkpoint.manifest import Manifest, Progress
from framework.checkpoint.model_files import write_model_files
from framework.checkpoint.parts import Damaged
from framework.checkpoint.shelf import Checkpoint, Shelf
from framework.engine import Engine
from framework.errors import HeadraceError, require
from framework.model.origin import Weights
from framework.model.source import lasting_name
from framework.prepare import Prepared, layout_of
from framework.runtime.world import World
from framework.sizes import format_size, parse_duration

log = logging.getLogger(__name__)


class Keeper:
    """Every rank makes the same calls."""

    def __init__(self, job: Prepared, identity: dict[str, Any], shelf: Shelf) -> None:
        self._job, self._identity, self._shelf = job, identity, shelf
        self._config = job.config.checkpoint
        self._frozen = not job.config.model.pretrained  # random weights are nowhere else
        self._keep = self._config.keep
        self._saved, self._saved_at = 0, time.monotonic()

    def first_weights(self, checkpoints: Sequence[Checkpoint]) -> Weights:
        """Leaves out what the checkpoint will give."""
        weights = self._job.origin.weights()
        stored = checkpoints[0].manifest.names if checkpoints else set()
        return lambda names: () if stored.issuperset(names) else weights(names)

    def check_room(self, world: World, saves: bool) -> None:
        """The oldest checkpoint goes only once a new one is whole, so one more must fit than are kept."""
        job, run = self._job, self._shelf.folder.parent
        exported = sum(weight.nbytes for weight in job.origin.base.parameters()) if job.config.lora.merge else 0
        form = job.config.optimizer.form
        saved = [bundle.layout for bundle in job.chain.bundles if bundle.layout.trainable or self._frozen]
        total = sum(form.bytes_of(each.count, each.dtype, each.trainable, gradient=False) for each in saved)
        keepers, rooms = zip(*world.gather((self._shelf.keeper, self._shelf.room())), strict=True)
        rooms = (rooms[0] - exported, *rooms[1:])
        disks = [(total * keepers.count(rank) // world.size + 1, rooms[rank]) for rank in keepers]
        size, room = min(disks, key=lambda disk: disk[1] / disk[0])  # of the disk that holds the fewest
        if saves and self._keep and room < size * (self._keep + 1):
            problem = (
                f"The disk of {run} has {format_size(max(room, 0))} free beside the model, but must hold "
                f"{self._keep + 1} checkpoints of {format_size(size)} while a new one is written"
            )
            remedy = "Make room, lower checkpoint.keep (0 needs checkpoint.every=null), or give another output_dir"
            require(not self._config.every, f"{problem}. {remedy}.")
            self._keep = max(room // size - 1, 0)
            outcome = f"Only {self._keep} will be kept" if self._keep else "None is saved, unless the run is stopped"
            log.warning("%s. %s.", problem, outcome)
        if room < 0:
            log.warning(
                "The disk of %s lacks %s for the model. Free that before the run ends.", run, format_size(-room)
            )

    def resume(self, engine: Engine, checkpoints: Sequence[Checkpoint], faults: dict[Path, str]) -> Progress:
        """From the newest that is whole. `faults` are those found so far."""
        for checkpoint in checkpoints:
            start = time.perf_counter()
            try:
                engine.load(checkpoint, self._frozen)
            except Damaged as error:
                faults = faults | {checkpoint.folder: str(error)}
                continue
            for path, fault in sorted(faults.items()):
                log.warning("%s is damaged, and is set aside: %s", path, fault)
                self._shelf.set_aside(path)
            log.info("Resumed from %s%s", checkpoint.folder, _rate(checkpoint.manifest, start))
            self._saved, self._saved_at = checkpoint.manifest.progress.step, time.monotonic()
            return checkpoint.manifest.progress
        require_one_whole(faults)
        return Progress()

    def is_due(self, progress: Progress, last: bool) -> bool:
        """By this rank's clock. Weights that may have diverged must not take the place of good ones."""
        every, seconds = self._config.every, parse_duration("checkpoint.interval", self._config.interval)
        due = last or bool(every and progress.step % every == 0) or time.monotonic() - self._saved_at > seconds
        return due and self._keep > 0 and not progress.non_finite

    def save(self, engine: Engine, progress: Progress, must: bool) -> None:
        """Unless it `must` succeed, a failure costs only this checkpoint."""
        pieces, counts = engine.state_to_save(self._frozen)
        job, start = self._job, time.perf_counter()
        source = {
            "path": lasting_name(job.config.model.path),
            "weights": self._identity["model.path"],
            "precision": job.config.train.precision,
            "seed": job.config.train.seed,
            "lora": asdict(job.config.lora),
        }
        layout = layout_of(job.config, engine.world.size) | engine.arrangement.as_json()
        layout["micro_batch_size"] = job.batching.micro_batch_size
        describe = functools.partial(Manifest, progress, self._identity, source, layout, counts)
        try:
            files = functools.partial(write_model_files, job.contents)
            checkpoint = self._shelf.add(progress.step, pieces, files, describe)
            log.info("Saved %s%s", checkpoint.folder, _rate(checkpoint.manifest, start))
            self._saved = progress.step
            if not progress.non_finite:
                self._shelf.keep_only(max(self._keep, 1), checkpoint.folder)
        except HeadraceError as error:
            held = f"The last checkpoint is of step {self._saved}" if self._saved else "There is no checkpoint yet"
            require(not must, f"Step {progress.step} is not saved. {error}. {held}.")
            log.warning("Step %d is not saved, and the run goes on. %s. %s.", progress.step, error, held)
        self._saved_at = time.monotonic()


def require_one_whole(faults: dict[Path, str]) -> None:
    """For when no checkpoint has turned out whole. Starting afresh would bury what may still be mended."""
    told = "; ".join(f"in {path}, {fault}" for path, fault in sorted(faults.items(), reverse=True))
    require(
        not faults,
        f"No checkpoint is whole: {told}. A machine needs the files of its own ranks, and for another layout all. "
        "To start afresh, delete the checkpoints or give another output_dir.",
    )


def _rate(manifest: Manifest, start: float) -> str:
    seconds = time.perf_counter() - start
    return f" ({format_size(manifest.size)} in {seconds:.1f} s, {manifest.size / seconds / 1e9:.2f} GB/s)"
