"""`headrace plan`: what a job would do, without loading its weights."""

import torch

from framework.config import Config
from framework.errors import require
from framework.model.chain import Chain
from framework.model.flops import Flops
from framework.ops.device import limit_memory, without_tf32
from framework.prepare import Prepared, Target, prepare
from framework.report.plans import describe_forecast, describe_rank
from framework.runtime.estimates import Hardware
from framework.runtime.planning import Planned, plan_for, plan_here
from framework.runtime.world import World


def preview_here(world: World, config: Config) -> list[str]:
    """Every rank calls this."""
    target = Target.of(world, config)
    with world.together():
        job = prepare(config, target)
    chain = Chain(job.model, world.device, job.settings.compiled)
    limit_memory(world.device, target.budget)
    with without_tf32():
        planned = plan_here(chain, world, job.settings, target.budget, timed=True)
    return [f"Measured on this machine, with {world.size} rank(s) on {world.device.type}", *_lines(job, chain, planned)]


def preview_for(config: Config, hardware: Hardware) -> list[str]:
    require(config.swap.gpu_bytes, "Give the memory of each GPU, such as swap.gpu_memory=24GiB")
    job = prepare(config, Target(on_gpu=True, ranks=hardware.gpus, budget=config.swap.gpu_bytes))
    chain = Chain(job.model, torch.device("cpu"), job.settings.compiled)
    machine = f"{hardware.gpus} GPU(s) of {hardware.tflops:g} TFLOP/s on {hardware.link}, and {hardware.cores} cores"
    return [f"Estimated, not measured, for {machine}", *_lines(job, chain, plan_for(chain, hardware, job.settings))]


def _lines(job: Prepared, chain: Chain, planned: Planned) -> list[str]:
    limits = job.batching.limits
    shape = f"{limits.rows} x {limits.length}"
    return [
        f"swap={job.config.swap.name}, {limits.micro_batches} micro-batch(es) of {shape} tokens",
        *(line for rank in range(len(planned.plans)) for line in describe_rank(planned, rank)),
        *describe_forecast(planned, Flops.of(chain), limits, job.batching.batch_size),
    ]
