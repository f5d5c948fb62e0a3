"""Trains each of transformers' causal language models at toy size, and compares it with plain PyTorch.

    python benchmarks/architectures.py                 # all types; prints the lists of docs/models.md
    python benchmarks/architectures.py llama gpt2 -v   # some, with their logs
    python benchmarks/architectures.py --with pack     # or lora, or router
    python benchmarks/architectures.py --popular --gpu --jobs 8    # in bf16 and compiled, as a GPU's defaults are

It fails if any type trains to another result, or ends in anything but a refusal. In bf16, a type may be twice as far
from the fp32 result as plain PyTorch in bf16 is.
"""

import argparse
import functools
import json
import logging
import logging.handlers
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
from concurrent.futures import ThreadPoolExecutor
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
_BF16_FIGURES, _BF16_UPDATE = 1e-2, 2e-2  # beyond twice plain PyTorch's own errors, which may be small by chance
_SECONDS, _BYTES = 240, 6 << 30  # for each type
POPULAR = (
    "llama llama4_text mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next qwen3_5_text qwen3_5_moe_text gemma2 "
    "gemma3_text gemma4_text gpt_oss gpt2 gpt_neox phi3 deepseek_v3 glm4_moe granite granitemoehybrid nemotron_h lfm2 "
    "cohere2 olmo2 smollm3 opt falcon mamba"
)

Result = tuple[list[float], Any]  # the figures, and the trained model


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


def try_out(kind: str, folder: Path, options: argparse.Namespace) -> tuple[str, str]:
    feature, bf16 = options.feature, options.gpu or options.bf16
    try:
        original = toy(kind)
        for weight in original.parameters() if bf16 else ():
            weight.data = weight.data.bfloat16().float()  # as frozen weights will be stored
        original.save_pretrained(folder / "base")
        rows, plain = ragged_rows(), type(original).from_pretrained(folder / "base")
        train_plainly(original, [rows[:2]], router_loss=False)
    except Exception as error:
        traceback.print_exc()
        return UNTESTED, first_line(error)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in rows))
    words = (
        f"model.path={folder}/base data.train={folder}/rows.jsonl output_dir={folder}/run data.shuffle=false "
        f"train.steps={_STEPS} train.batch_size={_ROWS} train.micro_batch_size=2 train.clip_norm={CLIP} "
        f"optimizer.lr={LR} optimizer.eps={EPS} optimizer.weight_decay=0 data.seq_len={_LENGTH}"
    ).split()
    words += [] if options.gpu else ["swap=prefetch", f"train.precision={'bf16' if bf16 else 'fp32'}"]
    words += {"pack": ["data.pack=true"], "lora": ["lora.rank=4"]}.get(feature or "", [])
    words += [f"model.router_loss={configured_coefficient(plain) or 1}"] if feature == "router" else []
    try:
        run(compose(words), World(torch.device("cuda:0" if options.gpu else "cpu")))
    except HeadraceError as error:
        traceback.print_exc()
        return REFUSED, str(error).split("as a chain of layers: ")[-1]
    lines = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    figures = [line[key] for line in lines for key in ("loss", "grad_norm")]
    size = _ROWS * (_DOCUMENTS if lines[0]["tokens"] == _ROWS * _LENGTH else 1)
    if feature == "pack" and size == _ROWS:
        return REFUSED, "packing is turned off"
    steps = [rows[at * size :][:size] for at in range(_STEPS)]
    load = functools.partial(type(original).from_pretrained, dtype=torch.float32)

    def plain_result(bf16: bool) -> Result:
        model = load(folder / "base")
        model = with_adapters(model, folder / "run") if feature == "lora" else model
        figures = train_plainly(model, steps, feature == "router", bf16)
        model = model.merge_and_unload() if feature == "lora" else model
        model.to(torch.bfloat16 if bf16 else torch.float32).save_pretrained(saved := folder / f"plain-{bf16}")
        return figures, load(saved, config=original.config)  # and back, since loading changes some models

    wanted = plain_result(bf16=False)
    exported, report = load(folder / "run/model", output_loading_info=True)
    off, update, worst = errors_of((figures, exported), wanted, start=plain)
    fine = off < _FIGURES and update < _UPDATE and worst < _WORST_UPDATE
    detail = f"figures off by {off:.0e}, the update by {update:.0e}, at worst {worst:.0e}"
    if bf16:
        usual_off, usual_update, _ = errors_of(plain_result(bf16=True), wanted, start=plain)
        fine = off < 2 * usual_off + _BF16_FIGURES and update < 2 * usual_update + _BF16_UPDATE
        detail += f"; in plain bf16, by {usual_off:.0e} and {usual_update:.0e}"
    return MATCH if fine and not report["missing_keys"] else WRONG, detail


def errors_of(found: Result, wanted: Result, start: Any) -> tuple[float, float, float]:
    """Gives the worst figure's relative error, and the weights' as a share of their update: in all, and at worst."""
    off = max(abs((ours or 0) / theirs - 1) for ours, theirs in zip(found[0], wanted[0], strict=True))
    theirs = dict(wanted[1].named_parameters())
    errors, moves = (
        torch.stack([(model.get_parameter(name) - weight).norm() for name, weight in theirs.items()]).detach()
        for model in (found[1], start)
    )
    return off, float(errors.norm() / moves.norm()), float((errors / (moves + moves.max() / 1000)).max())


def _child(kind: str, options: argparse.Namespace, results: multiprocessing.connection.Connection) -> None:
    torch.set_num_threads(1)
    if not options.gpu:  # CUDA reserves far more address space than it uses
        resource.setrlimit(resource.RLIMIT_DATA, (_BYTES, _BYTES))
    if not options.verbose:
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    logged = logging.handlers.BufferingHandler(capacity=1000)
    logging.basicConfig(handlers=[logged, logging.StreamHandler()])
    with tempfile.TemporaryDirectory() as folder:
        try:
            verdict, detail = try_out(kind, Path(folder), options)
            slower = [text for record in logged.buffer if "slower" in (text := record.getMessage())]
            results.send((verdict, "; ".join([detail, *slower]) if verdict == MATCH else detail))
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
    parser.add_argument("--popular", action="store_true", help="30 much used families, in place of the kinds")
    parser.add_argument("--gpu", action="store_true", help="with the defaults of a GPU")
    parser.add_argument("--bf16", action="store_true", help="on the CPU")
    parser.add_argument("--jobs", type=int, default=1, help="how many types are tried at once")
    parser.add_argument("--verbose", "-v", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    tried = POPULAR.split() if options.popular else options.kinds
    with ThreadPoolExecutor(options.jobs) as pool:
        results = pool.map(lambda kind: in_own_process(kind, options), tried)
        for kind, (verdict, detail) in zip(tried, results, strict=True):
            groups[verdict][kind] = detail
            print(f"{verdict:8} {kind}: {detail}", file=sys.stderr, flush=True)
    for verdict, kinds in groups.items():
        print(f"\n## {verdict.capitalize()}: {len(kinds)}\n")
        if verdict in (MATCH, UNTESTED):
            print(textwrap.fill(", ".join(kinds), 120, break_on_hyphens=False))
        else:
            print("| Type | Why |\n|---|---|", *(f"| {kind} | {why} |" for kind, why in kinds.items()), sep="\n")
    return int(WRONG in groups or FAILED in groups)


if __name__ == "__main__":
    sys.exit(main())
