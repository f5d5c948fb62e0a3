"""Caches tokenised rows on disk, so that one rank tokenises, and the others and later launches memory-map the result.

    rows/<the source and the settings>/lock
                                      /<the tokenizer>/index, tokens, manifest.json

The key has two levels because rows of token ids need no tokenizer, and loading one may need the network. A look-up
loads the tokenizer only if an existing entry shows that this source needs one.
"""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
import re
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from framework.data.images.files import stamp_of
from framework.data.rows import ENTRY, TOKEN, Rows, RowWriter
from framework.data.tally import Note, Tally
from framework.errors import HeadraceError, warn_once
from framework.ops.builder import cache_folder

log = logging.getLogger(__name__)

NO_TOKENIZER = "ids"
KEPT_DAYS = 30
KEY_LENGTH = 24

_FILES = {"index": ENTRY, "tokens": TOKEN}
_ALWAYS_CHECKED_BYTES = 1 << 28  # a larger file is read through only if its time has changed
_ELSEWHERE = "HEADRACE_CACHE names another folder"

Stored = tuple[Rows, Tally]


@dataclass(frozen=True)
class Maker:
    """How to find one source's rows in the cache, and how to make them if they are not there."""

    key: str  # a hash of the source and the settings
    tokenizer_key: Callable[[], str]  # returns a hash of the tokenizer, which it has to load
    used_tokenizer: Callable[[], bool]  # whether `write` has called the tokenizer
    write: Callable[[RowWriter], Tally]

    def entry(self) -> str:
        """Returns the name of the folder for the rows that `write` has just made."""
        return self.tokenizer_key() if self.used_tokenizer() else NO_TOKENIZER


def cached(maker: Maker) -> Stored:
    """Returns a source's rows and their tally from the cache. On a miss, one process makes them while others wait."""
    folder = cache_folder() / "rows" / maker.key
    if stored := _look_up(folder, maker):
        return stored
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            waited = _lock(folder, stack)
            tempfile.TemporaryFile(dir=folder).close()  # fails if the folder cannot be written
        except OSError as error:
            return _uncached(maker, f"Cannot write to {folder.parent} ({error.strerror})")
        if stored := _look_up(folder, maker):
            return stored
        if waited:
            _repeat_refusal(folder, maker)
        _remove_unused(folder.parent)
        return _build(folder, maker)


def _uncached(maker: Maker, cause: str) -> Stored:
    """Makes the rows in a temporary folder, for when the cache cannot be written."""
    try:
        scratch = tempfile.TemporaryDirectory()
    except OSError as error:
        raise HeadraceError(f"{cause}, nor to a temporary folder. {_ELSEWHERE}.") from error
    warn_once(f"{cause}, so each rank tokenises for itself at every launch, in {tempfile.gettempdir()}. {_ELSEWHERE}.")
    with scratch as folder:  # memory-mapped files stay readable after they are deleted
        return _build(Path(folder), maker)


def _lock(folder: Path, stack: contextlib.ExitStack) -> bool:
    """Takes the folder's lock, and returns whether it had to wait for another process."""
    lock = FileLock(folder / "lock")  # the OS releases it when its holder dies, so a kill blocks nobody
    try:
        stack.enter_context(lock.acquire(blocking=False))
        return False
    except Timeout:
        log.info("Waiting for another process, which is tokenising the same data")
        stack.enter_context(lock)
        return True


def _look_up(folder: Path, maker: Maker) -> Stored | None:
    try:
        names = {manifest.parent.name for manifest in folder.glob("*/manifest.json")} - {"partial"}
    except OSError:
        return None
    if not names:
        return None
    stored = _open(folder / (NO_TOKENIZER if NO_TOKENIZER in names else maker.tokenizer_key()))
    return stored if stored and _has_same_images(*stored) else None


