"""Tries the output's file system before training, with the operations that saving and exporting use."""

import contextlib
import errno
import resource
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch

from framework.checkpoint.disk import sync, write_whole
from framework.checkpoint.export import try_export
from framework.checkpoint.manifest import MANIFEST
from framework.checkpoint.model_files import Contents
from framework.checkpoint.parts import Piece, read_part, write_part
from framework.errors import HeadraceError, require
from framework.sizes import format_size


def try_export_disk(contents: Contents, run: Path) -> None:
    """Makes and deletes a tiny export in the run's folder, and refuses the job if that fails."""
    try:
        with _scratch(run) as scratch:
            try_export(contents, scratch / "trial")
    except (OSError, HeadraceError) as error:
        raise HeadraceError(f"A trial export to {run} failed. {error}. Give another output_dir.") from error


def try_checkpoint_disk(checkpoints: Path) -> None:
    """Writes, reads and deletes a tiny checkpoint, and refuses the job if that fails."""
    # The folder need not exist yet. If it does, it may be a link to another disk.
    exists = checkpoints.exists() or checkpoints.is_symlink()
    pieces = {"trial": Piece(0, torch.zeros(5000))}  # a few sectors, and a part of one
    try:
        with _scratch(checkpoints if exists else checkpoints.parent) as scratch:
            partial, whole = scratch / "partial", scratch / "whole"
            partial.mkdir()
            part = write_part(partial / "part", pieces)
            write_whole(partial / MANIFEST, "{}")
            partial.rename(whole)
            sync(scratch)
            read_part(whole / "part", part, pieces)
    except (OSError, HeadraceError) as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            return  # room is reckoned apart, and may be made while the job runs
        remedy = "Give another output_dir, or train without checkpoints: checkpoint.keep=0"
        raise HeadraceError(f"A trial checkpoint in {checkpoints} failed. {error}. {remedy}.") from error


def require_within_size_limit(size: int) -> None:
    """Refuses a process that may not write a file of that many bytes."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit != resource.RLIM_INFINITY:
        problem = f"The export needs a file of {format_size(size)}, but `ulimit -f` allows {format_size(limit)}"
        require(size <= limit, f"{problem}. Raise that limit.")


@contextlib.contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    folder = parent / f".trial-{uuid.uuid4().hex[:8]}"  # which the next launch removes, if this one is killed
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
