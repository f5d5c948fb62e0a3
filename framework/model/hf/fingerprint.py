"""Tells one set of pretrained weights from another: at once by samples of the files, and exactly as they load."""

import hashlib
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from framework.errors import HeadraceError, require
from framework.model.hf.classifier import HEAD

_SAMPLES, _SAMPLE_BYTES = 256, 4096  # of each file
_BLOCK = 8 << 20  # part of the checkpoints' format
_THREADS = 8


class WeightDigests:
    """Digests every byte of the pretrained tensors that pass through it, and refuses one that has changed.

    There is a digest for each tensor, so a rank of any layout checks just those that it reads anyway.
    """

    def __init__(self, expected: Mapping[str, str], refusal: str) -> None:
        """`refusal` is the message for a changed tensor, whose name takes the place of its `{name}`."""
        self.known = dict(expected)
        self._refusal = refusal

    def of_chain(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Passes on and checks tensors that have the loaded model's names."""
        return self._checked(tensors, "")

    def of_untrained(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Passes on and checks tensors that an export only copies, which have their stored names."""
        return self._checked(tensors, "untrained/")

    def _checked(self, tensors: Iterable[tuple[str, Tensor]], prefix: str) -> Iterator[tuple[str, Tensor]]:
        with ThreadPoolExecutor(_THREADS) as pool:
            for name, value in tensors:
                if ".lora_" in name or name.startswith(f"{HEAD}."):  # drawn and not read, or at least never frozen
                    yield name, value
                    continue
                # The threads work while the caller copies the same pages.
                checksums = pool.map(zlib.crc32, _blocks(value))
                yield name, value
                described = f"{value.dtype} {list(value.shape)} {list(checksums)}"
                del value  # before the next one is read
                digest = hashlib.sha256(described.encode()).hexdigest()[:16]
                unchanged = self.known.setdefault(prefix + name, digest) == digest
                require(unchanged, self._refusal.replace("{name}", name))


def _blocks(tensor: Tensor) -> list[memoryview]:
    flat = tensor.detach().cpu().contiguous().view(-1)
    data = flat.view(torch.uint8).numpy().data if flat.numel() else memoryview(b"")
    return [data[start : start + _BLOCK] for start in range(0, len(data), _BLOCK)]


def fingerprint_of(files: Sequence[Path]) -> str:
    """Returns a digest of samples of the files. It tells models apart before they load, but may miss a small change."""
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
