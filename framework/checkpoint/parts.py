"""Writes and reads a *part*, one rank's safetensors file of a checkpoint, in blocks that each have a checksum.

The library's own writer wants whole tensors on the host, and has no checksums. Here a few threads each take one block
at a time through a small buffer, past the page cache, so a machine whose memory is full needs no more.
"""

import bisect
import contextlib
import errno
import functools
import json
import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from framework import ops
from framework.checkpoint.disk import UNSUPPORTED, sync
from framework.errors import HeadraceError, warn_once
from framework.sizes import round_up

BLOCK = 8 << 20  # part of the format
_THREADS, _SECTOR = 8, 4096
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Damaged(HeadraceError):
    """A checkpoint is not as it was written."""


class Piece(NamedTuple):
    """Consecutive elements of a flattened tensor, from element `first` on. A rank may hold only some of a tensor."""

    first: int
    values: Tensor  # contiguous, on any device


class Stored(NamedTuple):
    """Which elements of a tensor a part holds, and where."""

    dtype: str
    first: int
    elements: int
    offset: int  # in the file

    @property
    def torch_dtype(self) -> torch.dtype:
        return next(dtype for dtype, name in _DTYPES.items() if name == self.dtype)


@dataclass(frozen=True)
class Part:
    """What the manifest records of one rank's file."""

    size: int
    checksums: list[int]  # the CRC-32 of each block
    tensors: dict[str, Stored]


class _Extent(NamedTuple):
    offset: int  # in the file
    data: Tensor  # bytes


