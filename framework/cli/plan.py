"""`headrace plan`: what a job would do, without loading its weights."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from framework.console import waiting_for
from framework.distributed.world import World
from framework.errors import HeadraceError, require
from framework.job.config import Config
from framework.job.layout import settle_for, settle_here
from framework.job.other_models.forecast import has_other_passes, other_passes
from framework.job.other_models.teacher_room import TeacherRoom
from framework.job.prepare import Prepared, Target, prepare
from framework.plan.profile import Route
from framework.profiling.budget import device_budget
from framework.profiling.dry_run import Basis, Option, bases_here, layouts
from framework.profiling.estimates import Hardware
from framework.profiling.flops import Flops
from framework.profiling.planning import Planned, plan_here, tightest
from framework.profiling.rates import measure_tflops
from framework.report.layouts import describe_layouts, recommendation
from framework.report.plans import describe_forecast, describe_rank
from framework.sizes import count_of

_ROUTES = {
    Route.APART: "on a connection of their own",
    Route.LINKS: "peer to peer, on the same links",
    Route.HOST: "through host memory, on the same links",
}


@waiting_for("Planning")
def preview_here(world: World, config: Config) -> Iterable[str]:
    """Measures this machine, plans the job for it, and returns the lines to print.

    Every rank must call this. Only one needs to read the lines, of which the last take a while to compute.
    """
    target = Target.of(world, config)
    with world.together():
        job = prepare(config, target, may_stay_open=True)
    reasons: list[str] = []
    if job.has_open_layout:
        job, reasons = settle_here(job, world, target)
        world = world.on_mesh(job.config.parallel.replicas)
    teacher = None
    if job.teacher:
        room = bases_here(job.chain, job.settings, world, target.budget)(job.settings).room
        teacher = TeacherRoom.of(job, room, world.size)
    settings = replace(job.settings, host_promised=teacher.host_share if teacher else 0)
    with contextlib.ExitStack() as stack, _naming(teacher):
        planned, _ = plan_here(job.chain, job.objective, world, settings, timed=True, stack=stack)
    title = f"Measured on this machine, with {count_of(world.size, 'rank', 'ranks')} on {world.device.type}"
    lines = _lines(job, planned, teacher, on_gpu=world.device.type == "cuda")
    rates = tuple(room.rates for room in planned.rooms if room.rates)
    basis = Basis(planned.planner.profile, tightest(planned.rooms), rates_by_rank=rates)
    return itertools.chain([title], lines, reasons or _comparison(job, basis, planned))


@waiting_for("Planning")
def preview_for(config: Config, hardware: Hardware, world: World | None = None) -> Iterable[str]:
    """Plans the job for a machine that is only described, and returns the lines to print.

    The layers' times are estimated from their shapes, or measured on the device of `world` if that is given.
    """
    budget = config.swap.gpu_bytes or (device_budget(world, None) if world else None)
    require(budget, "Give the memory of each GPU, such as swap.gpu_memory=24GiB")
    knows_host = config.swap.host_memory or not config.swap.disk
    require(knows_host, "Give that machine's swap.host_memory too, which decides what goes to swap.disk")
    replicas = config.parallel.replicas
    require(hardware.gpus % replicas == 0, f"parallel.data is {replicas}, which does not divide --gpus {hardware.gpus}")
    device = world.device if world else torch.device("cpu")
    target = Target(True, hardware.gpus, budget, device)
    job = prepare(config, target, may_stay_open=True)
    reasons: list[str] = []
    if job.has_open_layout:
        job, reasons = _settled(job, target, hardware, world)
        replicas = job.config.parallel.replicas
    basis = Basis.estimated(job.chain, job.settings, hardware, budget)
    if teacher := TeacherRoom.of(job, basis.room, hardware.gpus):
        basis = teacher.taken_from(basis)
    gpus = count_of(hardware.gpus, "GPU", "GPUs")
    rest = _connections(hardware)
    title = f"Estimated, not measured, for {gpus} of {hardware.tflops:g} TFLOP/s {rest}"
    if world:
        basis = basis.measured(job.chain, job.objective, job.settings, world.threads)
        title = f"Simulated from layers timed on this {world.device.type} device, for {gpus} like it {rest}"
    with basis.with_workers(job.settings, hardware.gpus) as searching, _naming(teacher):
        try:
            planned = searching.plan(job.settings, hardware.gpus // replicas, replicas)
        except HeadraceError as error:
            better = hardware.gpus > 1 and recommendation(layouts(searching, job.settings, hardware.gpus))
            raise HeadraceError(f"{error} Another layout fits: {better}." if better else str(error)) from error
    lines = _lines(job, planned, teacher, on_gpu=True)
    return itertools.chain([title], lines, reasons or _comparison(job, basis, planned))


def _settled(job: Prepared, target: Target, hardware: Hardware, world: World | None) -> tuple[Prepared, list[str]]:
    """Settles `auto` as a run on the described machine would."""
    if world:
        hardware = replace(hardware, tflops=measure_tflops(world, job.chain.structure.inputs[1].dtype))
    estimated = functools.partial(Basis.estimated, job.chain, hardware=hardware, device_budget=target.budget)
    with estimated(job.settings).with_workers(job.settings, hardware.gpus) as searching:
        return settle_for(job, target, lambda settings: replace(estimated(settings), workers=searching.workers))


def _connections(hardware: Hardware) -> str:
    """Words all that a described machine has besides its GPUs, so that no assumption is hidden."""
    rates, cores = hardware.rates, count_of(hardware.cores, "CPU core", "CPU cores")
    widths = f" ({', '.join(f'x{width}' for width in hardware.link_widths)})" if hardware.link_widths else ""
    parts = []
    if hardware.gpus > 1:
        parts.append(f"{rates.peer / 1e9:g} GB/s between GPUs ({_ROUTES[hardware.route]})")
    if math.isfinite(rates.host_bandwidth):
        parts.append(f"host memory of {rates.host_bandwidth * hardware.gpus / 1e9:g} GB/s")
    others = f"{', '.join(parts)} and " if parts else ""
    return f"on {hardware.link}{widths}, with {others}{cores}"


def _lines(job: Prepared, planned: Planned, teacher: TeacherRoom | None, on_gpu: bool) -> list[str]:
    config, limits = job.config, job.batching.limits
    choices = f"swap={config.swap.name} schedule={config.schedule.name} parallel.data={config.parallel.data}"
    micro_batches = count_of(limits.micro_batches, "micro-batch", "micro-batches")
    lines = [f"{choices}, {micro_batches} a step, of {count_of(limits.rows, 'row', 'rows')} x {limits.length} tokens"]
    for rank in planned.planner.owners.first_replica:
        lines += describe_rank(planned, rank, on_gpu=on_gpu, lora=config.lora.rank is not None)
    if teacher:
        lines.append(f"The teacher, on top of that: {teacher.describe()}")
    sizes = job.batching.batch_size, job.batching.group_size
    others = other_passes(job, planned, teacher.planned if teacher else None)
    lines += describe_forecast(planned, Flops.of(job.chain), limits, *sizes, others)
    if job.chain.takes_images:
        seconds = sum(planned.planner.profile.layers[0].recomputing)
        lines.append(
            "That gives every row the images of the heaviest. The vision tower counts with the embedding, and takes "
            f"{seconds:.2g} s for a micro-batch."
        )
    return lines


@contextlib.contextmanager
def _naming(teacher: TeacherRoom | None) -> Iterator[None]:
    """Adds the teacher's memory to a refusal, whose figures would make no sense without it."""
    try:
        yield
    except HeadraceError as error:
        if not teacher:
            raise
        raise HeadraceError(f"{error} Of the budgets, the teacher takes {teacher.describe()}.") from error


def _comparison(job: Prepared, basis: Basis, planned: Planned) -> Iterator[str]:
    if (ranks := len(planned.plans)) > 1:
        known = Option(job.config.parallel.replicas, job.config.schedule.name, planned.outlook)
        tokens = job.batching.rows * job.batching.length
        with basis.with_workers(job.settings, ranks) as searching:
            options = list(layouts(searching, job.settings, ranks, known))  # so that no progress splits the table
        yield from describe_layouts(options, ranks, tokens, has_other_passes(job))
