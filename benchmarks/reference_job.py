"""Times the reference job under each swap policy.

Qwen3-4B's shape with random weights and tokens, 16 sequences of 2,048 a step, bf16 over fp32 AdamW state, clipping
at 1, in 24 GiB of GPU memory and 60 GiB of host memory. Other words go to launch.py.
"""

import argparse
import tempfile
from pathlib import Path

import torch
from launching import hardware, launch, write_rows

WARM_UP, TIMED, BATCH, LENGTH, VOCABULARY = 2, 5, 16, 2048, 151936
JOB = [
    *("model=qwen3_4b", "model.init=random", f"data.seq_len={LENGTH}", f"train.batch_size={BATCH}"),
    *(f"train.steps={WARM_UP + TIMED}", "train.precision=bf16", "train.clip_norm=1"),
    *("swap.gpu_memory=24GiB", "swap.host_memory=60GiB"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policies", default="prefetch,on_demand")
    arguments, overrides = parser.parse_known_args()
    torch.manual_seed(0)
    tokens = torch.randint(VOCABULARY, ((WARM_UP + TIMED) * BATCH, LENGTH))
    table = [
        "| Policy | tokens/s | Step, fastest to slowest (s) | GPU reserved (GiB) | Host peak (GiB) |",
        "|---" * 5 + "|",
    ]
    for policy in arguments.policies.split(","):
        with tempfile.TemporaryDirectory() as scratch:
            rows = Path(scratch) / "rows.jsonl"
            write_rows(rows, tokens)
            outcome = launch(Path(scratch) / "run", [*JOB, f"data.train={rows}", f"swap={policy}", *overrides])
        timed = outcome.steps[WARM_UP:]
        seconds = [step["seconds"] for step in timed]
        speed = sum(step["tokens"] for step in timed) / sum(seconds)
        gpu, host = max(step["gpu_bytes"] for step in outcome.steps) / 2**30, outcome.peak_host_bytes / 2**30
        table.append(f"| {policy} | {speed:,.0f} | {min(seconds):.2f}-{max(seconds):.2f} | {gpu:.1f} | {host:.1f} |")
    print(hardware(), "", *table, sep="\n")


if __name__ == "__main__":
    main()
