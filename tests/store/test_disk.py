import contextlib
import errno
import fcntl
import os
import subprocess
import sys
import threading
import zlib
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from framework import ops
from framework.errors import HeadraceError
from framework.sizes import round_up
from framework.store import disk, folders
from framework.store.disk import DIRECT_ALIGNMENT, SpillFile, free_space, measure_read_rate

PIECE = 4 * DIRECT_ALIGNMENT
SIZES = {7: 1, 2: 20 * PIECE + 5, 9: 0, 4: PIECE}


@pytest.fixture
def folder(tmp_path):
    if folders.memory_file_system(tmp_path):
        pytest.skip("needs a temporary folder on a disk")
    return tmp_path / "not" / "yet"


@pytest.fixture
def filled(folder, monkeypatch):
    monkeypatch.setattr(disk, "_PIECE", PIECE)
    with contextlib.closing(SpillFile(folder, SIZES)) as file:
        for key in SIZES:
            file.write(key, noise(key))
        yield file


def empty(key):
    return ops.pinned_empty([round_up(SIZES[key], DIRECT_ALIGNMENT)], torch.uint8, pin=False)


def noise(key):
    return empty(key).random_(generator=torch.Generator().manual_seed(key))


def reads_back(file, key):
    out = empty(key)
    file.read(key, out, timeout=60)
    return torch.equal(out, noise(key))


def open_in(folder):
    """The descriptors of this process's files in a folder, as paths that can be opened."""
    return [link for link in Path("/proc/self/fd").iterdir() if os.path.realpath(link).startswith(f"{folder}/")]


def failing(number):
    def fail(*args):
        raise OSError(number, os.strerror(number))

    return fail


def test_each_key_comes_back_from_a_reserved_file_that_has_no_name(filled, folder):
    assert all(reads_back(filled, key) for key in reversed(SIZES))
    (link,) = open_in(folder)
    assert bool(fcntl.fcntl(int(link.name), fcntl.F_GETFL) & os.O_DIRECT) == filled.direct
    assert not list(folder.iterdir())
    filled.close()
    assert not open_in(folder)


def test_all_space_is_taken_at_once_and_freed_with_the_object(folder):
    file = SpillFile(folder, {0: 2**22})
    workers = file._workers
    assert open_in(folder)[0].stat().st_blocks * 512 >= 2**22
    del file
    workers.join(60)
    assert not open_in(folder)


def test_a_buffer_that_direct_io_cannot_use_is_a_bug(filled):
    pages = ops.pinned_empty([2 * PIECE], torch.uint8, pin=False)
    for buffer, reason in [(pages, "takes"), (pages[1 : PIECE + 1], "aligned"), (pages[::2], "plain bytes")]:
        with pytest.raises(AssertionError, match=reason):
            filled.read(4, buffer)


def test_a_disk_that_is_too_small_is_refused_with_need_and_supply(folder, monkeypatch):
    with pytest.raises(HeadraceError, match=r"swap.disk=.*yet needs 1048576.0 TiB .* has .*B free.*swap.host_memory"):
        SpillFile(folder, {0: 2**60})
    monkeypatch.setattr(os, "posix_fallocate", failing(errno.ENOSPC))  # another rank was faster
    with pytest.raises(HeadraceError, match=r"needs 1.0 MiB .*No space left.*B free"):
        SpillFile(folder, {0: 2**20})
    assert not open_in(folder)


def test_a_file_system_that_cannot_reserve_is_used_with_a_warning(folder, monkeypatch, warnings_logged):
    monkeypatch.setattr(os, "posix_fallocate", failing(errno.EOPNOTSUPP))
    with contextlib.closing(SpillFile(folder, SIZES)) as file:
        file.write(4, noise(4))
        assert reads_back(file, 4)
    assert "cannot reserve space" in warnings_logged()[0]


