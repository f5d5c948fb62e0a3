"""Host memory that is pinned before the placement is known ends up in the store, and is counted once."""

import dataclasses
import weakref

import pytest
import torch

from framework.distributed.world import World
from framework.profiling import budget, planning
from framework.store import reserve
from framework.store.state import host_buffer
from tests.support.jobs import Job, masters


@pytest.fixture
def made(monkeypatch):
    """The size of each buffer that a reserve makes, and a weak reference to it."""
    buffers = []

    def noted(size, pin):
        buffers.append((size, weakref.ref(buffer := host_buffer(size, pin))))
        return buffer

    monkeypatch.setattr(reserve, "host_buffer", noted)
    return buffers


def test_buffers_go_by_size_and_the_unwanted_are_freed(made):
    ahead = reserve.Reserve(torch.device("cpu"))
    ahead.begin([64, 32, 64, 16, 8], limit=170)
    assert ahead.wait() == 160
    given = ahead.hand_out({5: 16, 6: 64, 7: 64, 8: 64})
    assert {bundle: len(buffer) for bundle, buffer in given.items()} == {6: 64, 7: 64}
    assert given[6].data_ptr() != given[7].data_ptr()
    assert [size for size, buffer in made if buffer() is not None] == [64, 64]


def pin_ahead_on(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(planning, "_pins_ahead", lambda *_: True)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"early": True, "clip_norm": None},
        {"frozen": "mlp"},
        {"dtype": torch.bfloat16, "state": {"moments": "8bit"}},
    ],
    ids=str,
)
def test_every_block_is_loaded_into_a_buffer_that_was_ready(device, monkeypatch, changes):
    pin_ahead_on(device, monkeypatch)
    given, hand_out = {}, reserve.Reserve.hand_out
    monkeypatch.setattr(reserve.Reserve, "hand_out", lambda *it: given.update(hand_out(*it)) or dict(given))
    job = dataclasses.replace(Job(), **changes)
    with job.engine(World(device)) as engine:
        profile = engine.planned.planner.profile
        assert sorted(given) == sorted(profile.bundles_of(range(1, profile.head)))
        for bundle, buffer in given.items():
            assert engine.states[bundle].weights.data_ptr() == buffer.data_ptr()
            assert buffer.is_pinned() == (device.type == "cuda")
        torch.testing.assert_close(masters(engine), dict(job.model().named_parameters()), rtol=0, atol=0)


def test_what_is_pinned_ahead_does_not_count_against_the_budget_twice(device, monkeypatch, made):
    pin_ahead_on(device, monkeypatch)
    needs = []
    monkeypatch.setattr(budget, "check_host_budget", lambda _, need, *rest: needs.append(need))
    with Job().engine(World(device)) as engine:
        held = sum(size for size, _ in made)
        whole = engine.planned.rooms[0].host_need(engine.plan.footprint)
    assert 0 < held < whole
    assert needs[-1] == whole - held
