"""How peak memory and the time of a step grow with a model's depth, on the CPU, over whole runs with a checkpoint."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from launching import LAUNCH, hardware

WIDTH, INNER = 1024, 2048
BLOCK = 4 * WIDTH**2 + 3 * WIDTH * INNER + 2 * WIDTH  # parameters


def measure(blocks: int) -> tuple[int, float]:
    with tempfile.TemporaryDirectory() as scratch:
        job = (
            f"model=tiny model.shape.hidden_size={WIDTH} model.shape.intermediate_size={INNER} "
            f"model.shape.num_hidden_layers={blocks} data.train=builtin:pydoc train.batch_size=1 train.steps=6 "
            f"train.precision=bf16 data.seq_len=8 device=cpu swap=prefetch output_dir={scratch}"
        )
        process = subprocess.Popen([sys.executable, LAUNCH, *job.split()], stdout=sys.stderr)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        steps = map(json.loads, Path(scratch, "metrics.jsonl").read_text().splitlines()[1:])
        return usage.ru_maxrss * 1024, statistics.median(step["seconds"] for step in steps)


def main() -> None:
    results = {blocks: measure(blocks) for blocks in (4, 16, 40)}
    print(f"{hardware()}\n\n| Blocks | Peak (GiB) | Bytes for each added parameter | Step (s) | For each block (ms) |")
    print("|---:|---:|---:|---:|---:|")
    for blocks, (peak, seconds) in results.items():
        added = f"{(peak - results[4][0]) / (blocks - 4) / BLOCK:.2f}" if blocks > 4 else ""
        print(f"| {blocks} | {peak / 2**30:.2f} | {added} | {seconds:.2f} | {seconds / blocks * 1000:.0f} |")


if __name__ == "__main__":
    main()