def test_a_folder_in_memory_is_refused_even_through_a_link(folder, tmp_path, monkeypatch):
    (tmp_path / "ram" / "drive").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "ram")
    mounts = [("/", "ext4"), (tmp_path / "ram", "tmpfs"), (tmp_path / "ram" / "drive", "xfs")]
    table = [SimpleNamespace(mountpoint=str(point), fstype=kind) for point, kind in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    with pytest.raises(HeadraceError, match=r"swap.disk=.*link/new is in RAM \(tmpfs\)"):
        SpillFile(tmp_path / "link" / "new", SIZES)
    assert not (tmp_path / "ram" / "new").exists()
    SpillFile(tmp_path / "link" / "drive", SIZES).close()


def test_a_file_in_place_of_the_folder_is_refused(folder):
    folder.parent.touch()
    for use in (lambda: SpillFile(folder, SIZES), lambda: measure_read_rate(folder)):
        with pytest.raises(HeadraceError, match=r"swap.disk=.*yet cannot be written to: Not a directory"):
            use()


@pytest.mark.parametrize("refused", ["flag", "first use"])
def test_without_direct_io_it_uses_the_page_cache_and_warns_once(folder, monkeypatch, warnings_logged, refused):
    control, write = fcntl.fcntl, os.pwritev

    def no_flag(descriptor, command, flags=0):
        return (failing(errno.EINVAL) if flags & os.O_DIRECT else control)(descriptor, command, flags)

    def no_use(descriptor, *args):
        return (failing(errno.EINVAL) if control(descriptor, fcntl.F_GETFL) & os.O_DIRECT else write)(descriptor, *args)

    monkeypatch.setattr(*((fcntl, "fcntl", no_flag) if refused == "flag" else (os, "pwritev", no_use)))
    for _ in range(2):
        with contextlib.closing(SpillFile(folder, SIZES)) as file:
            file.write(2, noise(2))
            assert reads_back(file, 2) and not file.direct
    (warning,) = warnings_logged()
    assert "refuses direct I/O" in warning and "page cache" in warning


def test_a_failed_transfer_names_the_setting_the_folder_and_the_cause(filled, monkeypatch):
    monkeypatch.setattr(os, "preadv", failing(errno.EIO))
    monkeypatch.setattr(os, "pwritev", failing(errno.ENOSPC))
    with pytest.raises(HeadraceError, match=r"swap.disk=.*yet .* read from it: Input/output error"):
        filled.read(2, empty(2))
    with pytest.raises(HeadraceError, match=r"swap.disk=.*yet .* written to it: No space left"):
        filled.write(2, noise(2))


def test_a_partial_read_goes_on_and_one_that_ends_early_is_an_error(filled, folder, monkeypatch):
    read = os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, buffers, at: read(file, [buffers[0][:DIRECT_ALIGNMENT]], at))
    assert reads_back(filled, 2)
    os.truncate(open_in(folder)[0], 3 * DIRECT_ALIGNMENT)
    with pytest.raises(HeadraceError, match=r"swap.disk=.* ended after (0|8,192) of"):
        filled.read(2, empty(2))


@pytest.mark.parametrize("damage", ["one bit", "swapped pages"])
def test_bytes_that_changed_on_the_disk_are_an_error(filled, folder, damage):
    pages = noise(2)[PIECE : 2 * PIECE].view(4, -1)
    if damage == "one bit":
        pages[2, 1234] ^= 4
    else:
        pages = pages[[0, 2, 1, 3]]
    with open_in(folder)[0].open("r+b") as file:
        file.seek(DIRECT_ALIGNMENT + PIECE)
        file.write(pages.numpy().tobytes())
    with pytest.raises(HeadraceError, match=r"swap.disk=.*not those that were written"):
        filled.read(2, empty(2))
    assert reads_back(filled, 4)


def test_a_hung_disk_is_an_error_and_its_file_is_closed_only_once_it_answers(filled, folder, monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(os, "preadv", lambda *args: answers.wait() and 0)
    with pytest.raises(HeadraceError, match=r"swap.disk=.*has not answered for 0.05 s"):
        filled.read(2, empty(2), timeout=0.05)
    with pytest.raises(HeadraceError, match="stopped answering"):
        filled.read(4, empty(4))
    filled.close()
    assert open_in(folder)  # or the next file to be opened would get its number, and the late transfers
    answers.set()
    filled._workers.join(60)
    assert not open_in(folder)


def test_a_hung_read_does_not_keep_the_process_alive(folder):
    script = """if True:
        import os, pathlib, sys, threading, torch
        from framework import ops
        from framework.store.disk import SpillFile
        file, page = SpillFile(pathlib.Path(sys.argv[1]), {0: 1}), ops.pinned_empty([4096], torch.uint8, pin=False)
        file.write(0, page)
        os.preadv = lambda *args: threading.Event().wait()
        file.read(0, page, timeout=0.05)
    """
    root = Path(__file__).parents[2]
    ended = subprocess.run([sys.executable, "-c", script, folder], cwd=root, capture_output=True, text=True)
    assert ended.returncode == 1 and "has not answered" in ended.stderr


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_neither_holds_the_file_nor_breaks_it(filled, folder):
    child = os.fork()
    if child == 0:
        status = 1
        try:
            held = open_in(folder)
            filled.close()
            status = len(held)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert reads_back(filled, 2)


@pytest.mark.parametrize("rate", [2e7, 4e9])
def test_the_rate_is_measured_briefly_on_noise_and_leaves_nothing(folder, tmp_path, monkeypatch, rate):
    moved = {"preadv": [], "pwritev": []}
    samples = []

    def counted(name, move):
        def call(descriptor, buffers, offset):
            moved[name].append(len(buffers[0]))
            samples.append(bytes(buffers[0][-DIRECT_ALIGNMENT:]))
            return move(descriptor, buffers, offset)

        return call

    def clock():  # that of a disk which reads at `rate`, and writes at half of it
        return (sum(moved["preadv"]) + 2 * sum(moved["pwritev"])) / rate

    for name in moved:
        monkeypatch.setattr(os, name, counted(name, getattr(os, name)))
    monkeypatch.setattr(disk, "time", SimpleNamespace(perf_counter=clock))
    assert measure_read_rate(folder) == pytest.approx(rate)
    assert clock() < 1 and sum(moved["pwritev"][1:]) <= 2**28
    assert all(len(zlib.compress(sample)) >= len(sample) for sample in samples[1:])
    assert not list(tmp_path.iterdir()) and not open_in(tmp_path)


def test_free_space_is_known_before_the_folder_exists(folder, tmp_path):
    assert free_space(folder) == pytest.approx(psutil.disk_usage(str(tmp_path)).free, rel=0.1)
    assert not folder.exists()
