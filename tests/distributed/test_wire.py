"""Ranks exchange values without pickle."""

import json
import math
import os
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from torch.distributed import distributed_c10d

from framework.checkpoint.parts import Damaged
from framework.distributed import wire
from framework.distributed.causes import Refusal
from framework.errors import HeadraceError
from framework.plan.planner import Room
from framework.plan.policies import POLICIES
from framework.plan.profile import Rates
from tests.plan.models import planner_of, plans_of, profile_of
from tests.support.jobs import Job

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**70, 0.1, -math.inf, "caf\u00e9 \udcff", Path("a b/c"), ["list"], (), {1}, frozenset({(2,)})],
        {1: "one", (2, 3): {"dict": []}},
        Room(5, rates=Rates(1.0, 2.0, 3.0, 4.0)),
        plans_of(planner_of(profile_of(2), depth=2), POLICIES["prefetch"])[0],
    ],
)
def test_a_value_arrives_with_its_types(value):
    received = wire.decode(wire.encode(value))
    assert received == value and type(received) is type(value)
    assert wire.encode(received) == wire.encode(value)


def test_an_error_arrives_as_its_kind():
    damaged, refusal = wire.decode(wire.encode([Damaged("torn"), Refusal("no", 3)]))
    assert (type(damaged), str(damaged), str(refusal), refusal.rank) == (Damaged, "torn", "no", 3)


@pytest.mark.parametrize(
    "name",
    [
        "os:system",
        "subprocess:Popen",
        "framework.distributed.wire:Path",
        "framework.distributed.links:Links",
        "framework.x:Y",
    ],
)
def test_nothing_but_a_record_of_the_package_is_built(name):
    with pytest.raises(HeadraceError, match="Another rank sent"):
        wire.decode(json.dumps([name, "true"]).encode())


def step_without_unpickling(world):
    job = Job(policy="auto")
    with mock.patch.object(distributed_c10d, "_tensor_to_object", None), job.engine(world) as engine:
        return engine.step(job.steps()[0], job.lr).skipped, world.gather("x" * 100 * world.rank)


def test_ranks_train_without_unpickling(on_ranks):
    assert on_ranks(2, CPU, step_without_unpickling) == [(False, ["", "x" * 100])] * 2


def listening_addresses(world):
    sockets = [each for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    return {each.laddr.ip for each in sockets if each.laddr.port != int(os.environ["MASTER_PORT"])}


def test_the_ranks_of_one_machine_listen_on_loopback(on_ranks):
    assert on_ranks(2, CPU, listening_addresses) == [{"127.0.0.1"}] * 2
