"""Checks the simulator against real ranks, whose layers sleep for a fixed time and so need no core each.

torchrun --nproc-per-node 4 benchmarks/simulation.py
"""

import contextlib
import functools
import statistics
import sys
import time
from typing import Any

import torch
import transformers
from launching import LAUNCH
from torch import Tensor

sys.path.insert(0, str(LAUNCH.parent))

from framework.distributed.world import ParallelConfig, World, joined
from framework.engine.engine import Engine
from framework.model.batch import Limits, MicroBatch
from framework.model.hf.initialize import random_weights
from framework.model.hf.source import skeleton
from framework.model.tokens import TokenChain
from framework.plan.policies import SwapConfig
from framework.plan.schedules import SCHEDULES, ScheduleConfig
from framework.profiling.settings import Settings

BLOCKS, MICRO_BATCHES, LENGTH, STEPS = 12, 8, 16, 3
SECONDS = {"block": 0.03, "head": 0.09}  # of a forward pass. A backward pass takes twice that


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, seconds: float) -> Tensor:
        context.seconds = seconds
        time.sleep(seconds)
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        time.sleep(2 * context.seconds)
        return gradient, None


def sleepy_model() -> Any:
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    # The seconds go into the config, since timings are cached by it.
    model = skeleton(transformers.LlamaConfig(num_hidden_layers=BLOCKS, seconds=SECONDS, **shape), torch.float32)
    for kind, modules in {"block": [block.mlp for block in model.model.layers], "head": [model.lm_head]}.items():
        for module in modules:
            module.register_forward_hook(lambda _, args, output, kind=kind: Sleep.apply(output, SECONDS[kind]))
    return model


def predicted_and_measured(world: World, schedule: str) -> tuple[float, float]:
    model, tokens = sleepy_model(), torch.ones(1, LENGTH, dtype=torch.int64)
    settings = Settings(
        Limits(MICRO_BATCHES, 1, LENGTH), swap=SwapConfig("prefetch"), schedule=ScheduleConfig(schedule)
    )
    weights = functools.partial(random_weights, model, 0, world.device)
    with contextlib.closing(Engine(TokenChain(model, world.device, False), weights, world, settings)) as engine:
        seconds = []
        for _ in range(1 + STEPS):
            start = time.perf_counter()
            engine.step([MicroBatch(tokens, tokens)] * MICRO_BATCHES, 1e-4)
            seconds.append(time.perf_counter() - start)
        return max(timeline.seconds for timeline in engine.planned.forecast), statistics.mean(seconds[1:])


def main() -> None:
    with joined("cpu", ParallelConfig()) as world:
        if world.size < 2:
            sys.exit(__doc__)
        rows = [
            "| Pipeline x replicas | Schedule | Simulated (s) | Measured (s) | Off by |",
            "|---|---|---:|---:|---:|",
        ]
        for replicas in (count for count in range(1, world.size) if world.size % count == 0):
            for schedule in SCHEDULES:
                predicted, measured = predicted_and_measured(world.on_mesh(replicas), schedule)
                figures = f"{predicted:.2f} | {measured:.2f} | {predicted / measured - 1:.1%}"
                rows.append(f"| {world.size // replicas} x {replicas} | {schedule} | {figures} |")
        if world.rank == 0:
            print("\n".join(rows))


if __name__ == "__main__":
    main()
