"""Trains a small Qwen3 on the bytes of a text file with each form of state, and in FP8, and compares held-out losses.

    python benchmarks/smaller_state.py TEXT [key=value ...]

The runs share their first weights and batches. Another seed shows how far chance alone moves a run.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from launching import LAUNCH, hardware
from loss_curve import SHAPE

FORMS = {
    "fp32 state": "",
    "8-bit moments": "optimizer.moments=8bit",
    "Stochastic weights": "optimizer.weights=stochastic",
    "Both": "optimizer.moments=8bit optimizer.weights=stochastic",
    "fp32 state, FP8 matmuls": "train.precision=fp8",
    "fp32 state, another seed": "train.seed=1",
}
JOB = (
    "data.seq_len=256 data.eval_fraction=0.1 train.steps=1000 train.batch_size=8 train.micro_batch_size=8 "
    "train.precision=bf16 train.compile=false optimizer.lr=3e-4 lr_schedule=cosine lr_schedule.warmup_steps=50 "
    "swap=resident swap.gpu_memory=4GiB checkpoint.keep=0"
)


def main(text: str, *overrides: str) -> None:
    shape = [
        f"model.shape.{key}={value}" for key, value in (SHAPE | {"model_type": "qwen3", "vocab_size": 257}).items()
    ]
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, str(LAUNCH), *shape, f"data.train={text}", *JOB.split(), *overrides]
        runs = [
            subprocess.Popen([*command, *words.split(), f"output_dir={scratch}/{at}"], stdout=sys.stderr)
            for at, words in enumerate(FORMS.values())
        ]
        if any([run.wait() for run in runs]):  # noqa: C419
            sys.exit("A run failed")
        lines = [Path(scratch, str(at), "metrics.jsonl").read_text().splitlines()[-1] for at in range(len(runs))]
    losses = [json.loads(line)["eval_loss"] for line in lines]
    print(f"{hardware()}\n\n| State | Held-out loss | Off fp32 state |\n|---|---:|---:|")
    for name, loss in zip(FORMS, losses, strict=True):
        print(f"| {name} | {loss:.4f} | {loss / losses[0] - 1:+.2%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
