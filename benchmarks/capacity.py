"""Runs the recipes of examples/capacity with random weights, on one batch of random tokens over and over.

python benchmarks/capacity.py [RECIPE ...] [key=value ...] [--export]

With --export the run goes on to write its model, and the host's peak includes that.
"""

import sys
import tempfile
from pathlib import Path

import torch
import yaml
from launching import LAUNCH, Failed, hardware, launch, write_rows

RECIPES = LAUNCH.parent / "examples" / "capacity"
_STEPS = 3  # of which the first has no update to apply, and is not timed


def row(name: str, overrides: list[str], export: bool) -> str:
    recipe = yaml.safe_load((RECIPES / f"{name}.yaml").read_text())
    shape = recipe.get("train", {}).get("batch_size", 16), recipe.get("data", {}).get("seq_len", 2048)
    with tempfile.TemporaryDirectory() as scratch:
        write_rows(rows := Path(scratch) / "rows.jsonl", torch.randint(100_000, shape, generator=torch.manual_seed(0)))
        job = f"--config-name {RECIPES / name} model.init=random data.train={rows} train.steps={_STEPS + (not export)}"
        try:
            outcome = launch(Path(scratch), [*job.split(), "checkpoint.keep=0", *overrides], _STEPS, whole=export)
        except Failed as error:
            return f"| {name} | {error} |"
    timed = outcome.steps[1:]
    tokens, seconds = (sum(step[key] for step in timed) for key in ("tokens", "seconds"))
    tflops = sum(step["tflops"] * step["seconds"] for step in timed) / seconds
    memory = f"{max(step['gpu_bytes'] for step in timed) / 2**30:.1f} | {outcome.peak_host_bytes / 2**30:.1f}"
    losses = ", ".join(f"{step['loss']:.2f}" for step in outcome.steps)
    return f"| {name} | {shape[0]} x {shape[1]:,} | {memory} | {tokens / seconds:,.0f} | {tflops:.0f} | {losses} |"


def main(words: list[str]) -> None:
    named = [word for word in words if "=" not in word and word != "--export"]
    names = named or sorted(path.stem for path in RECIPES.glob("*.yaml"))
    print(f"{hardware()}\n\n| Recipe | Step | GPU (GiB) | Host (GiB) | tokens/s | TFLOP/s | Losses |")
    print("|---|---|---:|---:|---:|---:|---|")
    for name in names:
        print(row(name, [word for word in words if "=" in word], "--export" in words), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
