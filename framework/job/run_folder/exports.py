"""Finds a place for a job's exported model and adapter, and recognises them on a later launch.

The run's record holds each export's folder and a fingerprint of its weights.
"""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from framework.checkpoint.disk import free_name
from framework.checkpoint.export import Incomplete, NameTaken, NotFinite
from framework.distributed.causes import Refusal
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.run_folder.folder import ADAPTER, MODEL, RunRecord, writing_to
from framework.job.run_folder.output import OutputFolder
from framework.model.hf.fingerprint import fingerprint_of

log = logging.getLogger(__name__)


def export_somewhere(world: World, output: OutputFolder, name: str, step: int, write: Callable[[Path], None]) -> None:
    """Has `write` export the model or the adapter, and records where. Every rank calls this.

    If the run's folder cannot take it, other folders are tried. An export that the record has already is not repeated.
    """
    output.move_if_lost()
    written = own_export(output.path, output.record, name) if world.rank == 0 else None
    folder = world.gather(written)[0] or _write_somewhere(world, output, name, write)
    log.info("The %s is in %s", name, folder)
    output.move_if_lost()
    entry = _entry_for(folder, output.path) if world.rank == 0 else {}
    exports = (output.record.exports or {}) | {name: world.gather(entry)[0]}
    output.update(exported=step, exports=exports)


def has_lost_exports(world: World, output: OutputFolder, names: Sequence[str]) -> bool:
    """Whether an export has been deleted or replaced since it was written. Every rank calls this."""
    output.move_if_lost()
    lost = [name for name in names if world.rank == 0 and not own_export(output.path, output.record, name)]
    for name in lost:
        log.warning("The %s is no longer where it was written, so it is written again.", name)
    return bool(world.gather(lost)[0])


def set_exports_aside(
    world: World, output: OutputFolder, earlier: RunRecord | None, current: bool
) -> dict[str, dict[str, str]]:
    """Renames earlier exports, so that a run that goes on can use their names. Every rank calls this.

    If the record's exports are `current`, those that are still there stay, and their entries are returned.
    """
    output.require_held()
    run, staying = output.path, {}
    with world.together(), writing_to(run):
        for name in (MODEL, ADAPTER) if world.rank == 0 else ():
            own = own_export(run, earlier, name) if earlier else None
            if own and current and earlier and earlier.exports:
                staying[name] = earlier.exports[name]
                continue
            if own and earlier and own.parent == run:
                moved = own.rename(free_name(run / f"{name}-step-{earlier.best or earlier.exported}"))
                log.info("The earlier export is now %s", moved)
            if os.path.lexists(run / name):
                moved = (run / name).rename(free_name(run / f"{name}-earlier"))
                log.info("What was in %s is now %s", run / name, moved)
    return world.gather(staying)[0]


def report_exports(run: Path, record: RunRecord, names: Sequence[str]) -> None:
    """Says where a finished run's exports are, or that they are not there."""
    for name in names:
        if folder := own_export(run, record, name):
            log.info("The %s is in %s", name, folder)
        else:
            what = "merged model" if name == MODEL and ADAPTER in names else name
            log.warning("It has no %s that it wrote. `headrace export %s` writes one from a checkpoint.", what, run)


def _write_somewhere(world: World, output: OutputFolder, name: str, write: Callable[[Path], None]) -> Path:
    """Tries one folder after another until the export is whole. Returns the folder that has it."""
    failure: HeadraceError | None = None
    incomplete: Incomplete | None = None
    for parent in _parents(output):
        folder = world.gather(free_name(parent / name))[0]
        try:
            write(folder)
        except NameTaken as error:
            folder = error.folder
        except NotFinite:
            raise
        except Incomplete as error:
            if incomplete:  # one copy is enough
                _delete(world, error.folder)
            failure, incomplete = failure or error, incomplete or error
            continue
        except Refusal as error:
            failure = failure or error
            continue
        if incomplete:
            _delete(world, incomplete.folder)
        if failure:
            cause = incomplete.cause if incomplete and failure is incomplete else failure
            log.warning("%s. The %s goes to %s instead.", cause, name, folder)
        elif folder.name != name:
            log.warning("%s is not this job's, and stays as it is. The %s goes to %s.", parent / name, name, folder)
        return folder
    raise incomplete or Refusal(f"{failure}. No other folder could take the {name} either.", 0)


def _parents(output: OutputFolder) -> Iterator[Path]:
    """Yields the places to export to: the run's folder, its successor if it is lost meanwhile, then spare ones."""
    yield output.path
    if output.move_if_lost():
        yield output.path
    yield from output.spare_folders()


def _delete(world: World, folder: Path) -> None:
    if world.rank == 0:
        shutil.rmtree(folder, ignore_errors=True)


def own_export(run: Path, record: RunRecord, name: str) -> Path | None:
    """Returns the folder that the run exported to, if that still has the same weights."""
    if record.exports is None:  # such a record names only the step
        return run / name if record.exported and (run / name).exists() else None
    if name not in record.exports:
        return None
    entry = record.exports[name]
    folder = run / entry["folder"]
    found = _fingerprint(folder)
    return folder if found and found == entry["weights"] else None


def _entry_for(folder: Path, run: Path) -> dict[str, str]:
    """Describes an export for the record. One in the run's folder goes by its name, so that the run may be moved."""
    place = folder.name if folder.parent == run else str(folder.absolute())
    return {"folder": place, "weights": _fingerprint(folder)}


def _fingerprint(folder: Path) -> str:
    """Returns the fingerprint of a folder's weights, or "" if it has none that can be read."""
    try:
        files = sorted(folder.glob("*.safetensors"))
        return fingerprint_of(files) if files else ""
    except (OSError, HeadraceError):
        return ""
