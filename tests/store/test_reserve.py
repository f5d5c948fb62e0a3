"""Host memory that is pinned before the placement is known ends up in the store, and is counted once."""

import contextlib
import dataclasses
import weakref
from concurrent.futures import Future
from unittest import mock

import pytest
import torch

from framework.distributed.world import World
from framework.profiling import budget, planning
from framework.store import reserve
from framework.store.state import host_buffer
from tests.support.jobs import Job, masters

PROCESS = 1 << 30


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


def test_an_interrupted_wait_keeps_no_buffer_alive(made, monkeypatch):
    ahead = reserve.Reserve(torch.device("cpu"))
    ahead.begin([64, 64], limit=128)
    ahead.wait()
    monkeypatch.setattr(Future, "result", mock.Mock(side_effect=[None, KeyboardInterrupt]))
    with pytest.raises(KeyboardInterrupt) as kept, contextlib.closing(ahead):
        ahead.wait()
    assert kept.tb and [buffer() for _, buffer in made] == [None, None]


def pin_ahead_on(device, monkeypatch):
    monkeypatch.setattr(planning, "_WHILE_MEASURING", 0)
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


def test_what_is_pinned_ahead_counts_once_and_as_the_store(device, monkeypatch, made):
    pin_ahead_on(device, monkeypatch)
    monkeypatch.setattr(budget.machine, "used_host_memory", lambda: PROCESS + sum(size for size, _ in made))
    monkeypatch.setattr(budget, "require_host_memory", required := mock.Mock())
    with Job().engine(World(device)) as engine:
        held = sum(size for size, _ in made)
        whole = engine.planned.rooms[0].host_need(engine.plan.footprint)
    assert 0 < held < whole
    assert required.call_args.args[:2] == (whole, PROCESS)


def test_a_small_host_is_left_to_the_compiler(monkeypatch, made):
    monkeypatch.setattr(planning, "_pins_ahead", lambda *_: True)
    monkeypatch.setattr(budget.machine, "free_host_memory", lambda: 6 << 30)
    with Job().engine(World(torch.device("cpu"))):
        assert made == []
