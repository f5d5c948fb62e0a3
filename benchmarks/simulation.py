"""Checks the simulator against real ranks, whose layers sleep for a fixed time and so need no core each.

torchrun --nproc-per-node 4 benchmarks/simulation.py --schedules looped zero_bubble --links free throttled uneven
"""

import argparse
import contextlib
import functools
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from launching import LAUNCH
from torch import Tensor

sys.path.insert(0, str(LAUNCH.parent))

from throttling import throttled

from framework.distributed.world import ParallelConfig, World, joined
from framework.engine.builder import build_engine
from framework.model.batch import Limits, MicroBatch
from framework.model.hf.initialize import random_weights
from framework.model.hf.source import skeleton
from framework.model.tokens import TokenChain
from framework.objectives.supervised import Supervised
from framework.plan.policies import SwapConfig
from framework.plan.profile import Rates, Route
from framework.plan.schedules import SCHEDULES, ScheduleConfig
from framework.plan.simulator import simulate
from framework.profiling import planning
from framework.profiling.rates import measure_rates
from framework.profiling.settings import Settings

BLOCKS, MICRO_BATCHES, LENGTH, WIDTH = 8, 4, 64, 32  # few, so that the bubbles are a large part of a step
# Of a forward pass. The input's gradient takes as long again, and so does the weights'.
SECONDS = {"block": 0.1, "head": 0.1}
MESSAGE = LENGTH * WIDTH * 4  # bytes. A block's weights are three and a half times as many
UPDATE = 80 * MESSAGE  # bytes of state a second, on each rank of a throttled machine


class Box(NamedTuple):
    """The machine that the ranks are throttled to, with rates in messages a second."""

    first_link: float
    other_links: float
    memory: float = math.inf


BOXES = {
    "free": None,
    "throttled": Box(20, 20),
    "uneven": Box(8, 32),  # as with one card in an x4 slot
    "memory": Box(32, 32, memory=80),
}


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, forward_seconds: float, backward_seconds: float) -> Tensor:
        context.seconds = backward_seconds
        time.sleep(forward_seconds)
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        time.sleep(context.seconds)
        return gradient, None, None


def sleepy_model(run: float) -> Any:
    """Returns a model whose time is nearly all sleep. `run` goes into its config, by which timings are cached."""
    shape = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2, "vocab_size": 64}
    model = skeleton(transformers.LlamaConfig(num_hidden_layers=BLOCKS, run=run, **shape), torch.float32)

    def sleep(seconds: float, module: Any, _: object, output: Tensor) -> Tensor:
        on_weights = Sleep.apply(module.weight.sum(), 0, seconds)
        return Sleep.apply(output, seconds, seconds) + 0 * on_weights

    for block in model.model.layers:
        block.mlp.down_proj.register_forward_hook(functools.partial(sleep, SECONDS["block"]))
    model.lm_head.register_forward_hook(functools.partial(sleep, SECONDS["head"]))
    return model


@contextlib.contextmanager
def running_on(box: Box | None, world: World) -> Iterator[None]:
    """Throttles the steps of engines that are made inside, and tells their planner the rates."""
    if box is None:
        yield
        return
    links = [MESSAGE * rate for rate in [box.first_link] + [box.other_links] * (world.size - 1)]

    def rates(*arguments: Any) -> Rates:
        link, share = links[world.rank], MESSAGE * box.memory / world.size
        latency = measure_rates(*arguments).latency
        own = Rates(link, link, UPDATE, math.inf, peer=max(links), latency=latency)
        return replace(own, route=Route.HOST, host_bandwidth=share)

    with (
        tempfile.TemporaryDirectory() as folder,
        throttled(Path(world.gather(folder)[0]), world.rank, links, UPDATE, MESSAGE * box.memory),
        mock.patch.object(planning, "measure_rates", rates),
    ):
        yield
        world.gather(None)  # before the wires' folder goes


class Times(NamedTuple):
    """The seconds of a step."""

    measured: float
    simulated: float
    unshared: float  # simulated as if messages had a route of their own, and the host's memory no limit


def times_of(world: World, schedule: str, steps: int, run: float) -> Times:
    model, tokens = sleepy_model(run), torch.ones(1, LENGTH, dtype=torch.int64)
    limits = Limits(MICRO_BATCHES, 1, LENGTH)
    settings = Settings(limits, swap=SwapConfig("prefetch"), schedule=ScheduleConfig(schedule))
    weights = functools.partial(random_weights, model, 0, world.device)
    chain = TokenChain(model, world.device, False)
    with contextlib.closing(build_engine(chain, Supervised(False), weights, world, settings)) as engine:
        seconds = []
        for _ in range(1 + steps):
            start = time.perf_counter()
            engine.step([MicroBatch(tokens, tokens)] * MICRO_BATCHES, 1e-4)
            seconds.append(time.perf_counter() - start)
        planned = engine.planned
    ranks = planned.planner.owners.first_replica
    apart = [replace(planned.rooms[rank].rates, route=Route.APART, host_bandwidth=math.inf) for rank in ranks]
    unshared = simulate([planned.plans[rank].training for rank in ranks], planned.planner.profile, apart)
    return Times(statistics.median(seconds[1:]), planned.step_seconds, max(timeline.seconds for timeline in unshared))


def rows(world: World, arguments: argparse.Namespace) -> Iterator[str]:
    """Yields a Markdown table. A schedule's gain is its speed over that of the first one."""
    yield (
        "| Links | Layout | Schedule | Measured (s) | Simulated | Off by | With nothing shared "
        "| Gain, measured | Simulated |"
    )
    yield "|---|---|---|---:|---:|---:|---:|---:|---:|"
    run = world.gather(time.time())[0]
    for links in arguments.links:
        for replicas in arguments.replicas:
            layout, first = world.on_mesh(replicas), None
            for schedule in arguments.schedules:
                with running_on(BOXES[links], layout):
                    times = times_of(layout, schedule, arguments.steps, run)
                first = first or times
                measured, simulated, unshared = times
                cells = [links, f"{layout.depth} x {replicas}", schedule, f"{measured:.2f}", f"{simulated:.2f}"]
                cells += [f"{simulated / measured - 1:+.1%}", f"{unshared / measured - 1:+.1%}"]
                cells += [f"{first.measured / measured:.3f}", f"{first.simulated / simulated:.3f}"]
                yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", nargs="+", choices=list(SCHEDULES), default=list(SCHEDULES))
    parser.add_argument("--links", nargs="+", choices=list(BOXES), default=["free", "throttled"])
    parser.add_argument("--replicas", nargs="+", type=int, default=[1])
    parser.add_argument("--steps", type=int, default=3, help="that are timed, after one that is not")
    arguments = parser.parse_args()
    with joined("cpu", ParallelConfig()) as world:
        if world.size <= max(arguments.replicas):
            sys.exit(__doc__)
        for row in rows(world, arguments):
            if world.rank == 0:
                print(row, flush=True)


if __name__ == "__main__":
    main()
