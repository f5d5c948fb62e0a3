"""Small messages fit in a transport's buffers, which hides the deadlocks that large ones meet."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from framework.distributed import links as links_module
from framework.distributed.links import Links
from framework.errors import HeadraceError
from framework.ops.streams import Stream
from framework.plan.program import Channel
from tests.support.faults import Delays, delay
from tests.support.jobs import Job, assert_matches, finish, merged, train_plainly

GPU = torch.device("cuda", 0)


def train_watching_messages(world, job, lane=None):
    """Also gives the size of each message, after checking that it was alone."""
    sizes, in_flight = [], threading.Lock()

    def watched(function):
        def call(tensor, peer, group):
            assert in_flight.acquire(blocking=False)
            if tensor.is_cuda:
                assert "nccl" in dist.get_backend(group)
            sizes.append(tensor.nbytes)
            function(tensor, peer, group)
            in_flight.release()

        return call

    with job.engine(world) as engine, contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(dist, send=watched(dist.send), recv=watched(dist.recv)))
        stack.enter_context(Delays(lane).installed())
        return finish(engine, job), sizes


def test_a_rank_has_one_message_in_flight(on_ranks, device):
    job = Job(tied=True, owners=[0, 1, 0, 1, 1])
    outcomes, sizes = zip(*on_ranks(2, device, train_watching_messages, job, "messages"), strict=True)
    assert len(sizes[0]) == 9 * (6 + 3)
    assert_matches(job, merged(outcomes), train_plainly(job))


def carry_behind_slow_work(world):
    """Gives whether the stream was idle when the message was launched, and when `carry` returned."""
    channel, idle, name = Channel("forward", (0, 1)), [], "recv" if world.rank else "send"
    function = getattr(dist, name)

    def watched(*args):
        idle.append(torch.cuda.current_stream().query())
        function(*args)
        delay(world.device, 0.1)

    with contextlib.closing(Links(world, [channel])) as links, mock.patch.object(dist, name, watched):
        tensor = torch.zeros(8, device=world.device)
        delay(world.device, 0.1)
        links.carry(channel, tensor)
        return [*idle, torch.cuda.current_stream().query()]


@pytest.mark.gpu
def test_a_message_starts_once_its_buffer_is_ready_and_is_awaited(on_ranks):
    assert on_ranks(2, GPU, carry_behind_slow_work) == [[True, True]] * 2


def use_collectives(world, ranks):
    gather, scatter = Channel("gather", ranks), Channel("scatter", ranks)
    with contextlib.closing(Links(world, [gather, scatter])) as links:
        if world.rank not in ranks:
            return None
        weights = torch.full((len(ranks), 3), torch.nan, dtype=torch.bfloat16, device=world.device)
        weights[ranks.index(world.rank)] = world.rank
        gradient = torch.arange(2.0 * len(ranks), device=world.device) * 10**world.rank
        before = torch.cuda.memory_stats().get("allocation.all.allocated")
        links.gather(gather, weights.view(-1))
        links.scatter(scatter, gradient)
        assert torch.cuda.memory_stats().get("allocation.all.allocated") == before
        shard = gradient.view(-1, 2)[ranks.index(world.rank)]
        return weights.tolist(), shard.tolist(), links.tally(scatter, [world.rank, 0.5])


@pytest.mark.parametrize("ranks", [(0, 1, 2), (1, 2)])
def test_collectives_work_in_place(on_ranks, device, ranks):
    results, factor = on_ranks(3, device, use_collectives, ranks), sum(10**rank for rank in ranks)
    for place, rank in enumerate(ranks):
        weights, shard, sums = results[rank]
        assert weights == [[other] * 3 for other in ranks]
        assert shard == [2 * place * factor, (2 * place + 1) * factor]
        assert sums == [sum(ranks), len(ranks) / 2]


def gather_on_all_channels_at_once(world, channels):
    """Gives the most gathers that were ever in flight on this rank."""
    in_flight, counts, all_gather = [], [], getattr(dist, links_module._ALL_GATHER)

    def watched(*args, **kwargs):
        in_flight.append(None)
        time.sleep(0.002)
        counts.append(len(in_flight))
        all_gather(*args, **kwargs)
        in_flight.pop()

    def serve(channel):
        with Stream.on(world.device).current():
            for _ in range(20):
                links.gather(channel, torch.zeros(6, device=world.device))

    own = [channel for channel in channels if world.rank in channel.ranks]
    with (
        contextlib.closing(Links(world, channels)) as links,
        mock.patch.object(dist, links_module._ALL_GATHER, watched),
        ThreadPoolExecutor(len(own)) as threads,
    ):
        list(threads.map(serve, own))
    return max(counts)


def test_channels_that_overlap_in_a_ring_take_turns(on_ranks, device):
    channels = [Channel("gather", ranks) for ranks in [(0, 1), (1, 2), (0, 2), (0, 1, 2)]]
    assert on_ranks(3, device, gather_on_all_channels_at_once, channels) == [1, 1, 1]


def start_with_a_bad_link(world, channel, name):
    """The last rank passes one changed value to torch."""
    real, sizes = getattr(dist, name), []

    def corrupting(*args, **kwargs):
        tensor = args[0] if name == "send" else args[1]
        sizes.append(args[0].nbytes if name == links_module._ALL_GATHER else tensor.nbytes)
        if world.rank == 2:
            tensor[1000] += 1
        real(*args, **kwargs)

    with mock.patch.object(dist, name, corrupting), pytest.raises(HeadraceError) as refusal:
        Links(world, [Channel("forward", (0, 1)), channel])
    assert min(sizes, default=1 << 20) == 1 << 20
    return str(refusal.value)


@pytest.mark.parametrize(
    ("channel", "name"),
    [
        (Channel("backward", (2, 1)), "send"),
        (Channel("gather", (1, 2)), links_module._ALL_GATHER),
        (Channel("scatter", (1, 2)), links_module._REDUCE_SCATTER),
    ],
)
def test_a_link_that_corrupts_is_refused_on_all_ranks(on_ranks, device, channel, name):
    (message,) = set(on_ranks(3, device, start_with_a_bad_link, channel, name))
    assert f"ranks {channel.ranks[0]}, {channel.ranks[1]} ({channel.purpose}) corrupts data: 1 of" in message
    assert "reached rank 1 changed" in message
    assert ("NCCL_P2P_DISABLE=1" in message) == (device.type == "cuda")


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
