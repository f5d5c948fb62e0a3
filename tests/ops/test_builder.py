import ctypes
import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from framework.ops import builder
from tests.support.launching import ROOT, base_job, run_launch

BUILD = "import sys, pathlib; from framework.ops import builder; print(builder.build(pathlib.Path(sys.argv[1])))"


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A library that builds at once, with a compiler that notes each link, and stalls there while told to."""
    (tmp_path / "csrc").mkdir()
    (tmp_path / "csrc/answer.cpp").write_text('extern "C" int answer() { return 42; }\n')
    (tmp_path / "cxx").write_text(
        f'if [ "$1" = -shared ]; then echo link >> {tmp_path}/links\n'
        f"while [ -e {tmp_path}/stall ]; do sleep 0.1; done; fi\n"
        'exec c++ "$@"\n'
    )
    monkeypatch.setenv("CXX", f"sh {tmp_path}/cxx")
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "csrc"


def links(sources):
    log = sources.parent / "links"
    return len(log.read_text().split()) if log.exists() else 0


def start_build(sources):
    command = [sys.executable, "-c", BUILD, sources]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True)


def until_linking(sources, process):
    while not links(sources):
        assert process.poll() is None
        time.sleep(0.05)


@pytest.mark.slow
def test_four_processes_on_an_empty_cache_compile_once(sources):
    stall = sources.parent / "stall"
    stall.touch()
    processes = [start_build(sources) for _ in range(4)]
    until_linking(sources, processes[0])
    time.sleep(3)  # for the others to reach the lock
    stall.unlink()
    (library,) = {process.communicate()[0].strip() for process in processes}
    assert ctypes.CDLL(library).answer() == 42
    assert links(sources) == 1


def test_a_build_that_was_killed_is_done_again(sources):
    stall = sources.parent / "stall"
    stall.touch()
    with start_build(sources) as process:
        until_linking(sources, process)
        os.killpg(process.pid, signal.SIGKILL)
    stall.unlink()
    library = builder.build(sources)
    assert ctypes.CDLL(library).answer() == 42
    assert not list(library.parent.glob("build-*"))


def test_a_truncated_library_is_rebuilt(sources):
    library = builder.build(sources)
    library.write_bytes(library.read_bytes()[:1000])
    assert ctypes.CDLL(builder.build(sources)).answer() == 42
    assert links(sources) == 2


def test_only_a_changed_torch_or_source_causes_a_rebuild(sources, monkeypatch):
    assert builder.build(sources) == builder.build(sources)
    assert links(sources) == 1
    monkeypatch.setattr(torch, "__version__", "9.9.9")
    builder.build(sources)
    assert links(sources) == 2
    (sources / "answer.cpp").write_text('extern "C" int answer() { return 43; }\n')
    assert ctypes.CDLL(builder.build(sources)).answer() == 43


def test_a_failed_build_gives_the_compilers_error(sources):
    (sources / "answer.cpp").write_text("int answer() { return nonsense; }\n")
    with pytest.raises(builder.BuildError, match="nonsense"):
        builder.build(sources)


def test_with_no_compiler_a_job_warns_once_and_still_matches(tmp_path):
    words, check = base_job(tmp_path)
    result = run_launch(words, tmp_path, CXX="no-such-compiler", HEADRACE_CACHE=str(tmp_path / "cache"))
    assert result.stderr.count("no-such-compiler") == 1
    assert "AdamW (python)" in result.stderr
    check(tmp_path / "run")
