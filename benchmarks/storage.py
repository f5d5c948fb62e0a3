"""Times LoRA over packed weights and over weights on disk, with random weights, beside what the plan predicts.

    python benchmarks/storage.py FOLDER [CASE ...] [key=value ...]

FOLDER is for `swap.disk`, and needs 60 GiB. The cases suit a machine with 128 GiB of RAM. Logs go to standard error.
"""

import argparse
import re

from launching import Failed, hardware
from systems import AUTO
from workload import Workload

# The preset, the rows in a step, and further overrides.
CASES = {
    "32b_bf16": ("qwen3_32b", 8, ""),
    "32b_nf4": ("qwen3_32b", 8, "model.quantize=nf4"),
    "32b_nf4_30gib": ("qwen3_32b", 8, "model.quantize=nf4 swap.host_memory=30GiB"),
    "120b_mxfp4": ("gpt_oss_120b", 32, "model.quantize=mxfp4"),
    "235b_disk": ("qwen3_235b_a22b", 32, "model.quantize=mxfp4 swap.disk={folder}"),
    # The saved inputs of this batch leave over a third of the weights no room. Without the disk, it runs in rounds.
    "32b_memory": ("qwen3_32b", 64, "train.micro_batch_size=2"),
    "32b_disk": ("qwen3_32b", 64, "train.micro_batch_size=2 swap.disk={folder}"),
}
_PATIENCE = 600  # seconds, since the start writes to the disk


def row(name: str, work: Workload) -> str:
    try:
        timing = AUTO.time(work)
    except Failed as error:
        return f"| {name} | {error} |"
    outcome = timing.outcome
    predicted = re.search(r"Predicted for full rows: .*?([\d,]+) tokens/s", outcome.log)
    on_disk = re.search(r"disk +([\d.]+ \w+) of frozen", outcome.log)
    cells = [
        *(name, f"{work.batch} x {work.length:,}", f"{timing.speed:,.0f}", predicted[1] if predicted else "none"),
        *(f"{timing.gpu_gib:.1f}", f"{outcome.peak_host_bytes / 2**30:.1f}", on_disk[1] if on_disk else "none"),
        f"{outcome.first_step_seconds:.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="on the disk to read from")
    parser.add_argument("words", nargs="*", help=f"overrides, and cases: by default {', '.join(CASES)}")
    parser.add_argument("--steps", type=int, default=2, help="that are timed, after one that is not")
    parser.add_argument("--length", type=int, default=2048, help="of a row")
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if "=" in word]
    names = [word for word in options.words if "=" not in word] or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"no case is called {unknown[0]}")
    print(hardware(), end="\n\n")
    print("| Case | Step | tokens/s | Predicted | GPU (GiB) | Host (GiB) | On disk | To the end of step 1 (s) |")
    print("|---|---|---:|---:|---:|---:|---:|---:|", flush=True)
    for name in names:
        model, batch, own = CASES[name]
        # A checkpoint would hold the random frozen weights too.
        words = [word.format(folder=options.folder) for word in f"lora.rank=16 checkpoint.keep=0 {own}".split()]
        work = Workload(
            model,
            batch,
            options.length,
            overrides=(*words, *overrides),
            warm_up=1,
            timed_steps=options.steps,
            patience=_PATIENCE,
        )
        print(row(name, work), flush=True)


if __name__ == "__main__":
    main()
