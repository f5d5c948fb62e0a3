"""Reads and writes a checkpoint's manifest.json, which says what run it is of and where each tensor lies.

docs/checkpoints.md gives the format, which later releases must still read.
"""

import hashlib
import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from framework.checkpoint.disk import write_whole
from framework.checkpoint.parts import Damaged, Part, Piece, Stored, read_part
from framework.errors import HeadraceError, first_line, require
from framework.sizes import format_size

FORMAT = 1
MANIFEST, MODEL_FILES = "manifest.json", "model"
HAS_IMAGES = "data has images"  # a key of `Manifest.job`, in a run that has any
_MOST_BYTES = 1 << 28


@dataclass(frozen=True)
class Progress:
    """How far a run has come. With the seed, it decides every random draw and the order of the data."""

    step: int = 0
    rows: int = 0  # taken so far, over all epochs
    non_finite: int = 0  # how many steps in a row have had a loss or gradient that is not finite


@dataclass(frozen=True)
class Manifest:
    """The description of one checkpoint, with the checksums of all its files."""

    progress: Progress
    job: dict[str, Any]  # what a resumed run must have in common with this one
    source: dict[str, Any]  # where the model came from, for what is not stored here
    layout: dict[str, Any]  # how it ran, which a resumed run repeats if it can
    counts: dict[str, int]  # the Adam count of each parameter that has had a gradient
    parts: dict[str, Part]  # each rank's file, by its name
    files: dict[str, int]  # the CRC-32 of each of the model's small files

    @property
    def names(self) -> set[str]:
        """The names of the parameters and buffers that are stored."""
        return {key.rpartition("/")[0] for part in self.parts.values() for key in part.tensors}

    @property
    def size(self) -> int:
        """The bytes in all ranks' files."""
        return sum(part.size for part in self.parts.values())

    def write(self, folder: Path) -> None:
        content = json.loads(json.dumps({"format": FORMAT, **asdict(self)}))
        write_whole(folder / MANIFEST, json.dumps(content | {"checksum": _checksum(content)}))

    @staticmethod
    def read(folder: Path) -> "Manifest":
        """Reads a checkpoint's manifest. Raises `Damaged` if it is missing or has changed."""
        path = folder / MANIFEST
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise Damaged(f"{MANIFEST} is past the limit of {format_size(_MOST_BYTES)}")
            content = json.loads(path.read_bytes())
            if content.pop("checksum") != _checksum(content):
                raise Damaged(f"{MANIFEST} has changed: it fails its checksum")
        except PermissionError as error:
            raise HeadraceError(f"Cannot read {path}: {error.strerror}") from error
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = error.strerror if isinstance(error, OSError) else first_line(error)
            raise Damaged(f"{MANIFEST} cannot be read ({cause})") from error
        version = content.pop("format")
        require(version == FORMAT, f"{folder} has format {version}, and this release reads up to {FORMAT}. Upgrade it.")
        parts = {
            name: Part(part["size"], part["checksums"], {key: Stored(*at) for key, at in part["tensors"].items()})
            for name, part in content["parts"].items()
        }
        return Manifest(**content | {"progress": Progress(**content["progress"]), "parts": parts})

    def fill(self, folder: Path, wanted: Mapping[str, Piece]) -> None:
        """Reads the wanted pieces in place, from whichever ranks' files have them. Refuses if any is incomplete."""
        missing = {key: piece.values.numel() for key, piece in wanted.items()}
        for name, part in self.parts.items():
            for key, count in read_part(folder / Path(name).name, part, wanted).items():
                missing[key] -= count
        for key, count in missing.items():
            require(not count, f"{folder} does not hold {key} as this model has it")

    def verify_files(self, folder: Path) -> None:
        """Raises `Damaged` if one of the model's small files has changed or is missing."""
        found = checksums_of_files(folder)
        if changed := [name for name, checksum in self.files.items() if found.get(name) != checksum]:
            raise Damaged(f"{changed[0]} has changed, or is missing")


def checksums_of_files(folder: Path) -> dict[str, int]:
    """Returns the CRC-32 of each of a checkpoint's small model files, by its path in the checkpoint."""
    files = sorted(file for file in (folder / MODEL_FILES).rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): zlib.crc32(file.read_bytes()) for file in files}


def _checksum(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
