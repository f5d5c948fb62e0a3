"""Trains a small Llama on random tokens: with plain PyTorch, on one rank, or in a layout of all ranks.

It runs in fp32 and is not compiled, so that layouts agree closely and start quickly. All its layers are streamed, and
its embedding is tied, so that a step uses every kind of link.
"""

import contextlib
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from framework.cli.selftest.findings import ToyRun, ToySize
from framework.distributed import transport
from framework.distributed.world import World
from framework.engine.builder import build_engine
from framework.model.batch import Limits, MicroBatch
from framework.model.hf.initialize import seed_from
from framework.model.hf.source import skeleton
from framework.model.tokens import TokenChain
from framework.objectives.supervised import Supervised
from framework.ops.device import without_tf32
from framework.optim.config import OptimizerConfig
from framework.plan.policies import POLICIES, SwapConfig
from framework.plan.schedules import ScheduleConfig
from framework.profiling.settings import Settings

_ROWS = 2  # of a micro-batch
_HEAD_WIDTH = 32
_CLIP_NORM = 1.0
# With a smaller eps, Adam would make full steps of gradients that are only rounding.
_OPTIMIZER = OptimizerConfig(lr=3e-4, eps=1e-4, weight_decay=0.0)


def plainly(world: World, size: ToySize) -> ToyRun | None:
    """Trains on the first rank with PyTorch alone. The other ranks return at once."""
    if world.rank:
        return None
    with world.device:
        model = transformers.AutoModelForCausalLM.from_config(_config(size), dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.copy_(_initial(name, parameter.shape))
    optimizer = torch.optim.AdamW(model.parameters(), _OPTIMIZER.lr, eps=_OPTIMIZER.eps, weight_decay=0.0)
    batches, figures = [batch.input_ids.to(world.device) for batch in _batches(size)], []

    def mean_loss() -> float:
        total = 0.0
        for ids in batches:
            share = model(input_ids=ids, labels=ids, use_cache=False).loss / len(batches)
            if share.requires_grad:
                share.backward()
            total += share.item()
        return total

    with without_tf32():
        for _ in range(size.steps):
            figures += [mean_loss(), torch.nn.utils.clip_grad_norm_(model.parameters(), _CLIP_NORM).item()]
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            return ToyRun([*figures, mean_loss()])


def on_one_rank(world: World, size: ToySize) -> ToyRun | None:
    """Trains on the first rank alone. The other ranks return at once."""
    if world.rank:
        return None
    alone = World(world.device, threads=world.threads, gpu_sharers=world.gpu_sharers, timeout=world.timeout)
    return in_layout(alone, size, ScheduleConfig.name, 1)


def in_layout(world: World, size: ToySize, schedule: str, replicas: int) -> ToyRun:
    """Trains on all ranks, and times the steps but the first. Every rank calls this."""
    world, batches = world.on_mesh(replicas), _batches(size)
    model = skeleton(_config(size), torch.float32)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    chain = TokenChain(model, world.device, False)

    def weights(names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        return ((name, _initial(name, shapes[name])) for name in names)

    # The planner measures speeds for a policy that is given as a function, and a forecast needs those.
    swap = SwapConfig.of(POLICIES["prefetch"])
    limits = Limits(size.micro_batches, _ROWS, size.length)
    settings = Settings(limits, _OPTIMIZER, swap, ScheduleConfig(schedule), _CLIP_NORM)
    figures, times = [], []
    with contextlib.closing(build_engine(chain, Supervised(False), weights, world, settings)) as engine:
        for _ in range(size.steps):
            start = time.perf_counter()
            result = engine.step(batches, _OPTIMIZER.lr)
            times.append(time.perf_counter() - start)
            figures += [result.loss, result.grad_norm]
        figures.append(engine.evaluate([batches]))
        planned = engine.planned
    communicators = set(transport.communicators(planned.planner.channels()).values())
    count = sum(world.rank in ranks for ranks in communicators) if world.device.type == "cuda" else 0
    return ToyRun(figures, statistics.median(times[1:]), planned.step_seconds, count)


def _config(size: ToySize) -> Any:
    return transformers.LlamaConfig(
        vocab_size=4 * size.width,
        hidden_size=size.width,
        intermediate_size=3 * size.width,
        num_hidden_layers=size.blocks,
        num_attention_heads=size.width // _HEAD_WIDTH,
        tie_word_embeddings=True,
    )


def _initial(name: str, shape: torch.Size) -> Tensor:
    """Returns a parameter's first value, which is the same on every rank and in every layout."""
    if len(shape) == 1:
        return torch.ones(shape)
    random = torch.Generator().manual_seed(seed_from(name))
    return torch.empty(shape).uniform_(-0.03, 0.03, generator=random)


def _batches(size: ToySize) -> list[MicroBatch]:
    """Returns the micro-batches of every step. Since they repeat, a wrong update shows in the next loss."""
    random = torch.Generator().manual_seed(0)
    tokens = torch.randint(4 * size.width, (size.micro_batches, _ROWS, size.length), generator=random)
    return [MicroBatch(ids, ids) for ids in tokens]
