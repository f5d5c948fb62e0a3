import re

import pytest
import torch

from framework.cli import commands, doctor
from framework.cli.doctor import examine
from framework.errors import HeadraceError
from framework.store import disk, folders


def test_it_reports_each_topic_and_marks_what_would_hold_a_job_back(monkeypatch, tmp_path):
    assert any(line.startswith("ok  compiler") for line in examine())
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    lines = {line.split()[1]: line for line in examine()}
    assert list(lines) == ["software", "compiler", "cores", "memory", "disk", "swap.disk", "GPUs", "pinning", "link"]
    assert [topic for topic, line in lines.items() if line.startswith("!!")] == ["compiler", "GPUs"]
    assert "no-such-compiler, which was not found" in lines["compiler"]
    assert "headrace doctor --disk FOLDER" in lines["swap.disk"]


def run(*words):
    commands._run(commands._parser().parse_intermixed_args(words))


@pytest.fixture
def line_for(monkeypatch, tmp_path, capfd):
    """Gives the doctor's line about a folder."""
    if folders.memory_file_system(tmp_path):
        pytest.skip("needs a temporary folder on a disk")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    def line_for(folder):
        run("doctor", "--disk", str(folder))
        (line,) = [line for line in capfd.readouterr().out.splitlines() if line.split()[1] == "swap.disk"]
        return line

    return line_for


def test_it_measures_a_folder_without_making_it(line_for, tmp_path):
    found = rf"new does not exist yet. {tmp_path} has [\d.]+ .iB free, and reads [\d.]+ GB/s with(out)? direct I/O"
    assert re.search(found, line_for(tmp_path / "new"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("rate", "direct", "expected"),
    [
        (3e9, True, r"ok .* reads 3.00 GB/s with direct I/O$"),
        (2e8, True, r"!! .* reads 0.20 GB/s with direct I/O. That is slow"),
        (3e9, False, r"!! .* without direct I/O. .* ext4 or XFS"),
    ],
)
def test_it_marks_a_disk_that_would_hold_a_job_back(line_for, tmp_path, monkeypatch, rate, direct, expected):
    monkeypatch.setattr(doctor, "measure_read_rate", lambda folder: rate)
    monkeypatch.setattr(disk, "_switch_to_direct", lambda *args: direct)
    assert re.match(expected, line_for(tmp_path))


def test_it_says_why_a_folder_cannot_be_used(line_for, tmp_path):
    (tmp_path / "file").touch()
    assert re.match(r"!! .*file cannot be written to: Not a directory", line_for(tmp_path / "file"))


def test_only_the_doctor_takes_a_disk(tmp_path):
    with pytest.raises(HeadraceError, match=r"--disk is for `doctor`. Give swap.disk="):
        run("plan", "--disk", str(tmp_path))


@pytest.mark.gpu
def test_it_measures_a_gpu():
    report = "\n".join(examine())
    assert "ok  pinning" in report and torch.cuda.get_device_name() in report and "GB/s to it" in report
