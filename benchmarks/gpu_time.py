"""Shows where the GPU's time goes in one step: Headrace with the whole GPU, beside the model with no offload.

Overrides go to Headrace, as in `swap.gpu_memory=24GiB`.
"""

import contextlib
import gc
import re
import sys
import time
from collections import Counter
from collections.abc import Callable

import peers
import torch
from launching import LAUNCH, hardware
from systems import NO_OFFLOAD
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from workload import LR, Workload

sys.path.insert(0, str(LAUNCH.parent))

from framework.distributed.world import join
from framework.engine.builder import build_engine
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from framework.model.batch import MicroBatch

# By kernel name. The first that matches counts.
CLASSES = {
    "Attention": r"^(?!triton).*(sdpa|flash|fmha|cudnn)",
    "Matmuls": r"nvjet|gemm|cutlass|splitK",
    "Gradient sums, norm and AdamW": r"add_up|adam|multi_tensor",
    "Other kernels": r"",
}
_TRANSFER = r"Memcpy (HtoD|DtoH)"


def milliseconds(step: Callable[[Tensor], object], work: Workload) -> dict[str, float]:
    """Of the last step, so that the GPU has settled at the clock that it can sustain."""
    *earlier, last = work.tokens()
    with profile(activities=[ProfilerActivity.CUDA]):  # starting it for the first time takes seconds
        step(earlier.pop())
    for tokens in earlier:
        step(tokens)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        torch.cuda.synchronize()
        start = time.perf_counter()
        step(last)
        torch.cuda.synchronize()
        whole = (time.perf_counter() - start) * 1000
    spent: Counter[str] = Counter()
    for kernel in sorted(profiler.key_averages(), key=lambda kernel: -kernel.self_device_time_total):
        if (own := kernel.self_device_time_total / 1000) and not re.match(_TRANSFER, kernel.key):
            spent[next(name for name, pattern in CLASSES.items() if re.search(pattern, kernel.key, re.I))] += own
            print(f"{own:8.1f} ms {kernel.count:5} x {kernel.key[:150]}", file=sys.stderr)
    return {name: spent[name] for name in CLASSES} | {"Idle": whole - spent.total(), "Step": whole}


def headrace(work: Workload, overrides: list[str]) -> dict[str, float]:
    words = f"model={work.model} model.init=random data.seq_len={work.length} train.batch_size={work.batch}"
    config = compose([*words.split(), *overrides])
    world = join("cuda", config.parallel)
    job = prepare(config, Target.of(world, config))
    engine = build_engine(job.chain, job.objective, job.origin.weights(), world, job.settings)
    with contextlib.closing(engine):
        gc.freeze()
        rows = job.batching.micro_batch_size
        return milliseconds(lambda ids: engine.step([MicroBatch(part, part) for part in ids.split(rows)], LR), work)


def no_offload(work: Workload) -> dict[str, float]:
    """With as many rows at a time as this GPU holds."""
    rows = NO_OFFLOAD.rows
    while True:
        gc.collect()
        torch.cuda.empty_cache()
        try:
            return milliseconds(peers.no_offload(work, rows), work)
        except torch.OutOfMemoryError:
            if (rows := rows // 2) == 0:
                raise
            print(f"With no offload the GPU is too small, so it takes {rows} rows at a time", file=sys.stderr)


def main() -> None:
    work = Workload(gpu_gib=None)
    # The peer comes last, since Liger patches transformers.
    ours, theirs = headrace(work, sys.argv[1:]), no_offload(work)
    print(f"{hardware()}\n\n| Milliseconds | Headrace | No offload |\n|---|---:|---:|")
    for name in ours:
        print(f"| {name} | {ours[name]:,.0f} | {theirs[name]:,.0f} |")


if __name__ == "__main__":
    main()
