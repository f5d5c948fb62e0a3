"""The disk tier: a file that holds the frozen weights for which host memory has no room (`swap.disk`).

The file has no name, so the system frees it however the process ends. It is read and written with direct I/O, which
moves bytes between the drive and a pinned buffer without a copy in the page cache. One request at a time would leave
an NVMe drive mostly idle, so a transfer is cut into pieces, and several threads each move and check one:

    thread 1   read 1......  check 1  read 3......  check 3
    thread 2     read 2......  check 2  read 4......  check 4
"""

import contextlib
import errno
import fcntl
import functools
import os
import shutil
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from framework import ops
from framework.errors import HeadraceError, require, warn_once
from framework.sizes import format_size, round_up
from framework.store.folders import memory_file_system, nearest_existing
from framework.store.state import host_buffer
from framework.store.workers import StalledError, Workers

DIRECT_ALIGNMENT = 4096  # direct I/O needs addresses, offsets and lengths that are multiples of the drive's block
_MIB = 2**20
_PIECE = 8 * _MIB
_THREADS = 8
_SECONDS_TO_CLOSE = 5
_TRIAL_SIZES = tuple(_MIB * count for count in (1, 1, 2, 4, 8, 16, 32, 64, 128))  # each as large as all before it
_TRIAL_SECONDS = 0.25  # after which a trial begins no further write, and likewise no further read
_TRIAL_TIMEOUT = 30

_open_files: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


class SpillFile:
    """One rank's frozen weights on disk. `sizes` gives the bytes of each key, and all are reserved at once.

    A buffer for `write` or `read` is a flat, page-aligned uint8 tensor, of its key's size rounded up to
    `DIRECT_ALIGNMENT`. Make those for `read` with `ops.pinned_empty(..., inherit=False)`: on older kernels, a fork
    during a direct read can hand the pages that are being filled to the child.

    With `make_folder=False`, a missing folder is not made, and the file goes into its nearest ancestor.
    """

    def __init__(self, folder: Path, sizes: Mapping[int, int], make_folder: bool = True) -> None:
        self.folder = folder
        self._spans: dict[int, range] = {}
        self._checksums: dict[int, int] = {}  # by the offset of each piece
        self._process = os.getpid()
        self._stalled = False
        total = 0
        for key, size in sizes.items():
            self._spans[key] = range(total, total + round_up(size, DIRECT_ALIGNMENT))
            total = self._spans[key].stop
        _refuse_memory(folder)
        with _explained(folder, "cannot be written to"), contextlib.ExitStack() as on_error:
            if make_folder:
                folder.mkdir(parents=True, exist_ok=True)
            file = on_error.enter_context(tempfile.TemporaryFile(dir=nearest_existing(folder), buffering=0))
            self._descriptor = file.fileno()
            _reserve(self._descriptor, total, folder)
            self.direct = _switch_to_direct(self._descriptor, folder)
            on_error.pop_all()
        _open_files.add(file)
        self._workers = Workers(_THREADS, "disk", clean_up=file.close)
        self._stop = weakref.finalize(self, self._workers.stop)
        self._stop.atexit = False

    def write(self, key: int, data: Tensor, timeout: float | None = None) -> None:
        """Stores the bytes of a key. `timeout` is as for `read`."""
        with _explained(self.folder, "failed while weights were written to it"):
            self._transfer(self._write_piece, key, data, timeout)

    def read(self, key: int, out: Tensor, timeout: float | None = None) -> None:
        """Fills `out` with the bytes of a key, and checks that they are those that were written.

        Raises a `HeadraceError` if no piece arrives for `timeout` seconds. The file is of no use after that, and
        neither is `out`, which the drive may still write to.
        """
        span = self._spans[key]
        assert not span or span.start in self._checksums, f"key {key} was never written"
        with _explained(self.folder, "failed while weights were read from it"):
            self._transfer(self._read_piece, key, out, timeout)

    def close(self) -> None:
        """Frees the file's space. It returns even if the disk hangs, and may be called again."""
        self._stop()
        self._workers.join(0 if self._stalled else _SECONDS_TO_CLOSE)

    def _transfer(
        self, move: Callable[[np.ndarray, int], None], key: int, buffer: Tensor, timeout: float | None
    ) -> None:
        span = self._spans[key]
        assert self._stop.alive, "the spill file is closed"
        assert os.getpid() == self._process, "a forked child has no spill file"
        assert buffer.dtype == torch.uint8 and buffer.is_cpu and buffer.is_contiguous(), "not plain bytes on the host"
        assert buffer.shape == (len(span),), f"key {key} takes {len(span)} bytes, not {tuple(buffer.shape)}"
        assert buffer.data_ptr() % DIRECT_ALIGNMENT == 0, "the buffer is not page-aligned"
        if self._stalled:
            raise OSError("it stopped answering earlier")
        array = buffer.numpy()
        starts = range(0, len(span), _PIECE)
        calls = [functools.partial(move, array[start : start + _PIECE], span.start + start) for start in starts]
        try:
            self._workers.run(calls, timeout)
        except StalledError:
            self._stalled = True
            raise OSError(f"it has not answered for {timeout:g} s") from None

    def _write_piece(self, piece: np.ndarray, offset: int) -> None:
        _move_all(os.pwritev, self._descriptor, piece, offset)
        self._checksums[offset] = _checksum(piece)
        if not self.direct:
            os.fdatasync(self._descriptor)  # only pages that are on the disk can be dropped
            self._drop_from_cache(piece, offset)

    def _read_piece(self, piece: np.ndarray, offset: int) -> None:
        _move_all(os.preadv, self._descriptor, piece, offset)
        if _checksum(piece) != self._checksums[offset]:
            raise OSError("the bytes that came back are not those that were written")
        if not self.direct:
            self._drop_from_cache(piece, offset)

    def _drop_from_cache(self, piece: np.ndarray, offset: int) -> None:
        os.posix_fadvise(self._descriptor, offset, len(piece), os.POSIX_FADV_DONTNEED)


