"""Trains a small Qwen3 on the bytes of a text file, with launch.py in bf16 and with plain PyTorch, and compares losses.

All runs start from the same weights and take the same batches. Plain fp32 shows what rounding alone does to a curve.
With --fp16 it compares fp16 with bf16 instead, and forces an overflow half-way through one more run.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from launching import follow, hardware, launch, write_rows

BATCH, LENGTH, LR, WARM_UP = 16, 512, 3e-4, 20
SHAPE = {
    "vocab_size": 256,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "tie_word_embeddings": True,
}


def train_plainly(base: Path, rows: torch.Tensor, autocast: bool) -> torch.Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).to(device).train()
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim >= 2], "weight_decay": 0.01},
        {"params": [weight for weight in model.parameters() if weight.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=LR, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min((done + 1) / WARM_UP, 1))
    losses = []
    for batch in rows.to(device).split(BATCH):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def compare_fp16(scratch: Path, job: list[str], steps: int) -> None:
    """Prints how far fp16's losses are from bf16's. A step that overflows is skipped, so its batch is not learned."""
    half, forced = [*job, "train.precision=fp16"], scratch / "forced"
    overflowing = [Path(__file__).with_name("overflowing.py"), str(steps // 2), f"output_dir={forced}", *half]
    runs = {
        "bf16": launch(scratch / "bf16", job, steps).steps,
        "fp16": launch(scratch / "fp16", half, steps).steps,
        f"fp16, overflowed at step {steps // 2}": follow(overflowing, forced / "metrics.jsonl", steps).steps,
    }
    columns = "Run | Last loss | Off bf16, mean | At the worst step | At the last | Steps skipped | Last scale"
    print(hardware(), "", f"| {columns} |", "|---" * 7 + "|", sep="\n")
    curves = {name: torch.tensor([line["loss"] for line in lines]) for name, lines in runs.items()}
    for name, lines in runs.items():
        off, skipped = (curves[name] / curves["bf16"] - 1).abs(), sum(line["skipped"] for line in lines)
        distances = f"{off.mean():.2%} | {off.max():.2%} | {off[-1]:.2%}"
        print(f"| {name} | {curves[name][-1]:.4f} | {distances} | {skipped} | {lines[-1].get('loss_scale', 1):,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--fp16", action="store_true")
    arguments, overrides = parser.parse_known_args()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    windows = torch.tensor(list(arguments.text.read_bytes())).unfold(0, LENGTH, 1)
    rows = windows[torch.randint(len(windows), (arguments.steps * BATCH,))]
    with tempfile.TemporaryDirectory() as scratch:
        base, data = Path(scratch) / "base", Path(scratch) / "rows.jsonl"
        transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SHAPE)).save_pretrained(base)
        write_rows(data, rows)
        job = [
            *(f"model.path={base}", f"data.train={data}", "data.shuffle=false", "train.precision=bf16"),
            *(f"train.batch_size={BATCH}", "train.micro_batch_size=4", f"lr_schedule.warmup_steps={WARM_UP}"),
            *(f"optimizer.lr={LR}", "optimizer.betas=[0.9,0.95]"),
        ]
        if arguments.fp16:
            compare_fp16(Path(scratch), job + overrides, arguments.steps)
            return
        ours = torch.tensor([step["loss"] for step in launch(Path(scratch), job + overrides, arguments.steps).steps])
        autocast, exact = train_plainly(base, rows, autocast=True), train_plainly(base, rows, autocast=False)
    print(hardware(), "", "| Run | First loss | Last loss | Off autocast, mean | At the worst step |", sep="\n")
    print("|---" * 5 + "|")
    for name, losses in (("PyTorch, autocast", autocast), ("Headrace, bf16", ours), ("PyTorch, fp32", exact)):
        off = (losses / autocast - 1).abs()
        print(f"| {name} | {losses[0]:.4f} | {losses[-1]:.4f} | {off.mean():.2%} | {off.max():.2%} |")


if __name__ == "__main__":
    main()
