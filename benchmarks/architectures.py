"""Trains each of transformers' causal language models at toy size, and compares it with plain PyTorch.

    python benchmarks/architectures.py                 # all types; prints the lists of docs/models.md
    python benchmarks/architectures.py llama gpt2 -v   # some, with their logs
    python benchmarks/architectures.py --with pack     # or lora, or router

It fails if any type trains to another result, or ends in anything but a refusal.
"""

import argparse
import json
import multiprocessing
import multiprocessing.connection
import os
import resource
import sys
import tempfile
import textwrap
import traceback
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from plain import CLIP, EPS, LR, train_plainly
from toys import VOCABULARY, toy
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from framework.distributed.world import World
from framework.errors import HeadraceError, first_line
from framework.job.compose import compose
from framework.job.run import run
from framework.model.router import configured_coefficient
from framework.model.transforms.lora import first_factor

MATCH, REFUSED, UNTESTED, WRONG, FAILED = "match", "refused", "untested", "WRONG", "FAILED"
_STEPS, _ROWS, _LENGTH, _DOCUMENTS = 3, 5, 48, 3  # the last two of a packed row
_FIGURES, _UPDATE, _WORST_UPDATE = 2e-4, 2e-3, 5e-2  # relative errors
_SECONDS, _BYTES = 240, 6 << 30  # for each type


def ragged_rows() -> list[list[int]]:
    """Each few fill a packed row exactly, so that packing keeps their order."""
    rows = []
    for _ in range(_STEPS * _ROWS):
        lengths = torch.randint(4, _LENGTH // _DOCUMENTS + 4, (_DOCUMENTS - 1,)).tolist()
        rows += [torch.randint(3, VOCABULARY, (length,)).tolist() for length in (*lengths, _LENGTH - sum(lengths))]
    return rows


def with_adapters(model: Any, run: Path) -> Any:
    """peft's, starting from the values that Headrace's did."""
    config = peft.LoraConfig.from_pretrained(run / "adapter")
    config.inference_mode = False
    adapted = peft.get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            weight.data = first_factor(name, weight.shape, seed=0)
    return adapted


def try_out(kind: str, folder: Path, feature: str | None) -> tuple[str, str]:
    try:
        original = toy(kind)
        original.save_pretrained(folder / "base")
        rows, plain = ragged_rows(), type(original).from_pretrained(folder / "base")
        train_plainly(original, [rows[:2]], router_loss=False)
    except Exception as error:
        traceback.print_exc()
        return UNTESTED, first_line(error)
    start = {name: weight.detach().clone() for name, weight in plain.named_parameters()}
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in rows))
    words = (
        f"model.path={folder}/base data.train={folder}/rows.jsonl output_dir={folder}/run data.shuffle=false "
        f"train.steps={_STEPS} train.batch_size={_ROWS} train.micro_batch_size=2 train.clip_norm={CLIP} swap=prefetch "
        f"optimizer.lr={LR} optimizer.eps={EPS} optimizer.weight_decay=0 data.seq_len={_LENGTH}"
    ).split()
    words += {"pack": ["data.pack=true"], "lora": ["lora.rank=4"]}.get(feature or "", [])
    words += [f"model.router_loss={configured_coefficient(plain) or 1}"] if feature == "router" else []
    try:
        run(compose(words), World(torch.device("cpu")))
    except HeadraceError as error:
        traceback.print_exc()
        return REFUSED, str(error).split("as a chain of layers: ")[-1]
    lines = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    figures = [line[key] for line in lines for key in ("loss", "grad_norm")]
    size = _ROWS * (_DOCUMENTS if lines[0]["tokens"] == _ROWS * _LENGTH else 1)
    if feature == "pack" and size == _ROWS:
        return REFUSED, "packing is turned off"
    trained = with_adapters(plain, folder / "run") if feature == "lora" else plain
    wanted = train_plainly(trained, [rows[at * size :][:size] for at in range(_STEPS)], feature == "router")
    plain = trained.merge_and_unload() if feature == "lora" else plain
    off = max(abs((ours or 0) / theirs - 1) for ours, theirs in zip(figures, wanted, strict=True))
    plain.save_pretrained(folder / "plain")  # and back, since loading changes some models
    plain = type(original).from_pretrained(folder / "plain", config=original.config)
    exported, report = type(original).from_pretrained(folder / "run/model", output_loading_info=True)
    ours, theirs = dict(exported.named_parameters()), dict(plain.named_parameters())
    errors, moves = (torch.stack([(other[n] - theirs[n]).norm() for n in theirs]).detach() for other in (ours, start))
    update, worst = errors.norm() / moves.norm(), (errors / (moves + moves.max() / 1000)).max()
    fine = off < _FIGURES and update < _UPDATE and worst < _WORST_UPDATE and not report["missing_keys"]
    return MATCH if fine else WRONG, f"figures off by {off:.0e}, the update by {update:.0e}, at worst {worst:.0e}"


def _child(kind: str, options: argparse.Namespace, results: multiprocessing.connection.Connection) -> None:
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    if not options.verbose:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    with tempfile.TemporaryDirectory() as folder:
        try:
            results.send(try_out(kind, Path(folder), options.feature))
        except Exception as error:
            traceback.print_exc()
            results.send((FAILED, f"{type(error).__name__}: {first_line(error)}"))


def in_own_process(kind: str, options: argparse.Namespace) -> tuple[str, str]:
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_child, args=(kind, options, theirs))
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(_SECONDS) else (FAILED, f"no result in {_SECONDS} s")
    except EOFError:
        return FAILED, "its process died"
    finally:
        child.join(2)
        child.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--with", dest="feature", choices=["pack", "lora", "router"])
    parser.add_argument("--verbose", "-v", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for kind in options.kinds:
        verdict, groups[verdict][kind] = in_own_process(kind, options)
        print(f"{verdict:8} {kind}: {groups[verdict][kind]}", file=sys.stderr, flush=True)
    for verdict, kinds in groups.items():
        print(f"\n## {verdict.capitalize()}: {len(kinds)}\n")
        if verdict in (MATCH, UNTESTED):
            print(textwrap.fill(", ".join(kinds), 120, break_on_hyphens=False))
        else:
            print("| Type | Why |\n|---|---|", *(f"| {kind} | {why} |" for kind, why in kinds.items()), sep="\n")
    return int(WRONG in groups or FAILED in groups)


if __name__ == "__main__":
    sys.exit(main())
