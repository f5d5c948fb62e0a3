"""Results do not depend on timing, and would without any one of the waits."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch

from framework import ops
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.ops.streams import Stream
from framework.plan.program import Kind
from tests.support.faults import Delays, MissingWait, mixing, offloading, waits_that_alone_keep_order
from tests.support.jobs import Job, Outcome, finish, masters, merged, same_bits
from tests.support.sweeps import slowly

JOB = Job(changes={"num_hidden_layers": 4}, tied=True, rows=8, batch_size=4)
LANES = ["caller", "compute", "upload", "download", "optimizer", "relay", "messages", "any"]


def job_for(ranks, kind):
    """The stem and the head are on different ranks."""
    if kind in ("mixed", "early"):
        changes = {"num_hidden_layers": 6}
        early = {"early": True, "clip_norm": None} if kind == "early" else {}
        job = dataclasses.replace(JOB, changes=changes, tied=False, policy="auto", **early)
    elif kind in ("replicas", "resident replicas"):
        return dataclasses.replace(JOB, replicas=ranks, policy="prefetch" if kind == "replicas" else "resident")
    elif kind == "1f1b":
        return dataclasses.replace(JOB, schedule=kind, owners=[0, 0, 0, 1, 1, 1], micro_batch_size=1)
    elif kind == "zero_bubble":
        return dataclasses.replace(JOB, schedule=kind, owners=[0, 0, 1, 0, 1, 0])
    else:
        job = dataclasses.replace(JOB, policy=kind)
    return dataclasses.replace(job, owners=[layer % ranks for layer in range(job.changes["num_hidden_layers"] + 2)])


@contextlib.contextmanager
def restartable(world, job):
    """A engine and a function that takes it back to its start, which is quicker than connecting the ranks anew."""
    with mixing() if job.policy == "auto" else offloading(), job.engine(world) as engine:
        tensors = [
            tensor for state in engine.states.values() for tensor in vars(state).values() if torch.is_tensor(tensor)
        ]
        starts = [tensor.clone() for tensor in tensors]

        def restart():
            engine._optimizer.take()
            engine._optimizer.counts.clear()
            for tensor, start in zip(tensors, starts, strict=True):
                tensor.copy_(start)
            for bundle in {action.index for action in engine.plan.training.actions if action.kind is Kind.FETCH}:
                for name in engine.chain.bundles[bundle].layout.names:
                    ops.clear_(engine.chain.parameters[name])

        yield engine, restart


def train_with_delays(world, job):
    with restartable(world, job) as (engine, restart):
        outcomes = {None: finish(engine, job)}
        for lane in LANES:
            restart()
            with Delays(lane).installed() as faults:
                outcomes[lane] = finish(engine, job)
            assert not faults.complaints
    return outcomes


ALONE = [(1, "prefetch"), (1, "on_demand"), (1, "mixed"), (1, "early")]
TOGETHER = [(2, "prefetch"), (2, "resident"), (3, "prefetch"), (2, "1f1b"), (2, "replicas"), (2, "resident replicas")]
SPLIT = (2, "zero_bubble")


@pytest.mark.parametrize(("ranks", "kind"), [*ALONE, *TOGETHER[::4], *slowly(*TOGETHER[1:4], TOGETHER[5], SPLIT)])
def test_delays_and_nan_in_free_slots_change_nothing(on_ranks, device, ranks, kind):
    outcomes = on_ranks(ranks, device, train_with_delays, job_for(ranks, kind))
    calm = merged([outcome[None] for outcome in outcomes])
    for lane in LANES:
        assert same_bits(calm, merged([outcome[lane] for outcome in outcomes])), lane


def unnoticed_removals(world, job):
    with restartable(world, job) as (engine, restart):
        plan, (first, second) = engine.plan, job.steps()

        def two_steps(rank, waiter, awaited):
            restart()
            engine.step(first, job.lr)
            faults = MissingWait(plan.training, *((waiter, awaited) if rank == world.rank else (None, None)))
            object.__setattr__(plan.training, "actions", faults.actions)
            try:
                with faults.installed():
                    result = engine.step(second, job.lr)
            except HeadraceError as error:
                assert "not finite" in str(error)
                return None, [error]
            finally:
                object.__setattr__(plan.training, "actions", programs[world.rank].actions)
            return Outcome([result.loss], [result.grad_norm], 0, masters(engine)), faults.complaints

        def unnoticed(*wait):
            outcome, complaints = two_steps(*wait)
            return all(world.gather(not complaints and same_bits(outcome, intact)))

        programs = world.gather(dataclasses.replace(plan.training))
        intact, _ = two_steps(None, None, None)
        waits = waits_that_alone_keep_order(programs)
        missed = [wait for wait in waits if unnoticed(*wait)]
        assert unnoticed(None, None, None)
    total = sum(len(action.waits) for program in programs for action in program.actions)
    return (
        len(waits),
        total,
        [f"{programs[rank].actions[a]} after {programs[rank].actions[b]}" for rank, a, b in missed],
    )


@pytest.mark.parametrize(("ranks", "kind"), [ALONE[0], *slowly(*ALONE[1:4], (2, "prefetch"), SPLIT)])
def test_taking_out_any_wait_of_a_program_spoils_the_result(on_ranks, device, ranks, kind):
    tried, total, missed = on_ranks(ranks, device, unnoticed_removals, job_for(ranks, kind))[0]
    print(f"{tried} waits taken out, of {total}")
    assert tried > 20
    assert missed == []


def _without_stream_waits():
    wait = Stream.wait
    return mock.patch.object(Stream, "wait", lambda self, event: wait(self, event) if self.queue is None else None)


def _without_the_event_of_sync_device():
    sync = ops.sync_device_

    def on_another_stream(*args):
        with torch.cuda.stream(torch.cuda.Stream()):
            sync(*args)

    return mock.patch.object(ops, "sync_device_", on_another_stream)


def _without_draining(stream_of):
    drain, skipped = Stream.drain, stream_of()
    return mock.patch.object(Stream, "drain", lambda self: None if self == skipped else drain(self))


@pytest.mark.gpu
@pytest.mark.parametrize("removed", ["stream waits", "sync_device_", "first drain", "last drain"])
def test_taking_out_a_kind_of_cuda_wait_spoils_the_result(removed):
    """The threads still keep their order here. Only the GPU's side of the wait is gone."""
    device = torch.device("cuda", 0)
    job = dataclasses.replace(JOB, policy="prefetch")
    with restartable(World(device), job) as (engine, restart):
        intact = finish(engine, job)
        streams = engine._executor._lanes._streams
        lane, removal = {
            "stream waits": ("compute", _without_stream_waits()),
            "sync_device_": ("upload", _without_the_event_of_sync_device()),
            "first drain": ("caller", _without_draining(lambda: streams["compute"])),
            "last drain": ("download", _without_draining(lambda: streams["download"])),
        }[removed]

        def spoiled(seconds):
            restart()
            with Delays(lane, seconds).installed(), removal:
                outcome = finish(engine, job)
            torch.cuda.synchronize()
            return not same_bits(intact, outcome)

        # On a busy machine, the host may be later than a short delay.
        assert any(spoiled(seconds) for seconds in (0.02, 0.1, 0.5))
