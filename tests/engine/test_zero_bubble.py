"""Backward passes that are split in two give the result of plain PyTorch."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch

from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.plan.ownership import Owners
from framework.plan.program import Kind
from framework.profiling import planning
from tests.engine.test_placements import SIX, train_mixed
from tests.engine.test_rounds import train_in_rounds
from tests.support.faults import Delays, offloading
from tests.support.jobs import Job, assert_matches, finish, merged, train, train_plainly
from tests.trainer.loops import Block, Loop, Net, assert_same, streamed

# Position 1 splits one micro-batch's pass over the last block. The last step is short.
JOB = Job(changes={"num_hidden_layers": 4}, schedule="zero_bubble", owners=[0, 0, 1, 0, 1, 0], rows=13)


def train_counting_halves(world, job):
    with job.engine(world) as engine:
        return finish(engine, job), sum(action.kind is Kind.BACKWARD_INPUT for action in engine.plan.training.actions)


def split_outcome(on_ranks, ranks, device, job):
    outcomes, halves = zip(*on_ranks(ranks, device, train_counting_halves, job), strict=True)
    assert any(halves)
    return merged(outcomes)


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (2, {}),
        (3, {"owners": [0, 0, 1, 2, 1, 2], "head_owners": [0], "tied": True, "policy": "resident"}),
        pytest.param(4, {"replicas": 2, "tied": True, "micro_batch_size": 1}, marks=pytest.mark.slow),
        pytest.param(2, {"early": True, "clip_norm": None, "frozen": "self_attn"}, marks=pytest.mark.slow),
        pytest.param(2, {"architecture": "mixtral", "router_loss": 0.1}, marks=pytest.mark.slow),
        pytest.param(2, {"compiled": True, "rows": 12, "length_multiple": 24}, marks=pytest.mark.slow),
    ],
    ids=["plain", "spread head", "replicas", "early", "router loss", "compiled"],
)
def test_split_passes_match_plain_pytorch(on_ranks, device, ranks, changes):
    job = dataclasses.replace(JOB, **changes)
    assert_matches(job, split_outcome(on_ranks, ranks, device, job), train_plainly(job))


@pytest.mark.gpu
def test_split_passes_in_bf16_and_compiled(on_ranks):
    job = dataclasses.replace(JOB, dtype=torch.bfloat16, compiled=True, rows=12, length_multiple=24)
    outcome = split_outcome(on_ranks, 2, torch.device("cuda"), job)
    assert_matches(job, outcome, train_plainly(job), figures=5e-3, update=0.1)


@pytest.mark.slow
def test_both_halves_draw_the_same_dropout(on_ranks, device):
    job = dataclasses.replace(JOB, architecture="gpt2", changes={"num_hidden_layers": 4, "resid_pdrop": 0.2})
    alone = train(World(device), dataclasses.replace(job, owners=None))
    assert_matches(job, split_outcome(on_ranks, 2, device, job), alone)


@pytest.mark.slow
def test_kept_blocks_and_offloaded_inputs(on_ranks, device):
    job = dataclasses.replace(SIX, schedule="zero_bubble", rows=13)
    outcomes = [outcome for outcome, _ in on_ranks(2, device, train_mixed, job)]
    assert_matches(job, merged(outcomes), train_plainly(job))


def train_with_a_spread_stem(world, job):
    owners = Owners(((1, 2), (0,), (1,), (2,), (0,), (1, 2)))
    with mock.patch.object(planning, "choose_owners", return_value=owners), Delays("messages").installed():
        return train(world, job)


def test_a_stem_that_is_spread_like_the_head(on_ranks, device):
    """Freed slots are filled with NaN, among them the one that the head's scatter waits for."""
    job = dataclasses.replace(JOB, owners=None)
    assert_matches(job, merged(on_ranks(3, device, train_with_a_spread_stem, job)), train_plainly(job))


@pytest.mark.slow
def test_split_passes_in_rounds(on_ranks, device):
    job = dataclasses.replace(JOB, rows=17, batch_size=10, micro_batch_size=1)
    assert_matches(job, merged(on_ranks(2, device, train_in_rounds, job, offloading)), train_plainly(job))


class Remembering(Block):
    """Its result depends on how often it has run."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, hidden):
        self.seen += 1
        return super().forward(hidden / self.seen.clone())


def streamed_with_the_last_block_apart(world, loop):
    def owners(profile, *_):
        return Owners.of([0] * (profile.head - 1) + [1, 0])

    with mock.patch.object(planning, "choose_owners", owners):
        try:
            return streamed(world, loop)
        except HeadraceError as error:
            return str(error)


def test_a_split_block_changes_its_state_once(on_ranks, device):
    loop = Loop(functools.partial(Net, Remembering), options={"schedule": "zero_bubble"})
    result = on_ranks(2, device, streamed_with_the_last_block_apart, loop)[0]
    assert not isinstance(result, str), result
    assert_same(result, loop.plainly(device))


def hook_the_last_block(run):
    run.model.blocks[-1].register_full_backward_hook(lambda *_: None)


def test_a_backward_hook_on_a_split_block_is_refused(on_ranks):
    loop = Loop(before=hook_the_last_block, options={"schedule": "zero_bubble"})
    for message in on_ranks(2, torch.device("cpu"), streamed_with_the_last_block_apart, loop):
        assert "has a backward hook, which schedule=zero_bubble would call twice" in message
