"""Small messages fit in a transport's buffers, which hides the deadlocks that large ones meet."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.faults import Delays
from tests.support.jobs import Job, assert_matches, finish, merged, train_plainly

GPU = torch.device("cuda", 0)


def train_watching_messages(world, job, lane=None):
    """Also gives the size of each message, after checking that it was alone and that its buffer was ready."""
    sizes, in_flight = [], threading.Lock()

    def watched(function):
        def call(tensor, peer, group):
            assert in_flight.acquire(blocking=False)
            if tensor.is_cuda:
                assert "nccl" in dist.get_backend(group)
                assert torch.cuda.current_stream().query()
            sizes.append(tensor.nbytes)
            function(tensor, peer, group)
            in_flight.release()

        return call

    def carry(channel, tensor):
        unwatched(channel, tensor)
        assert not tensor.is_cuda or torch.cuda.current_stream().query()

    with job.trainer(world) as trainer, contextlib.ExitStack() as stack:
        unwatched, trainer._executor.links.carry = trainer._executor.links.carry, carry
        stack.enter_context(mock.patch.multiple(dist, send=watched(dist.send), recv=watched(dist.recv)))
        stack.enter_context(Delays(lane).installed())
        return finish(trainer, job), sizes


def test_a_rank_has_one_message_in_flight(on_ranks, device):
    job = Job(tied=True, owners=[0, 1, 0, 1, 1])
    outcomes, sizes = zip(*on_ranks(2, device, train_watching_messages, job, "messages"), strict=True)
    assert len(sizes[0]) == 9 * (6 + 3)
    assert_matches(job, merged(outcomes), train_plainly(job))


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "policy"), [(2, "prefetch"), (2, "on_demand"), (2, "resident"), (3, "prefetch")])
def test_messages_of_64_mib_cross_a_loop_over_nccl(on_ranks, ranks, policy):
    job = Job(
        changes={"hidden_size": 4096, "num_hidden_layers": 4},
        tied=True,
        rows=24,
        lengths=(1024, 1024),
        batch_size=12,
        micro_batch_size=4,
        lr=1e-4,
        policy=policy,
        owners=[layer % ranks for layer in range(6)],
    )
    outcomes, sizes = zip(*on_ranks(ranks, GPU, train_watching_messages, job), strict=True)
    assert min(min(theirs) for theirs in sizes) >= 64 << 20
    assert_matches(job, merged(outcomes), train_plainly(job, GPU))