def write_part(path: Path, pieces: Mapping[str, Piece]) -> Part:
    """Writes the pieces as a safetensors file, and returns its description once it is on the disk."""
    header, size = {}, 0
    ordered = sorted(pieces.items(), key=lambda item: -item[1].values.itemsize)  # which keeps each one aligned
    for key, (_, values) in ordered:
        header[key] = {
            "dtype": _DTYPES[values.dtype],
            "shape": values.shape,
            "data_offsets": [size, size + values.nbytes],
        }
        size += values.nbytes
    text = json.dumps(header).encode()
    text = text.ljust(round_up(len(text), 8))
    head = bytearray(len(text).to_bytes(8, "little") + text)
    spans = [_Extent(0, torch.frombuffer(head, dtype=torch.uint8))]
    tensors = {}
    size = len(head)
    for key, (first, values) in ordered:
        spans.append(_Extent(size, _bytes(values)))
        tensors[key] = Stored(_DTYPES[values.dtype], first, values.numel(), size)
        size += values.nbytes

    def write(file: int, unit: int, block: int, buffer: Tensor) -> int:
        for outside, inside in _overlaps(spans, block, buffer):
            _copy(inside, outside)
        data, length = buffer.numpy().data, min(BLOCK, size - block * BLOCK)
        done = 0
        while done < length:
            done += os.pwrite(file, data[done : round_up(length, unit)], block * BLOCK + done)
        return zlib.crc32(data[:length])

    def write_all(file: int, unit: int) -> list[int]:
        padded = unit > 1
        if padded:
            os.ftruncate(file, round_up(size, unit))  # direct writes that extend a file take turns
        blocks = range(round_up(size, BLOCK) // BLOCK)
        checksums = _for_blocks(functools.partial(write, file, unit), blocks, spans)
        if padded:
            os.ftruncate(file, size)
        return checksums

    checksums = _transfer(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, write_all)
    sync(path)
    return Part(size, checksums, tensors)


def read_part(path: Path, part: Part, wanted: Mapping[str, Piece]) -> dict[str, int]:
    """Fills in what this part has of the wanted pieces. Returns how many elements of each that was.

    It reads only the header's first block and the blocks that those elements lie in, and raises `Damaged` if one fails
    its checksum.
    """
    spans, found = [], {}
    for key in wanted.keys() & part.tensors.keys():
        first, values = wanted[key]
        stored = part.tensors[key]
        start = max(first, stored.first)
        stop = min(first + values.numel(), stored.first + stored.elements)
        if start < stop and stored.dtype == _DTYPES[values.dtype]:
            offset = stored.offset + (start - stored.first) * values.itemsize
            spans.append(_Extent(offset, _bytes(values.view(-1)[start - first : stop - first])))
            found[key] = stop - start
    if not spans:
        return found
    spans.sort(key=lambda span: span.offset)

    def read(file: int, unit: int, block: int, buffer: Tensor) -> int:
        data, length = buffer.numpy().data, min(BLOCK, part.size - block * BLOCK)
        done = 0
        while done < length and (count := os.preadv(file, [data[done : round_up(length, unit)]], block * BLOCK + done)):
            done += count
        if done < length or zlib.crc32(data[:length]) != part.checksums[block]:
            raise Damaged(f"{path.name} has changed: the block at byte {block * BLOCK:,} fails its checksum")
        for outside, inside in _overlaps(spans, block, buffer):
            _copy(outside, inside)
        return 0

    blocks: set[int] = set()
    for offset, data in spans:
        last_byte = offset + len(data) - 1
        blocks.update(range(offset // BLOCK, last_byte // BLOCK + 1))

    def read_all(file: int, unit: int) -> list[int]:
        if (size := os.fstat(file).st_size) != part.size:
            raise Damaged(f"{path.name} has {size:,} bytes, but was written with {part.size:,}")
        return _for_blocks(functools.partial(read, file, unit), sorted({0, *blocks}), spans)

    try:
        _transfer(path, os.O_RDONLY, read_all)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EIO):
            raise Damaged(f"{path.name} cannot be read ({error.strerror})") from error
        raise HeadraceError(f"Cannot read {path}: {error.strerror}") from error
    return found


def _transfer(path: Path, flags: int, move: Callable[[int, int], list[int]]) -> list[int]:
    """Calls `move` with the open file and the unit of its transfers: past the page cache, or else through it.

    Some file systems refuse direct access when the file is opened, and others only at a read or a write.
    """
    opened = False
    try:
        with _opened(path, flags | os.O_DIRECT) as file:
            opened = True
            return move(file, _SECTOR)
    except OSError as error:
        if error.errno not in (*UNSUPPORTED, errno.EFAULT):
            raise
        cause = error.strerror
    with _opened(path, flags) as file:
        result = move(file, 1)
    if opened:
        warn_once(f"The file system refuses direct transfers ({cause}), so checkpoints go through the page cache.")
    return result


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    file = os.open(path, flags, 0o666)
    try:
        yield file
    finally:
        os.close(file)


def _for_blocks(work: Callable[[int, Tensor], int], blocks: Iterable[int], spans: Sequence[_Extent]) -> list[int]:
    """Calls `work` for each block on a few threads, each with its own buffer. Returns the results in order."""
    own = threading.local()
    gpu = next((span.data.device for span in spans if span.data.is_cuda), None)

    def run(block: int) -> int:
        if not hasattr(own, "buffer"):
            with torch.cuda.device(gpu) if gpu else contextlib.nullcontext():
                own.buffer = ops.pinned_empty((BLOCK,), torch.uint8, gpu is not None)
        return work(block, own.buffer)

    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(run, blocks))


def _overlaps(spans: Sequence[_Extent], block: int, buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields what each span has in the block, and the place for that in the buffer."""
    low = block * BLOCK
    started_before = bisect.bisect_left(spans, low, key=lambda span: span.offset)
    for at in range(max(started_before - 1, 0), len(spans)):  # the last of those may reach into the block
        offset, data = spans[at]
        if offset >= low + BLOCK:
            break
        start = max(offset, low)
        stop = min(offset + len(data), low + BLOCK)
        if start < stop:
            yield data[start - offset : stop - offset], buffer[start - low : stop - low]


def _copy(target: Tensor, source: Tensor) -> None:
    if target.is_cuda or source.is_cuda:
        target.copy_(source)
    else:
        target.numpy()[:] = source.numpy()  # torch would start a team of threads for each of these


def _bytes(values: Tensor) -> Tensor:
    return values.detach().view(-1).view(torch.uint8)
