"""Times packed chats against the reference job's full rows of random tokens, with the same model and budget.

python benchmarks/packing.py chats.json HuggingFaceTB/SmolLM2-135M-Instruct    # the data, and a tokenizer
"""

import argparse
import sys
from dataclasses import replace

from launching import hardware
from systems import Headrace
from workload import Workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("tokenizer")
    parser.add_argument("overrides", nargs="*", help="for every run")
    parser.add_argument("--steps", type=int, default=12, help="that are timed")
    parser.add_argument("--unpacked", action="store_true", help="also time the chats with one in a row")
    options = parser.parse_intermixed_args()
    work = replace(Workload(), timed_steps=options.steps, overrides=tuple(options.overrides))
    chats = (f"data.train={options.data}", f"model.tokenizer={options.tokenizer}", f"train.steps={work.steps + 1}")
    systems = [Headrace("Reference job"), Headrace("Chats, packed", (*chats, "data.pack=true"))]
    systems += [Headrace("Chats, one in a row", chats)] * options.unpacked
    print(f"{hardware()}\n\n| Rows | tokens/s | Of the reference | Targets | Graphs compiled after step 1 |")
    print("|---|---:|---:|---:|---:|")
    reference = 0.0
    for system in systems:
        steps = system.time(work).outcome.steps
        tokens, targets, seconds = (
            sum(step[key] for step in steps[work.warm_up :]) for key in ("tokens", "targets", "seconds")
        )
        speed, graphs = tokens / seconds, steps[-1]["graphs"] - steps[0]["graphs"]
        reference = reference or speed
        print(f"| {system.name} | {speed:,.0f} | {speed / reference:.0%} | {targets / tokens:.0%} | {graphs} |")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
