"""Finds the files or the hub data set that `data.train` or `data.eval` names."""

import glob
import hashlib
import logging
import os
import re
import stat
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from framework.data.config import SourceConfig
from framework.data.reading.files import opened
from framework.data.reading.hub import HUB_NAME, identity_of, open_split, with_parts
from framework.data.reading.slices import Slice, split_off_slice
from framework.errors import HeadraceError, require, require_extra
from framework.sizes import count_of

log = logging.getLogger(__name__)

PYDOC = "builtin:pydoc"
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
COLUMNAR_SUFFIXES = (".parquet", ".arrow")
OTHER_SUFFIXES = (
    ".xlsx",
    ".xls",
    ".ods",
    ".zip",
    ".tar",
    ".tgz",
    ".zst",
    ".bz2",
    ".xz",
    ".pdf",
    ".docx",
    ".pkl",
    ".pt",
)

DATA_SUFFIXES = (".txt", ".text", ".md", *JSON_SUFFIXES, *TABLE_SUFFIXES, *COLUMNAR_SUFFIXES)
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_ABOUT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(test|valid|validation|val|eval|dev)(?![a-z])", re.IGNORECASE)
_HASHED_BYTES = 64 << 20


@dataclass(frozen=True)
class Source:
    """Where examples come from: files, a hub data set, or the built-in text."""

    name: str
    files: tuple[str, ...] = ()
    dataset: Any = None  # of the hub
    skips_files: bool = False  # its folder also holds files of other kinds
    part: Slice = field(default_factory=Slice)  # the rows that are taken

    @property
    def label(self) -> str:
        """Its name in messages, which tells if only a part is taken."""
        return f"{self.name}{self.part}"

    def identity(self) -> list[object]:
        """Gives facts that change when the data does, for the token cache's key.

        Files are hashed while that is quick. Larger sources are told by their files' sizes and times.
        """
        if self.dataset is not None:
            return [self.name, identity_of(self.dataset)]
        if self.name == PYDOC:
            return [self.name, hashlib.sha256(pydoc_text().encode()).hexdigest()]
        facts = [_status(file) for file in self.files]
        if sum(fact.st_size for fact in facts) <= _HASHED_BYTES:
            return [self.name, *((file, _hash(file)) for file in self.files)]
        stamps = ((fact.st_size, fact.st_mtime_ns, fact.st_ctime_ns, fact.st_ino) for fact in facts)
        return [self.name, *zip(self.files, map(os.path.abspath, self.files), stamps, strict=True)]

    def sizes(self) -> list[int]:
        """Gives each file's size in bytes."""
        return [_status(file).st_size for file in self.files]


def find_source(given: str | SourceConfig, held_out: bool = False) -> Source:
    """Resolves a file, a folder, a glob or a hub name, with any slice. `held_out` chooses a default split."""
    config = SourceConfig(given) if isinstance(given, str) else given
    name = config.path
    # What looks like a slice may also be the end of a file's name or of a glob.
    is_whole = not name.endswith("]") or os.path.lexists(name) or glob.glob(name, recursive=True)
    name, of_path = (name, None) if is_whole else split_off_slice(name)
    split, of_split = split_off_slice(config.split or "")
    require(not (of_path and of_split), f"{config.path} has a slice both in its path and in its split. Give one.")
    source = _found(name, held_out, config.subset, split)
    require(
        source.dataset is not None or (not config.subset and split in ("", "train")),
        f"{name} is not on the hub, so it has no subset, and no split but train. Name the files to read in its path.",
    )
    # Now, and not once the files before it have been tokenised.
    if columnar := next((file for file in source.files if suffix_of(file) in COLUMNAR_SUFFIXES), None):
        require_extra("parquet", f"Reading {columnar}")
    return replace(source, part=replace(of_path or of_split or Slice(), max_rows=config.max_rows))


def _found(name: str, held_out: bool, subset: str | None, split: str) -> Source:
    """Tries `name` as a path, then as a glob, and then on the hub."""
    if name == PYDOC:
        return Source(name)
    if os.path.isdir(name):
        return _matching(name, os.path.join(glob.escape(name), "**"), any_suffix=False)
    if not os.path.lexists(name):
        require("://" not in name, f"{name} is an address. Download it, or name a hub data set as owner/name.")
        if re.search(r"[*?[]", name):
            return _matching(name, name, any_suffix=True)
        is_file_name = suffix_of(name) in DATA_SUFFIXES + OTHER_SUFFIXES or os.path.isdir(name.partition("/")[0])
        if HUB_NAME.fullmatch(name) and not is_file_name:
            name = with_parts(name, subset, split)
            return Source(name, dataset=open_split(name, held_out))
    # A pipe could be read neither twice nor by several ranks.
    require(stat.S_ISREG(_status(name).st_mode), f"{name} is not a regular file")
    return Source(name, (name,))


def suffix_of(name: str) -> str:
    """Gives a file's suffix in lower case, looking past any .gz."""
    return Path(name.lower().removesuffix(".gz")).suffix


def pydoc_text() -> str:
    """Gives Python's own help topics, as text to train on with no download."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def _matching(name: str, pattern: str, any_suffix: bool) -> Source:
    paths = {path for path in glob.glob(pattern, recursive=True) if not os.path.isdir(path)}
    matches = [path for path in sorted(paths, key=_natural) if not _ABOUT_DATA.fullmatch(os.path.basename(path))]
    files = tuple(path for path in matches if any_suffix or suffix_of(path) in DATA_SUFFIXES)
    kinds = f"No file matches {name}" if any_suffix else f"{name} holds no file ending in {', '.join(DATA_SUFFIXES)}"
    require(files, kinds)
    for file in files:
        require(stat.S_ISREG(_status(file).st_mode), f"{file} is not a regular file")
    # Images are not left out, since rows name them.
    if others := sorted(path for path in set(matches) - set(files) if suffix_of(path) not in _IMAGE_SUFFIXES):
        some = count_of(len(others), "file of another kind is left out:", "files of other kinds are left out, such as")
        log.warning("%s: %s %r", name, some, others[0])
    shared = len(os.path.commonpath(files))
    held_out = [file for file in files if _HELD_OUT.search(file[shared:])]
    if held_out and any("train" in file[shared:].lower() for file in files):
        log.warning("%s takes in %r together with the training files. A glob can tell them apart.", name, held_out[0])
    return Source(name, files, skips_files=bool(others))


def _natural(path: str) -> tuple[list[str | int], str]:
    """Puts part2 before part10."""
    parts = re.split(r"([0-9]+)", path)  # every second one is a number
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], path


def _status(file: str) -> os.stat_result:
    try:
        return os.stat(file)
    except OSError as error:
        raise HeadraceError(f"Cannot read {file}: {error.strerror}") from error


def _hash(name: str) -> str:
    with opened(name) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
