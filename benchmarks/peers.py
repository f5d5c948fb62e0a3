"""Trains a workload with another system, and writes each step's figures as launch.py does. compare.py starts this.

All use SDPA where the model can. In full fine-tuning, those with no fused loss of their own get Liger's kernels.
"""

import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

if sys.argv[1:2] == ["with_unsloth"]:
    os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_WARN_UNINITIALIZED="0")
    import unsloth  # before transformers, which it patches

import safetensors.torch
import tokenizers
import torch
import transformers
from torch import Tensor
from transformers.masking_utils import create_causal_mask
from workload import CLIP, LR, Workload

Step = Callable[[Tensor], Tensor]  # from a step's tokens to one of its losses
_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
_PINNED = {"device": "cpu", "pin_memory": True}


def build(work: Workload, liger: bool = True, recompute: bool = True) -> Any:
    config = transformers.AutoConfig.for_model(**work.shape, use_cache=False)
    if liger:
        from liger_kernel import transformers as kernels

        getattr(kernels, f"apply_liger_kernel_to_{config.model_type}")()
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return model.train()


def torch_loop(model: Any, rows: int) -> Step:
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], LR, fused=True)

    def step(tokens: Tensor) -> Tensor:
        for part in tokens.cuda().split(rows):
            loss = model(input_ids=part, labels=part).loss
            (loss * len(part) / len(tokens)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def no_offload(work: Workload, rows: int) -> Step:
    """Its optimizer state is bf16 too, and nothing is recomputed."""
    return torch_loop(build(work, recompute=False), rows)


def with_peft(work: Workload, rows: int) -> Step:
    """LoRA on the blocks' linear layers, and on the experts if the workload asks, with the whole model on the GPU."""
    import peft

    model = build(work, liger=False)
    blocks = model.model.layers
    linear = [f"model.layers.{name}" for name, part in blocks.named_modules() if isinstance(part, torch.nn.Linear)]
    experts = _EXPERTS if work.lora_experts else None
    config = peft.LoraConfig(r=work.lora_rank, target_modules=linear, target_parameters=experts)
    return torch_loop(peft.get_peft_model(model, config, autocast_adapter_dtype=False), rows)


def with_unsloth(work: Workload, rows: int) -> Step:
    """The same adapters over bf16 weights. Unsloth loads only from files, and draws the weights that those lack."""
    config = transformers.AutoConfig.for_model(**work.shape, use_cache=False, dtype=torch.bfloat16)
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config)
    linear = {name for name, part in outline.model.layers.named_modules() if isinstance(part, torch.nn.Linear)}
    config.architectures = [type(outline).__name__]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<eos>": 1}, "<pad>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        safetensors.torch.save_file(
            {"model.norm.weight": torch.ones(config.hidden_size)}, f"{folder}/model.safetensors"
        )
        model, _ = unsloth.FastLanguageModel.from_pretrained(folder, work.length, torch.bfloat16, load_in_4bit=False)
    model = unsloth.FastLanguageModel.get_peft_model(
        model,
        r=work.lora_rank,
        target_modules=sorted({name.split(".")[-1] for name in linear}),
        target_parameters=_EXPERTS if work.lora_experts else [],
    )
    model.for_training()
    model.print_trainable_parameters()
    return torch.autocast("cuda", torch.bfloat16)(torch_loop(model, rows))


def fsdp2(work: Workload, rows: int) -> Step:
    from torch.distributed import fsdp

    torch.distributed.init_process_group("cuda:nccl,cpu:gloo")
    model = build(work)
    for module in (*model.model.layers, model):
        precision = fsdp.MixedPrecisionPolicy(torch.bfloat16)
        fsdp.fully_shard(module.float(), offload_policy=fsdp.CPUOffloadPolicy(), mp_policy=precision)
    return torch_loop(model, rows)


def zero2(work: Workload, rows: int) -> Step:
    """Keeps the bf16 weights on the GPU, and offloads the gradients and the optimizer."""
    return _deepspeed_loop(work, rows, stage=2, reduce_bucket_size=200_000_000)


def zero3(work: Workload, rows: int) -> Step:
    """Offloads the weights too."""
    return _deepspeed_loop(
        work,
        rows,
        stage=3,
        offload_param=_PINNED,
        sub_group_size=400_000_000,
        reduce_bucket_size=400_000_000,
        stage3_prefetch_bucket_size=200_000_000,
        stage3_max_live_parameters=1_000_000_000,
    )


def _deepspeed_loop(work: Workload, rows: int, **zero: Any) -> Step:
    import deepspeed

    config = {
        "train_batch_size": work.batch,
        "train_micro_batch_size_per_gpu": rows,
        "gradient_clipping": CLIP,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": LR}},
        "zero_optimization": {"offload_optimizer": _PINNED, "overlap_comm": True, **zero},
    }
    engine = deepspeed.initialize(model=build(work), config=config)[0]

    def step(tokens: Tensor) -> Tensor:
        for part in tokens.cuda().split(rows):
            loss = engine(input_ids=part, labels=part).loss
            engine.backward(loss)
            engine.step()
        return loss

    return step


def roundpipe(work: Workload, rows: int) -> Step:
    """At its fastest: with weights that are one step stale, and with no clipping."""
    import roundpipe

    model, parts = build(work, liger=False, recompute=False).cpu(), work.batch // rows
    _adapt_roundpipe(model)
    torch.cuda.empty_cache()
    settings = roundpipe.RoundPipeRunConfig(num_microbatch=parts)
    pipe = roundpipe.wrap_model_to_roundpipe(
        model, optim_dtype=torch.float32, use_sequential_preset=True, model_run_config=settings
    )
    optimizer = roundpipe.optim.Adam(pipe.optim_parameters(), lr=LR)

    def update() -> None:
        optimizer.step()
        optimizer.zero_grad()

    def step(tokens: Tensor) -> Tensor:
        inputs = {"input_ids": tokens, "labels": tokens, "return_logits": False}
        loss = pipe.forward_backward(input_kwargs=inputs, loss_fn=lambda output, _: output.loss / parts)
        pipe.step(update, is_async=True)
        return loss.sum()

    return step


def _adapt_roundpipe(model: Any) -> None:
    """RoundPipe 0.1.1 uses names that transformers 5.17 has changed."""
    adapter: Any = importlib.import_module(f"roundpipe.models.{model.config.model_type}")

    def causal_mask(input_embeds: Tensor, cache_position: Tensor, **others: Any) -> Any:
        return create_causal_mask(inputs_embeds=input_embeds, **others)

    adapter.create_causal_mask = causal_mask
    for block in model.model.layers:
        block.attention_type = "full_attention"


def main() -> None:
    name, rows, work, metrics = sys.argv[1], int(sys.argv[2]), Workload(**json.loads(sys.argv[3])), Path(sys.argv[4])
    torch.manual_seed(0)
    systems = no_offload, with_peft, with_unsloth, fsdp2, zero2, zero3, roundpipe
    step = {system.__name__: system for system in systems}[name](work, rows)
    torch.cuda.empty_cache()
    # Only now, since the model is built on the GPU.
    if work.gpu_gib:
        torch.cuda.set_per_process_memory_fraction(min(work.gpu_gib * 2**30 / torch.cuda.mem_get_info()[1], 1.0))
    torch.cuda.reset_peak_memory_stats()
    for tokens in work.tokens():
        start = time.perf_counter()
        loss = step(tokens).item()
        torch.cuda.synchronize()
        line = {"loss": loss, "seconds": time.perf_counter() - start, "gpu_bytes": torch.cuda.max_memory_reserved()}
        with metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")


if __name__ == "__main__":
    main()