def _has_same_images(rows: Rows, tally: Tally) -> bool:
    """Whether the image files that the data names are as they were. The key covers only the data's own files."""
    kept = ((image.path, image.stamp) for image in rows.images() if image.path)
    # One that did not fit in its row may have been scaled down since.
    return all(stamp_of(path) == stamp for path, stamp in itertools.chain(kept, tally.left_out_images.items()))


def _open(entry: Path) -> Stored | None:
    """Memory-maps a cache entry. Returns None if it is missing or damaged."""
    try:
        manifest = json.loads((entry / "manifest.json").read_bytes())
        if manifest["checksum"] != zlib.crc32(json.dumps(manifest["tally"]).encode()):
            return None
        for name in _FILES:
            size, modified, checksum = manifest[name]
            status = (entry / name).stat()
            trusted = size > _ALWAYS_CHECKED_BYTES and modified == status.st_mtime_ns
            if size != status.st_size or not (trusted or checksum == _checksum(entry / name)):
                return None
        tally = manifest["tally"]
        notes = {key: {text: Note(**note) for text, note in tally[key].items()} for key in ("notes", "labels")}
        index, tokens = (np.asarray(np.memmap(entry / name, dtype, "r")) for name, dtype in _FILES.items())
        rows = Rows(index, tokens, tally["kind"])
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with contextlib.suppress(OSError):
        os.utime(entry.parent)  # marks it as used, for `_remove_unused`
    return rows, Tally(**tally | notes)


def _build(folder: Path, maker: Maker) -> Stored:
    """Writes a cache entry in a folder called `partial`, and renames that once it is complete."""
    partial = folder / "partial"
    try:
        (folder / "refusal").unlink(missing_ok=True)
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        with (partial / "index").open("wb") as index, (partial / "tokens").open("wb") as tokens:
            tally = dataclasses.asdict(maker.write(RowWriter(index, tokens)))
            for file in (index, tokens):
                file.flush()
                os.fsync(file.fileno())
        manifest = {name: _describe(partial / name) for name in _FILES}
        checksum = zlib.crc32(json.dumps(tally).encode())
        (partial / "manifest.json").write_text(json.dumps(manifest | {"tally": tally, "checksum": checksum}))
        if (entry := folder / maker.entry()).exists():
            if _open(entry):
                log.info("An image file has changed, so the rows have been tokenised again")
            else:
                warn_once(f"The tokenised rows in {entry} were damaged, and have been made again")
            shutil.rmtree(entry)
        partial.rename(entry)
    except OSError as error:
        raise HeadraceError(f"Cannot write the tokenised rows to {folder}: {error.strerror}. {_ELSEWHERE}.") from error
    except HeadraceError as error:
        with contextlib.suppress(OSError):
            (folder / "refusal").write_text(json.dumps([maker.entry(), str(error)]))
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    if (stored := _open(entry)) is None:
        raise HeadraceError(f"Cannot read back the tokenised rows in {entry}. {_ELSEWHERE}.")
    return stored


def _repeat_refusal(folder: Path, maker: Maker) -> None:
    """Raises the error that the lock's previous holder met in this data, if there was one.

    Otherwise each waiting rank in turn would read as far as the same broken row.
    """
    with contextlib.suppress(OSError, ValueError):
        entry, message = json.loads((folder / "refusal").read_bytes())
        if entry == NO_TOKENIZER or entry == maker.tokenizer_key():
            raise HeadraceError(message)


def _remove_unused(root: Path) -> None:
    for folder in root.iterdir():
        with contextlib.suppress(OSError):
            is_ours = re.fullmatch(f"[0-9a-f]{{{KEY_LENGTH}}}", folder.name)  # HEADRACE_CACHE may be any folder
            if is_ours and time.time() - folder.stat().st_mtime > KEPT_DAYS * 24 * 3600:
                shutil.rmtree(folder)


def _describe(file: Path) -> object:
    status = file.stat()
    return status.st_size, status.st_mtime_ns, _checksum(file)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum
