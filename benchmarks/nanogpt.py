"""nanoGPT's small CPU run of a character-level GPT-2, streamed on two ranks. It reports a held-out loss of 1.88.

python benchmarks/nanogpt.py tinyshakespeare.txt [OVERRIDE ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from launching import LAUNCH, free_port, hardware, write_rows

_CONTEXT, _BATCH, _STEPS = 64, 12, 2000
_ROW = _CONTEXT + 1  # the last character of a row is only a target
_JOB = (
    "model.init=random swap=prefetch device=cpu data.shuffle=false "
    f"train.steps={_STEPS} train.batch_size={_BATCH} train.clip_norm=1 "
    "optimizer.lr=1e-3 optimizer.betas=[0.9,0.99] optimizer.weight_decay=0.1 "
    "lr_schedule=cosine lr_schedule.warmup_steps=100 lr_schedule.final_ratio=0.1"
)


def write_inputs(text: str, folder: Path) -> list[str]:
    """Training rows start at random places in the first nine tenths. The held-out rows tile the rest."""
    alphabet = {character: at for at, character in enumerate(sorted(set(text)))}
    ids, cut = torch.tensor([alphabet[character] for character in text]), len(text) * 9 // 10
    windows = ids[:cut].unfold(0, _ROW, 1)
    starts = torch.randint(len(windows), (_STEPS * _BATCH,), generator=torch.Generator().manual_seed(0))
    write_rows(folder / "train.jsonl", windows[starts])
    write_rows(folder / "eval.jsonl", ids[cut:].unfold(0, _ROW, _CONTEXT))
    shape = {"vocab_size": len(alphabet), "n_positions": _ROW, "n_layer": 4, "n_head": 4, "n_embd": 128}
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    transformers.GPT2Config(**shape, **no_dropout, bos_token_id=None, eos_token_id=None).save_pretrained(folder / "gpt")
    return [
        f"model.path={folder / 'gpt'}",
        f"data.train={folder / 'train.jsonl'}",
        f"data.eval={folder / 'eval.jsonl'}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    if not arguments.text.is_file():
        parser.error(f"there is no file {arguments.text}")
    torchrun = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node 2"
    with tempfile.TemporaryDirectory() as scratch:
        run, inputs = Path(scratch) / "run", write_inputs(arguments.text.read_text("utf-8"), Path(scratch))
        words, start = [*inputs, *_JOB.split(), *arguments.overrides, f"output_dir={run}"], time.perf_counter()
        subprocess.run([sys.executable, *torchrun.split(), LAUNCH, *words], check=True)
        last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    seconds = time.perf_counter() - start
    print(f"Held-out loss {last['eval_loss']:.4f} after {last['step']:,} steps, in {seconds:.0f} s ({hardware()})")


if __name__ == "__main__":
    main()
