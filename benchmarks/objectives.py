"""Times DPO beside supervised fine-tuning on the same tokens, in full and with LoRA, with Qwen3-8B's shape.

    python benchmarks/objectives.py [full] [lora] [key=value ...]

In full, the reference pass comes before the steps, and so is not in their speed. With LoRA it is in each step.
"""

import argparse
from dataclasses import replace

from launching import Failed, hardware
from systems import AUTO
from workload import Workload

CASES = {"full": (), "lora": ("lora.rank=16",)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="cases, by default both, and overrides")
    parser.add_argument("--model", default="qwen3_8b")
    parser.add_argument("--batch", type=int, default=32, help="sequences in a step")
    parser.add_argument("--length", type=int, default=2048)
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if "=" in word]
    print(f"{hardware()}\n\n| Case | SFT, tokens/s | DPO | Share | SFT, host GiB | DPO | Share |")
    print("|---|---:|---:|---:|---:|---:|---:|", flush=True)
    for name in [word for word in options.words if "=" not in word] or CASES:
        own = (*CASES[name], "checkpoint.keep=0", *overrides)
        work = Workload(options.model, options.batch, options.length, overrides=own, warm_up=1, timed_steps=2)
        try:
            sft, dpo = AUTO.time(work), AUTO.time(replace(work, pairs=True))
        except Failed as error:
            print(f"| {name} | {error} |", flush=True)
            continue
        plain, paired = (timing.outcome.peak_host_bytes / 2**30 for timing in (sft, dpo))
        speeds = f"{sft.speed:,.0f} | {dpo.speed:,.0f} | {dpo.speed / sft.speed:.0%}"
        print(f"| {name} | {speeds} | {plain:.1f} | {paired:.1f} | {paired / plain:.0%} |", flush=True)


if __name__ == "__main__":
    main()
