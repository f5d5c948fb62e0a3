"""Predicts the passes without gradients that an objective adds to each step: a reference's, KTO's or a teacher's."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from framework.job.prepare import Prepared
from framework.model.tokens import TokenChain
from framework.plan.placement import Placement
from framework.plan.planner import Planner
from framework.plan.profile import Passes, Rates
from framework.plan.simulator import simulate
from framework.profiling.flops import Flops
from framework.profiling.planning import Planned

_HEAD_FORWARD = 1 / 3  # the share of the head's time in training that its forward pass takes


def other_passes(job: Prepared, planned: Planned, teacher: Planned | None) -> dict[str, float]:
    """Returns the seconds that they add to a step, by what they are for. `teacher` is the plan of the job's own."""
    if teacher and job.other_model:
        return {"the teacher": _teacher_seconds(job, planned, job.other_model.chain, teacher)}
    counts = _own_passes(job)
    seconds = _own_seconds(planned) if counts else 0.0
    return {purpose: count * seconds for purpose, count in counts.items()}


def has_other_passes(job: Prepared) -> bool:
    return bool(job.teacher or _own_passes(job))


def _own_passes(job: Prepared) -> dict[str, int]:
    """Counts the further forward passes of the model itself in a step, by purpose."""
    references = int(job.objective.needs_reference and job.reference_is_base)
    counts = {"the reference": references, "mismatched replies": job.objective.needs_mismatched * (1 + references)}
    return {purpose: count for purpose, count in counts.items() if count}


def _own_seconds(planned: Planned) -> float:
    """Simulates a forward pass of the model itself. The pending update is left out, since the step counts it."""
    planner = planned.planner
    frozen = tuple(replace(bundle, trainable=False) for bundle in planner.profile.bundles)
    planner = replace(planner, profile=replace(planner.profile, bundles=frozen))
    placements = [replace(placement, relayed=frozenset()) for placement in _placements(planned)]
    head = {planner.profile.head: Passes(0, _HEAD_FORWARD * planner.profile.layers[-1].recomputing.backward)}
    return _forward_seconds(planner, placements, head, planned.rates)


def _teacher_seconds(job: Prepared, planned: Planned, chain: TokenChain, teacher: Planned) -> float:
    """Simulates the teacher's blocks, at the FLOP/s of the student's. Its head runs as a part of the student's."""
    length, ours, theirs = job.batching.limits.length, Flops.of(job.chain), Flops.of(chain)
    blocks = range(1, job.chain.head)
    seconds = sum(planned.planner.profile.layers[block].recomputing.forward for block in blocks)
    pace = seconds / sum(ours.forward(block, 1, length) for block in blocks)
    times = {layer: Passes(pace * theirs.forward(layer, 1, length)) for layer in range(chain.head)}
    return _forward_seconds(teacher.planner, _placements(teacher), times | {chain.head: Passes()}, planned.rates)


def _forward_seconds(
    planner: Planner, placements: Sequence[Placement], times: Mapping[int, Passes], rates: Sequence[Rates]
) -> float:
    """Simulates a step's micro-batches in the evaluation programs, with these `times` for some layers."""
    layers = enumerate(planner.profile.layers)
    timed = tuple(replace(layer, recomputing=times.get(index, layer.recomputing)) for index, layer in layers)
    planner = replace(planner, profile=replace(planner.profile, layers=timed), trains=False)
    programs = [plan.evaluation for plan in map(planner.plan, planner.owners.first_replica, placements)]
    return planner.rounds * max(timeline.seconds for timeline in simulate(programs, planner.profile, rates))


def _placements(planned: Planned) -> list[Placement]:
    return [planned.plans[rank].evaluation.placement for rank in planned.planner.owners.first_replica]
