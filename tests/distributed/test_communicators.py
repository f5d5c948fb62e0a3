"""Channels share few communicators, and a job that goes through those gives the same result."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from framework.distributed import transport
from framework.distributed.membership import NEVER
from framework.plan.program import Kind
from framework.plan.schedules import SCHEDULES
from tests.plan.models import planner_of, profile_of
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
