"""Manages a job's checkpoints: resumes from the newest, checks the disk's room, and decides when and where to save."""

import contextlib
import functools
import logging
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from framework.checkpoint.directory import Checkpoint, CheckpointDirectory, is_checkpoint
from framework.checkpoint.finite import diverged_parameter
from framework.checkpoint.manifest import Manifest, Progress
from framework.checkpoint.model_files import Contents, write_model_files
from framework.checkpoint.parts import Damaged
from framework.checkpoint.trial import require_within_size_limit, try_checkpoint_disk, try_export_disk
from framework.console import waiting_for
from framework.distributed.world import World
from framework.engine.engine import Engine
from framework.errors import HeadraceError, require, warn_once
from framework.job.length import ends_period
from framework.job.prepare import Prepared
from framework.job.run_folder.output import OutputFolder
from framework.job.sizing import layout_of
from framework.model.hf.fingerprint import WeightDigests
from framework.model.hf.source import lasting_name
from framework.sizes import format_size, parse_duration

log = logging.getLogger(__name__)


class CheckpointManager:
    """Saves and resumes one job, and checks that its pretrained weights never change.

    Every rank makes the same calls.
    """

    def __init__(
        self,
        job: Prepared,
        identity: dict[str, Any],
        world: World,
        output: OutputFolder,
        newest: Manifest | None,
        is_same_job: Callable[[dict[str, Any]], bool],
    ) -> None:
        """Adopts the checkpoints of the run's earlier launches.

        `newest` describes the one to resume from. `is_same_job` says whether an identity in a manifest is this job's.
        """
        self._is_same_job = is_same_job
        self._job = job
        self._identity = identity
        self._world = world
        self._output = output
        self._config = job.config.checkpoint
        self._frozen = not job.config.model.pretrained  # random weights are nowhere else
        self._keep = self._config.keep
        self.best: int | None = None  # a step whose checkpoint is kept beside the newest
        self._saved_at, self._saved_in = time.monotonic(), output.path
        self._stored = newest.names if newest else set()
        self.run: str | None = newest.source.get("run") if newest else world.gather(uuid.uuid4().hex)[0]
        changed = (
            f"The run in {output.path} starts from other weights: {{name}} has changed in {job.config.model.path}. "
            "Put the first model back, or give another output_dir."
        )
        self._digests = WeightDigests(newest.source.get("digests", {}) if newest else {}, changed)
        output.directory.adopt(self._is_own)

    def first_weights(self, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields the weights that the engine starts with, unless the checkpoint will give all of these.

        Pretrained weights are read either way, to check them against the checkpoint's digests.
        """
        wanted = not self._stored.issuperset(names)
        if self._frozen:
            yield from self._job.origin.weights()(names) if wanted else ()
            return
        for name, value in self._digests.of_chain(self._job.origin.weights()(names)):
            if wanted:
                yield name, value
            del value  # before the next one is read

    def settle_digests(self) -> None:
        """Shares the digests of the pretrained weights between ranks, and refuses ranks whose weights differ.

        Call it once the weights have loaded.
        """
        with self._world.together():
            if self._world.rank == 0 and not self._frozen:
                # Reading the tensors that only an export needs takes their digests too.
                for _ in self.contents.untrained():
                    pass
        known = self._digests.known
        reports = self._world.gather(known)
        for rank, report in enumerate(reports):
            for name, digest in report.items():
                first = next(each[name] for each in reports if name in each)
                require(digest == first, f"{name} differs on rank {rank}. Give every machine the same model files.")
                known[name] = digest

    @property
    def contents(self) -> Contents:
        """What to export beside the weights. Reading the tensors to copy checks that they have not changed."""
        contents = self._job.contents
        if self._frozen:
            return contents
        return replace(contents, untrained=lambda: self._digests.of_untrained(contents.untrained()))

    def try_disk(self) -> None:
        """Refuses, before training, an output folder that could not take the checkpoints or the export."""
        job, directory = self._job, self._output.directory
        layouts = [bundle.layout for bundle in job.chain.bundles if bundle.layout.trainable or job.config.lora.merge]
        with self._world.together():
            if self._world.rank == 0:
                require_within_size_limit(max(each.count * each.dtype.itemsize for each in layouts))
                try_export_disk(job.contents, self._output.path)
            if self._config.keep and directory.first_rank == self._world.rank:
                try_checkpoint_disk(directory.folder)

    def check_room(self, saves: bool) -> None:
        """Checks that the disks can hold the checkpoints and the export.

        If they cannot, it keeps fewer checkpoints, or refuses a job that has set `checkpoint.every` or
        `checkpoint.best`. `saves` says whether any step is left to save.
        """
        job, world, run, directory = self._job, self._world, self._output.path, self._output.directory
        exported = sum(weight.nbytes for weight in job.origin.base.parameters()) if job.config.lora.merge else 0
        form = job.config.optimizer.form
        saved = [bundle for bundle in job.chain.bundles if bundle.layout.trainable or self._frozen]
        total = sum(bundle.saved_bytes(form) for bundle in saved)
        first_ranks, rooms = zip(*world.gather((directory.first_rank, directory.room())), strict=True)
        rooms = (rooms[0] - exported, *rooms[1:])
        # For each rank's disk: its share of one checkpoint, and its room. The export goes to rank 0's.
        disks = [(total * first_ranks.count(rank) // world.size + 1, rooms[rank]) for rank in first_ranks]
        size, room = min(disks, key=lambda disk: disk[1] / disk[0])  # of the disk that holds the fewest
        # The oldest checkpoint goes only once a new one is whole, so one more must fit than are kept.
        needed = self._keep + 1 + self._config.best
        if saves and self._keep and room < size * needed:
            problem = (
                f"The disk of {run} has {format_size(max(room, 0))} free beside the model, but must hold "
                f"{needed} checkpoints of {format_size(size)} while a new one is written"
            )
            remedy = "Make room, lower checkpoint.keep (0 needs checkpoint.every=null), or give another output_dir"
            require(not self._config.best, f"{problem}. Make room, lower checkpoint.keep, or give up checkpoint.best.")
            require(not self._config.every, f"{problem}. {remedy}.")
            self._keep = max(room // size - 1, 0)
            outcome = f"Only {self._keep} will be kept" if self._keep else "None is saved, unless the run is stopped"
            log.warning("%s. %s.", problem, outcome)
        if room < 0:
            warn_once(f"The disk of {run} lacks {format_size(-room)} for the model. Free that before the run ends.")

    @waiting_for("Reading the checkpoint")
    def resume(self, engine: Engine, checkpoints: Sequence[Checkpoint], faults: dict[Path, str]) -> Progress:
        """Loads the newest whole checkpoint into the engine, and returns its progress, or step 0 if there is none.

        Damaged ones are set aside. `faults` are those that are known to be damaged already.
        """
        for checkpoint in (each for each in checkpoints if self._is_own(each.manifest)):
            start = time.perf_counter()
            try:
                engine.load(checkpoint, self._frozen)
            except Damaged as error:
                faults = faults | {checkpoint.folder: str(error)}
                continue
            for path, fault in sorted(faults.items()):
                if self._world.gather(is_checkpoint(path))[0]:
                    log.warning("%s is damaged, and is set aside: %s", path, fault)
                    self._output.directory.set_aside(path)
                else:
                    log.warning("%s is not a checkpoint, and stays as it is.", path)
            log.info("Resumed from %s%s", checkpoint.folder, _rate(checkpoint.manifest, start))
            self._note_save()
            return checkpoint.manifest.progress
        require_one_whole(faults)
        return Progress()

    def is_due(self, progress: Progress, last: bool) -> bool:
        """Whether to save after this step. It goes by this rank's clock, so ranks may disagree."""
        seconds = parse_duration("checkpoint.interval", self._config.interval)
        due_by_steps = ends_period(self._job, "checkpoint.every", self._config.every, progress)
        due_by_time = time.monotonic() - self._saved_at > seconds
        due = last or due_by_steps or due_by_time
        moved = self._saved_in != self._output.path  # a new folder has no checkpoint yet
        # Weights that may have diverged must not take the place of good ones.
        return (due or moved) and self._keep > 0 and not progress.non_finite

    @waiting_for("Saving a checkpoint")
    def save(self, engine: Engine, progress: Progress, must: bool) -> Path:
        """Saves a checkpoint and deletes old ones. Returns the run folder to resume from.

        Unless it `must` succeed, a failure only warns, and costs only this checkpoint.
        """
        pieces, counts = engine.state_to_save(self._frozen)
        source = self._source() | engine.source_to_save()
        describe = functools.partial(Manifest, progress, self._identity, source, self._layout(engine), counts)
        files = functools.partial(write_model_files, self._job.contents)

        def add(directory: CheckpointDirectory) -> Checkpoint:
            start = time.perf_counter()
            on_disk = engine.pieces_on_disk() if self._frozen else ()
            checkpoint = directory.add(progress.step, pieces, files, describe, on_disk)
            log.info("Saved %s%s", checkpoint.folder, _rate(checkpoint.manifest, start))
            return checkpoint

        try:
            diverged = diverged_parameter(self._world, engine.chain, pieces)
            require(not diverged, f"{diverged} is not finite")
            folder = self._add_somewhere(add, must).folder
        except HeadraceError as error:
            newest = max(self.saved_steps(), default=0)
            held = f"The last checkpoint is of step {newest}" if newest else "There is no checkpoint yet"
            require(not must, f"Step {progress.step} is not saved. {error}. {held}.")
            log.warning("Step %d is not saved, and the run goes on. %s. %s.", progress.step, error, held)
            self._note_save()
            return self._output.path
        if not progress.non_finite:
            self._prune(folder)
        self._note_save()
        return folder.parent.parent

    def saved_steps(self) -> set[int]:
        """Returns the steps that the run has a checkpoint of."""
        return set(self._output.directory.own_by_step())

    def keep_as_best(self, step: int) -> None:
        """Keeps the newest checkpoint, which is of `step`, in place of the best so far."""
        self.best = step
        self._prune(self._output.directory.own_by_step()[step])

    @waiting_for("Reading the best checkpoint")
    def go_back(self, engine: Engine, step: int, now: int) -> bool:
        """Loads the checkpoint of an earlier step. If that is damaged, it restores step `now` and returns False."""
        saved, world = self._output.directory.own_by_step(), self._world

        def load(folder: Path) -> None:
            # Rank 0's manifest, as in a resume. If another machine's copy is gone, its parts count as damaged.
            with world.together():
                manifests = [Manifest.read(folder)] if world.rank == 0 else []
            engine.load(Checkpoint(folder, *world.gather(manifests)[0]), self._frozen)

        try:
            load(saved[step])
        except Damaged as error:
            require(now in saved, f"{saved[step]} is damaged: {error}. Repeat the command to go on from another.")
            log.warning("%s is damaged, so step %d is exported: %s", saved[step], now, error)
            load(saved[now])
            return False
        return True

    def _add_somewhere(self, add: Callable[[CheckpointDirectory], Checkpoint], must: bool) -> Checkpoint:
        """Saves in the run's folder. A run that is stopping has no later chance, so it tries other places too."""
        try:
            return add(self._output.directory)
        except HeadraceError as error:
            if self._output.move_if_lost():
                return self._add_somewhere(add, must)
            for folder in self._output.spare_folders() if must else ():
                with contextlib.suppress(HeadraceError):
                    checkpoint = add(CheckpointDirectory(self._world, folder))
                    log.warning("%s. The checkpoint is in %s instead.", error, folder)
                    return checkpoint
            raise

    def _prune(self, newest: Path) -> None:
        directory = self._output.directory
        try:
            directory.keep_only(max(self._keep, 1), newest, directory.own_by_step().get(self.best or 0))
        except HeadraceError as error:
            log.warning("Older checkpoints are not deleted. %s.", error)

    def _note_save(self) -> None:
        self._saved_at, self._saved_in = time.monotonic(), self._output.path

    def _is_own(self, manifest: Manifest) -> bool:
        """Whether a checkpoint is this run's. One that names no run is known by its job alone."""
        same_run = manifest.source.get("run") == self.run
        return bool(manifest.layout) and same_run and self._is_same_job(manifest.job)

    def _source(self) -> dict[str, Any]:
        config = self._job.config
        return {
            "card": asdict(self._job.contents.card),
            "run": self.run,
            "path": lasting_name(config.model.path),
            "weights": self._identity["model.path"],
            "digests": self._digests.known,
            "precision": config.train.precision,
            "seed": config.train.seed,
            "lora": asdict(config.lora),
            "quantize": config.model.quantize,
            "is_quantized": self._job.origin.is_quantized,
            **self._job.origin.additions(),
        }

    def _layout(self, engine: Engine) -> dict[str, Any]:
        layout = layout_of(self._job.config, self._world.size) | engine.arrangement.as_json()
        return layout | {"micro_batch_size": self._job.batching.micro_batch_size}


def require_one_whole(faults: dict[Path, str]) -> None:
    """Refuses to go on if there are damaged checkpoints. Call it when none has turned out whole.

    Starting afresh would bury what may still be mended.
    """
    told = "; ".join(f"in {path}, {fault}" for path, fault in sorted(faults.items(), reverse=True))
    require(
        not faults,
        f"No checkpoint is whole: {told}. A machine needs the files of its own ranks, and for another layout all. "
        "To start afresh, delete the checkpoints or give another output_dir.",
    )


def _rate(manifest: Manifest, start: float) -> str:
    seconds = time.perf_counter() - start
    return f" ({format_size(manifest.size)} in {seconds:.1f} s, {manifest.size / seconds / 1e9:.2f} GB/s)"
