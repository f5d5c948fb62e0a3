"""Settles `parallel.data=auto` and `schedule=auto`, by simulating each layout and taking the fastest.

Each layout has the micro-batch size that it would get if it were given by name. Measuring the layers at all those
sizes would mean compiling for each, so their times are estimated from the device's measured arithmetic.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from framework.console import waiting_for
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.config import Config
from framework.job.other_models.teacher_room import TeacherRoom
from framework.job.prepare import Prepared, Target, arranged, batching_for, has_open_schedule, with_layout
from framework.plan.schedules import AUTO, SCHEDULES
from framework.plan.timeline import lost_shares
from framework.profiling.dry_run import Basis, bases_here
from framework.profiling.settings import Settings
from framework.report.layouts import Candidate, describe_choice, fastest


@waiting_for("Comparing layouts")
def settle_here(job: Prepared, world: World, target: Target) -> tuple[Prepared, list[str]]:
    """Chooses for the running ranks, which all call this and get the same answer.

    Returns the arranged job, and lines that say why.
    """
    basis_for = bases_here(job.chain, job.settings, world, target.budget)
    configs = _layouts(job.config, world.size)
    with world.together():
        own = {at: _tried(job, configs[at], target, basis_for) for at in range(world.rank, len(configs), world.size)}
    shares = world.gather(own)
    candidates = [shares[at % world.size][at] for at in range(len(configs))]
    with world.together():
        return _settled(job, target, candidates)


@waiting_for("Comparing layouts")
def settle_for(job: Prepared, target: Target, basis_for: Callable[[Settings], Basis]) -> tuple[Prepared, list[str]]:
    """Chooses for a described machine. Returns the arranged job, and lines that say why."""
    configs = _layouts(job.config, target.ranks)
    return _settled(job, target, [_tried(job, config, target, basis_for) for config in configs])


def _layouts(config: Config, ranks: int) -> list[Config]:
    """Returns the config with each layout that it leaves open, the defaults first."""
    divisors = [count for count in range(1, ranks + 1) if ranks % count == 0]
    configs = []
    for replicas in divisors if config.parallel.data == AUTO else [config.parallel.replicas]:
        # Without a pipeline, `looped` can do all that the others can.
        for name in SCHEDULES if has_open_schedule(config) and replicas < ranks else ["looped"]:
            with contextlib.suppress(HeadraceError):  # not every schedule takes the config's `owners`
                configs.append(with_layout(config, replicas, name))
    return configs


def _tried(job: Prepared, config: Config, target: Target, basis_for: Callable[[Settings], Basis]) -> Candidate:
    """Plans the job in the config's layout, and returns the forecast, or the reason that there is none."""
    job, replicas = replace(job, config=config), config.parallel.replicas
    candidate = Candidate(target.ranks // replicas, replicas, config.schedule.name)
    try:
        job = replace(job, batching=batching_for(job, target))
        basis = basis_for(job.settings)
        if teacher := TeacherRoom.of(job, basis.room, target.ranks):
            basis = teacher.taken_from(basis)
        planned = basis.plan(job.settings, candidate.depth, replicas)
    except HeadraceError as refusal:
        return replace(candidate, refusal=str(refusal))
    assert planned.forecast is not None
    rows, lost = job.batching.micro_batch_size, lost_shares(planned.forecast)
    return replace(candidate, micro_batch_size=rows, seconds=planned.step_seconds, lost=lost)


def _settled(job: Prepared, target: Target, candidates: Sequence[Candidate]) -> tuple[Prepared, list[str]]:
    """Arranges the job in the fastest layout. If none fits by estimate, the defaults may still fit when measured."""
    best = fastest(candidates) or candidates[0]
    job = arranged(replace(job, config=with_layout(job.config, best.replicas, best.schedule)), target)
    return job, list(describe_choice(candidates, job.batching.rows * job.batching.length))
