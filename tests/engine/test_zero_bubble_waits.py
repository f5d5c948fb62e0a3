"""Real ranks need the two waits for a send that zero_bubble adds: a spread head's scatter's, and a paced update's."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch

from framework.plan.ownership import Owners
from framework.plan.program import Kind
from framework.profiling import planning
from tests.engine import test_waits
from tests.support.faults import Delays, MissingWait, waits_that_alone_keep_order
from tests.support.jobs import assert_matches, finish, merged, train_plainly

JOB = dataclasses.replace(test_waits.JOB, schedule="zero_bubble", tied=False, rows=8)
NEW_WAITERS = {Kind.SCATTER, Kind.UPDATE}


@contextlib.contextmanager
def spread_and_paced():
    def paced(planner, placements, *_):
        return dataclasses.replace(planner, paces_updates=True), placements

    def owners(profile, config, depth, replicas, *_):
        return Owners(((1, 2), (0,), (1,), (2,), (0,), (1, 2)), replicas)

    with mock.patch.object(planning, "choose_owners", owners), mock.patch.object(planning, "tuned", paced):
        yield


def train_with_late_updates(world, job):
    with spread_and_paced(), job.engine(world) as engine, Delays("optimizer").installed():
        assert any(action.kind is Kind.UPDATE and action.frees for action in engine.plan.training.actions)
        return finish(engine, job)


def test_paced_updates_match_plain_pytorch(on_ranks, device):
    job = dataclasses.replace(JOB, rows=13)  # the last step is short, so that some awaited sends have no work
    assert_matches(job, merged(on_ranks(3, device, train_with_late_updates, job)), train_plainly(job))


class MissingWaitForSend(MissingWait):
    """Holds the waiter back until the send's data is there. Sooner, it would spoil a slot that is still empty."""

    def before(self, executor, run, action):
        if action is self.waiter and action.kind in NEW_WAITERS and self.awaited.kind is Kind.SEND:
            assert all(self.done[id(self.actions[at])].wait(30) for at in self.awaited.waits)
        super().before(executor, run, action)


def removals(world, job, only_new):
    """Returns the kinds of action whose wait for a send was taken out, and the removals that did no harm."""
    kinds = set()

    def chosen(programs):
        for rank, waiter, awaited in waits_that_alone_keep_order(programs):
            kind, awaited_kind = (programs[rank].actions[at].kind for at in (waiter, awaited))
            if is_new := kind in NEW_WAITERS and awaited_kind is Kind.SEND:
                kinds.add(kind)
            if is_new or not only_new:
                yield rank, waiter, awaited

    changes = {
        "waits_that_alone_keep_order": lambda programs: list(chosen(programs)),
        "MissingWait": MissingWaitForSend,
    }
    with spread_and_paced(), mock.patch.multiple(test_waits, **changes):
        missed = test_waits.unnoticed_removals(world, job)[2]
    return kinds, missed


@pytest.mark.parametrize("only_new", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_taking_out_a_wait_spoils_the_result(on_ranks, only_new):
    kinds, missed = on_ranks(3, torch.device("cpu"), removals, JOB, only_new)[0]
    assert kinds == NEW_WAITERS
    assert missed == []