def free_space(folder: Path) -> int:
    """Returns the bytes that a spill file could take in `folder`, which need not exist yet."""
    with _explained(folder, "cannot be examined"):
        return shutil.disk_usage(nearest_existing(folder)).free


def measure_read_rate(folder: Path) -> float:
    """Returns the bytes a second at which a spill file in `folder` is read. It takes about a second.

    It writes ever larger keys until its time is up, so that a slow disk gets little, and then reads the last.
    """
    room = free_space(folder) // 4  # all the keys then take at most half of the free space
    sizes = {key: size for key, size in enumerate(_TRIAL_SIZES) if key == 0 or size <= room}
    buffer = host_buffer(max(sizes.values()), pin=False)
    noise = np.random.default_rng(0).bit_generator
    with contextlib.closing(SpillFile(folder, sizes, make_folder=False)) as file:
        seconds = 0.0
        for key, size in sizes.items():
            data = buffer[:size]
            for words in data.numpy().view(np.uint64).reshape(-1, _MIB // 8):
                words[:] = noise.random_raw(len(words))  # some drives and file systems compress
            started = time.perf_counter()
            file.write(key, data, _TRIAL_TIMEOUT)
            seconds += time.perf_counter() - started
            if seconds > _TRIAL_SECONDS:
                break
        started, count = time.perf_counter(), 0
        while count == 0 or time.perf_counter() - started < _TRIAL_SECONDS:
            file.read(key, data, _TRIAL_TIMEOUT)
            count += len(data)
        return count / (time.perf_counter() - started)


def _refuse_memory(folder: Path) -> None:
    kind = memory_file_system(folder)
    require(
        kind is None,
        f"swap.disk={folder} is in RAM ({kind}), so weights there would take the host memory that it is meant to "
        "save. Choose a folder on a disk.",
    )


def _reserve(descriptor: int, size: int, folder: Path) -> None:
    """Takes all of the file's space now, so that a disk that is too small is refused before any weights load."""
    free = free_space(folder)
    advice = "Free some space, set swap.disk to a folder on a larger disk, or raise swap.host_memory."
    need = f"swap.disk={folder} needs {format_size(size)} for this rank's weights"
    # A reservation that fails fills the disk for a moment, which could fail another job's checkpoint.
    require(size <= free, f"{need}, but has {format_size(free)} free. {advice}")
    try:
        os.posix_fallocate(descriptor, 0, max(size, DIRECT_ALIGNMENT))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            refusal = f"which was refused ({error.strerror}) with {format_size(free)} free"
            raise HeadraceError(f"{need}, {refusal}. {advice}") from error
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            raise
        warn_once(
            f"swap.disk={folder} cannot reserve space ({error.strerror}). "
            "If something else fills the disk, the job will fail while its weights load."
        )


def _switch_to_direct(descriptor: int, folder: Path) -> bool:
    """Turns direct I/O on, and returns whether the file system allows it."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    page = ops.pinned_empty([DIRECT_ALIGNMENT], torch.uint8, pin=False).numpy()
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        os.pwritev(descriptor, [page.data], 0)  # some accept the flag, and refuse its first use
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
        warn_once(
            f"The file system of swap.disk={folder} refuses direct I/O ({error.strerror}). Weights go through the "
            "page cache, which copies every byte once more and may be much slower. ext4 and XFS allow direct I/O."
        )
        return False
    return True


def _move_all(move: Callable[..., int], descriptor: int, piece: np.ndarray, offset: int) -> None:
    """Calls `os.preadv` or `os.pwritev` until the whole piece has moved."""
    done = 0
    while done < len(piece):
        count = move(descriptor, [piece[done:].data], offset + done)
        done += count
        if count == 0 or count % DIRECT_ALIGNMENT:  # direct I/O cannot go on from the middle of a block
            raise OSError(f"a transfer ended after {done:,} of {len(piece):,} bytes")


def _checksum(piece: np.ndarray) -> int:
    """Returns a number that changes if a bit of the piece flips, or if a page is lost or misplaced.

    Summing each page runs at the speed of memory and without the GIL. A CRC of every byte would be slower than a drive.
    """
    pages = piece.view(np.uint64).reshape(-1, DIRECT_ALIGNMENT // 8)
    return zlib.crc32(pages.sum(axis=1).tobytes())


@contextlib.contextmanager
def _explained(folder: Path, failure: str) -> Iterator[None]:
    """Turns an `OSError` into an error that names `swap.disk`, the folder and the cause."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error)
        raise HeadraceError(f"swap.disk={folder} {failure}: {cause}. Check it, or choose another folder.") from error


def _close_in_child() -> None:
    """Closes a forked child's copies of the files, which would keep their space taken for as long as it lives."""
    for file in _open_files:
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
