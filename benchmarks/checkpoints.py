"""Times saving and resuming against the disk's own rate, and compares the resumed loss with the unbroken run's.

python benchmarks/checkpoints.py [FOLDER] [key=value ...]    # the folder's disk needs 45 GB
"""

import mmap
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from launching import Outcome, hardware, launch, write_rows
from workload import Workload

_SAVED, _LAST = 4, 7
_BLOCK, _BLOCKS = 16 << 20, 192


def disk_rate(path: Path, writing: bool, threads: int) -> float:
    """Of direct access to one file, in GB/s."""
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    os.ftruncate(file, _BLOCK * _BLOCKS)
    noise = os.urandom(_BLOCK)

    def move(first: int) -> None:
        buffer = mmap.mmap(-1, _BLOCK)
        buffer.write(noise)
        for block in range(first, _BLOCKS, threads):
            (os.pwritev if writing else os.preadv)(file, [buffer], block * _BLOCK)

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(move, range(threads)))
    os.fsync(file)
    os.close(file)
    return _BLOCK * _BLOCKS / (time.perf_counter() - start) / 1e9


def row(name: str, outcome: Outcome, disk: float, steady: int) -> str:
    found = re.search(rf"^{name}.*\((.*) in .* s, (.*) GB/s\)", outcome.log, re.MULTILINE)
    assert found, outcome.log
    memory = f"{steady / 2**30:.2f} | {outcome.peak_host_bytes / steady - 1:+.1%}"
    return f"| {name} | {found[1]} | {found[2]} | {disk:.2f} | {float(found[2]) / disk:.0%} | {memory} |"


def main(words: list[str]) -> None:
    work = Workload(model="qwen3_1_7b", batch=8)
    with tempfile.TemporaryDirectory(dir=words.pop(0) if words and "=" not in words[0] else ".") as scratch:
        folder = Path(scratch).absolute()
        write, read = (max(disk_rate(folder / "probe", mode, n) for n in (1, 8)) for mode in (True, False))
        (folder / "probe").unlink()
        write_rows(folder / "rows.jsonl", work.tokens()[0])  # one batch, so that the loss falls
        job = (
            f"model={work.model} model.init=random data.train={folder}/rows.jsonl train.batch_size={work.batch} "
            f"swap.gpu_memory={work.gpu_gib}GiB optimizer.lr=1e-4 train.steps={_LAST + 1} checkpoint.every={_SAVED} "
            "checkpoint.keep=1"
        ).split()
        unbroken = launch(folder, [*job, *words], _LAST)
        (folder / "run/metrics.jsonl").unlink()
        resumed = launch(folder, [*job, *words], _LAST - _SAVED)
    print(f"{hardware()}\n\n| | Size | GB/s | Disk, GB/s | Share | Host GiB in a step | Peak of the launch |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    print(row("Saved", unbroken, write, unbroken.steps[_SAVED - 1]["host_bytes"]))
    print(row("Resumed", resumed, read, resumed.steps[-1]["host_bytes"]))
    for name, outcome in (("Unbroken", unbroken), ("Resumed", resumed)):
        print(f"\n{name}:", ", ".join(f"step {step['step']} {step['loss']:.5f}" for step in outcome.steps))


if __name__ == "__main__":
    main(sys.argv[1:])
