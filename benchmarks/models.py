"""Times the recipes of examples/models with random weights, each from empty caches, beside peft and Unsloth.

    python benchmarks/models.py [RECIPE ...] [key=value ...]
    python benchmarks/models.py qwen3_5_9b --chats chats.json HuggingFaceTB/SmolLM2-135M-Instruct

The peers have the whole GPU, the same adapters and gradient checkpointing. Logs go to standard error.
"""

import argparse
import os
import tempfile
from dataclasses import replace
from importlib.metadata import PackageNotFoundError

import yaml
from launching import LAUNCH, Failed, hardware
from systems import PEFT, UNSLOTH, Headrace, Peer
from workload import CACHES, Workload

RECIPES = LAUNCH.parent / "examples" / "models"


def as_workload(name: str, overrides: list[str], timed_steps: int) -> Workload:
    """Gives the recipe's job on full rows of random tokens."""
    recipe = yaml.safe_load((RECIPES / f"{name}.yaml").read_text())
    sections = {section: recipe.get(section, {}) for section in ("lora", "optimizer", "train", "swap")}
    words = [f"{section}.{key}={value}" for section, keys in sections.items() for key, value in keys.items()]
    return Workload(
        recipe["model"],
        sections["train"]["batch_size"],
        overrides=(*(word.replace("=None", "=null") for word in words), *overrides),
        timed_steps=timed_steps,
        lora_rank=sections["lora"].get("rank"),
        lora_experts=sections["lora"].get("experts", False),
    )


def row(name: str, system: Headrace | Peer, work: Workload) -> str:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update({cache: f"{folder}/{cache}" for cache in (*CACHES, "UNSLOTH_COMPILE_LOCATION")})
        try:
            timing = system.time(work)
        except (Failed, PackageNotFoundError) as error:
            return f"| {name} | {system.name} | {error} |"
    outcome = timing.outcome
    tokens = sum(step.get("tokens", work.batch * work.length) for step in outcome.steps[timing.work.warm_up :])
    memory = f"{timing.gpu_gib:.1f} | {outcome.peak_host_bytes / 2**30:.1f}"
    speed = tokens / sum(timing.seconds)
    return f"| {name} | {timing.name} | {speed:,.0f} | {memory} | {outcome.first_step_seconds:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="recipes, by default all, and overrides for Headrace")
    parser.add_argument("--chats", nargs=2, metavar=("DATA", "TOKENIZER"), help="also time these chats, packed")
    parser.add_argument("--systems", nargs="+", choices=["headrace", "chats", "peft", "unsloth"], help="default: all")
    parser.add_argument("--steps", type=int, default=4, help="that are timed")
    options = parser.parse_intermixed_args()
    overrides = [word for word in options.words if "=" in word]
    names = [word for word in options.words if "=" not in word] or sorted(path.stem for path in RECIPES.glob("*.yaml"))
    print(f"{hardware()}\n\n| Recipe | System | tokens/s | GPU (GiB) | Host (GiB) | To the end of step 1 (s) |")
    print("|---|---|---:|---:|---:|---:|", flush=True)
    for name in names:
        work = as_workload(name, overrides, options.steps)
        runs: dict[str, tuple[Headrace | Peer, Workload]] = {"headrace": (Headrace("Headrace"), work)}
        if options.chats:
            data, tokenizer = options.chats
            chats = f"data.train={data} model.tokenizer={tokenizer} data.pack=true train.steps={work.steps + 1}"
            runs["chats"] = Headrace("Headrace, packed chats", tuple(chats.split())), work
        if work.lora_rank:  # no GPU holds the state of full fine-tuning
            whole_gpu = replace(work, gpu_gib=None, warm_up=1)
            runs |= {"peft": (PEFT, whole_gpu), "unsloth": (UNSLOTH, whole_gpu)}
        for system in filter(runs.__contains__, options.systems or runs):
            print(row(name, *runs[system]), flush=True)


if __name__ == "__main__":
    main()
