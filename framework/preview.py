"""`headrace plan`: what a job would do, without loading its weights."""

from framework.config import Config
from framework.errors import require
from framework.model.flops import Flops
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
    planned = plan_here(job.chain, world, job.settings, timed=True)
    return [f"Measured on this machine, with {world.size} rank(s) on {world.device.type}", *_lines(job, planned)]


def preview_for(config: Config, hardware: Hardware) -> list[str]:
    require(config.swap.gpu_bytes, "Give the memory of each GPU, such as swap.gpu_memory=24GiB")
    job = prepare(config, Target(on_gpu=True, ranks=hardware.gpus, budget=config.swap.gpu_bytes))
    machine = f"{hardware.gpus} GPU(s) of {hardware.tflops:g} TFLOP/s on {hardware.link}, and {hardware.cores} cores"
    return [f"Estimated, not measured, for {machine}", *_lines(job, plan_for(job.chain, hardware, job.settings))]


def _lines(job: Prepared, planned: Planned) -> list[str]:
    limits = job.batching.limits
    shape = f"{limits.rows} x {limits.length}"
    return [
        f"swap={job.config.swap.name}, {limits.micro_batches} micro-batch(es) of {shape} tokens",
        *(line for rank in range(len(planned.plans)) for line in describe_rank(planned, rank)),
        *describe_forecast(planned, Flops.of(job.chain), limits, job.batching.batch_size),
    ]
