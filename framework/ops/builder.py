"""Compiles `csrc/` into a shared library, and caches it.

It calls the compiler itself. torch.utils.cpp_extension needs ninja on the PATH, and a build that is killed leaves its
lock file behind, for which every later launch waits for ever.
"""

import contextlib
import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from filelock import FileLock

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "csrc"
# Contraction is off so that every instruction set rounds alike.
_FLAGS = ["-O3", "-std=c++20", "-fPIC", "-ffp-contract=off", "-fno-math-errno"]


class BuildError(Exception):
    """The library cannot be built. The message gives the cause."""

    pass


def cache_folder() -> Path:
    """Gives the folder for all that Headrace caches: HEADRACE_CACHE, or `headrace` in the user's cache."""
    if chosen := os.environ.get("HEADRACE_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "headrace"


def build(sources: Path = SOURCES) -> Path:
    """Returns the path of the library, and first compiles it if the cache has none that is whole and current."""
    folder = cache_folder() / f"ops-{_fingerprint(sources)}"
    try:
        if library := _intact(folder):
            return library
        folder.mkdir(parents=True, exist_ok=True)
        # The OS drops this lock with its holder, so a killed build blocks nobody.
        with FileLock(folder / "lock"):
            return _intact(folder) or _compile(sources, folder)
    except OSError as error:
        raise BuildError(f"cannot use {folder}: {error}; HEADRACE_CACHE names another folder") from error


def _fingerprint(sources: Path) -> str:
    """Hashes all that the library depends on: torch, the machine, the flags and the sources."""
    facts = (torch.__version__, torch.version.git_version, torch.backends.cpu.get_cpu_capability())
    digest = hashlib.sha256(repr((facts, platform.machine(), platform.libc_ver(), _FLAGS)).encode())
    for source in sorted(sources.iterdir()):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _checksum(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()[:16]


def _intact(folder: Path) -> Path | None:
    """Finds an undamaged library. Each is named by its checksum, since loading a truncated one kills the process."""
    for library in folder.glob("*.so"):
        with contextlib.suppress(FileNotFoundError):
            if _checksum(library) == library.stem:
                return library
    return None


def _compile(sources: Path, folder: Path) -> Path:
    compiler = _compiler()
    log.info("Compiling the C++ ops into %s", folder)
    for leftover in folder.glob("build-*"):
        shutil.rmtree(leftover, ignore_errors=True)
    root = Path(torch.__file__).parent
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    with tempfile.TemporaryDirectory(prefix="build-", dir=folder) as scratch:

        def compile_one(source: Path) -> str:
            target = f"{scratch}/{source.stem}.o"
            _run([*compiler, *_FLAGS, abi, "-isystem", str(root / "include"), "-c", str(source), "-o", target])
            return target

        with ThreadPoolExecutor() as pool:
            objects = list(pool.map(compile_one, sorted(sources.glob("*.cpp"))))
        built = Path(scratch) / "ops.so"
        libraries = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ldl", "-pthread"]
        _run([*compiler, "-shared", *objects, *libraries, "-o", str(built)])
        return built.replace(folder / f"{_checksum(built)}.so")


def _compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"CXX names {chosen[0]}, which was not found" if chosen else "no C++ compiler was found")


def _run(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        cause = errors[0] if errors else f"exit status {result.returncode}"
        raise BuildError(f"{command[0]} failed: {cause}")
