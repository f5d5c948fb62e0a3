"""Channels share few communicators and one stream, and a job that goes through those gives the same result."""

import contextlib
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from framework.distributed import transport
from framework.distributed.membership import NEVER
from framework.engine.lanes import Lanes
from framework.ops.streams import Stream
from framework.plan.policies import POLICIES
from framework.plan.program import Channel, Kind
from framework.plan.schedules import SCHEDULES
from tests.plan.models import planner_of, plans_of, profile_of
from tests.support.faults import Delays
from tests.support.jobs import Job, assert_matches, finish, merged, train_plainly


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("depth", "replicas"), [(8, 1), (4, 2)])
def test_a_pipeline_has_one_communicator_for_all_its_messages(schedule, depth, replicas):
    channels = planner_of(profile_of(14, True, 12), depth, 8, schedule, replicas).channels()
    chosen = transport.communicators(channels)
    assert chosen.keys() == channels
    for channel, ranks in chosen.items():
        pipeline = tuple(range(channel.ranks[0] % replicas, depth * replicas, replicas))
        assert ranks == (channel.ranks if channel.purpose in (Kind.GATHER, Kind.SCATTER) else pipeline)


@dataclass(frozen=True, eq=False)
class NotingStream(Stream):
    """Stands in for a CUDA stream, and notes its events and those that it is made to wait for."""

    queue: object = "on the device"
    recorded: list = field(default_factory=list)
    awaited: list = field(default_factory=list)

    def current(self):
        return contextlib.nullcontext()

    def record(self):
        self.recorded.append(mock.Mock())
        return self.recorded[-1]

    def wait(self, event):
        self.awaited.append(event)


def test_channels_share_a_stream_that_never_waits_for_another():
    """A wait there would hold up every channel, which the checker's proof does not allow for."""
    program = plans_of(planner_of(profile_of(6, True), 4, 2, replicas=2), POLICIES["prefetch"])[0].training
    lanes = Lanes(torch.device("cpu"), 10)
    with mock.patch.multiple(Stream, on=lambda device: NotingStream(), in_use=lambda device: NotingStream()):
        lanes.run(program, lambda action: None, lambda action, error: None)
    shared = [stream for lane, stream in lanes._streams.items() if isinstance(lane, Channel)]
    assert len(shared) > 4 and all(stream is shared[0] for stream in shared)
    assert shared[0].awaited == []
    awaited = {wait for action in program.actions if isinstance(action.lane, Channel) for wait in action.waits}
    published = sorted({wait for action in program.actions for wait in action.waits})
    of_compute = [index for index in published if program.actions[index].lane == "compute"]
    events = dict(zip(of_compute, lanes._streams["compute"].recorded[1:-1], strict=True))  # less its two drains
    assert {index for index, event in events.items() if event.synchronize.called} == awaited & events.keys() != set()


def train_on_shared_groups(world, job):
    """gloo stands in for NCCL. It too matches the messages between two ranks of a group by their order alone."""
    used = set()

    def watched(function):
        def call(tensor, peer, group):
            used.add(tuple(dist.get_process_group_ranks(group)))
            function(tensor, peer, group)

        return call

    with (
        mock.patch.object(transport, "connect", lambda ranks, device: dist.new_group(list(ranks), NEVER, "gloo")),
        job.engine(world) as engine,
        mock.patch.multiple(dist, send=watched(dist.send), recv=watched(dist.recv)),
        Delays("messages").installed(),
    ):
        return finish(engine, job), used


def test_messages_and_collectives_can_share_one_communicator(on_ranks):
    job = Job(tied=True, rows=12, owners=[0, 1, 2, 0, 1], head_owners=[2])
    outcomes, used = zip(*on_ranks(3, torch.device("cpu"), train_on_shared_groups, job), strict=True)
    assert used == ({(0, 1, 2)},) * 3
    assert_matches(job, merged(outcomes), train_plainly(job))
