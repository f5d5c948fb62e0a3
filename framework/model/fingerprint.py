"""Tells one set of pretrained weights from another."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from framework.errors import HeadraceError

_SAMPLES, _SAMPLE_BYTES = 256, 4096  # of each file


def fingerprint_of(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        try:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                for offset in range(0, size, size // _SAMPLES + 1):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
        except OSError as error:
            raise HeadraceError(f"Cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()[:16]
