"""A repeated job gets the placement that a search would find, without the search."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from framework.model.batch import Limits
from framework.optim.config import OptimizerConfig
from framework.plan.auto import auto, search
from framework.plan.planner import Room
from framework.plan.policies import SwapConfig
from framework.plan.profile import Rates
from framework.plan.schedules import ScheduleConfig
from framework.profiling.remembered import remembering
from framework.profiling.settings import Settings
from tests.plan.models import planner_of, profile_of

SETTINGS = Settings(Limits(3, 1, 8), OptimizerConfig(), SwapConfig("auto"), ScheduleConfig())
PLANNER = planner_of(profile_of(8), micro_batches=3)
ROOM = Room(150_000, host=10**9, rates=Rates(upload=2e4, download=2e4, host_update=1e6, device_update=1e6))


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path))


def searches(room=ROOM, planner=PLANNER):
    with mock.patch.object(search, "_Search", wraps=search._Search) as started:
        placement = planner.choose(0, remembering(SETTINGS, planner, room, torch.device("cpu")), room)
    assert placement == planner.choose(0, auto, room)
    return started.called


def test_only_the_same_job_on_the_same_machine_is_spared_the_search(tmp_path):
    assert searches()
    assert not searches()
    assert not searches(replace(ROOM, host=10**8))
    assert searches(replace(ROOM, budget=200_000))
    assert searches(replace(ROOM, rates=replace(ROOM.rates, host_update=1e3)))
    assert len(list(tmp_path.glob("timings/*"))) == 1
    assert searches(planner=replace(PLANNER, micro_batches=2))
    assert searches(planner=replace(PLANNER, early=True))


def test_a_shortage_of_host_memory_is_heeded_and_not_remembered():
    short = replace(ROOM, host=PLANNER.footprint(0, PLANNER.choose(0, auto, ROOM)).host - 1)
    assert [searches(room) for room in (short, ROOM, short, ROOM)] == [True, True, True, False]


@pytest.mark.parametrize(
    ("good", "bad"),
    [("}}", ""), ('"placements": [', '"placements": [], "x": ['), ('"kept": [', '"kept": [99], "x": [')],
)
def test_a_damaged_file_is_replaced(tmp_path, good, bad):
    searches()
    (file,) = tmp_path.glob("timings/*.json")
    file.write_text(file.read_text().replace(good, bad))
    assert searches()
    assert not searches()
