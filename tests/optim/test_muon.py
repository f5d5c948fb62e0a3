"""Muon's update of a bundle has the bits of `torch.optim.Muon`, wherever the state is."""

import pytest
import torch

from framework.ops.newton_schulz import stop_workers
from framework.ops.streams import Stream
from framework.optim.config import OptimizerConfig
from framework.optim.muon import Muon
from framework.plan.passes import matrices
from framework.plan.profile import BundleProfile
from framework.plan.program import RELAYS
from framework.store.layout import Layout
from framework.store.state import Form, State
from tests.support.jobs import plain_muon

SHAPES = {"tall": (40, 16), "wide": (8, 72), "square": (24, 24), "odd": (5, 3), "row": (1, 9), "unused": (8, 8)}
OTHER_KEYS = {"nesterov": False, "ns_steps": 4, "momentum": 0.8, "adjust_lr_fn": "original", "muon_lr": 0.03}
FORM = Form(second_moment=False)


@pytest.fixture(autouse=True)
def no_worker_left():
    """An engine ends the worker when it closes, but these tests have none."""
    yield
    stop_workers()


def layout_of(shapes, dtype=torch.float32):
    return Layout.of({name: torch.empty(shape, dtype=dtype, requires_grad=True) for name, shape in shapes.items()})


def relay(optimizer, staging):
    """On a stream of its own, as a lane has."""
    update, stream = optimizer.take(), Stream.on(staging.device)
    Stream.in_use(staging.device).drain()
    with stream.current():
        for part in range(RELAYS):
            optimizer.relay(0, update, part, RELAYS, staging)
    stream.drain()


def assert_equals_torch(device, shapes, dtype, where, keys):
    torch.manual_seed(0)
    config, layout = OptimizerConfig("muon", lr=0.01, weight_decay=0.1, **keys), layout_of(shapes, dtype)
    on_host = State.on_host(layout, device.type == "cuda", form=FORM)
    state = State.on_device(layout, device, FORM) if where == "resident" else on_host
    weights = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    for name, weight in weights.items():
        state.write(name, weight)
    size = max(map(matrices.scratch_bytes, shapes.values()))
    staging = torch.full((size,), 255, dtype=torch.uint8, device=device)  # NaN in any float
    ours, theirs = Muon(config, {0: state}, 1, staging), plain_muon(list(weights.values()), config)
    used = shapes.keys() - {"unused"}

    for clip in (1.0, 0.3, 0.7):
        state.gradient.normal_()
        for name in used:
            weights[name].grad = layout.views(state.gradient)[name].to(device).float() * clip
        theirs.step()
        ours.queue(config.lr, clip, used)
        relay(ours, staging) if where == "relayed" else ours.flush()
        Stream.in_use(device).drain()

    torch.testing.assert_close(layout.views(state.masters(device=device)), weights, rtol=0, atol=0)


@pytest.mark.parametrize("keys", [{}, OTHER_KEYS], ids=["defaults", "other keys"])
@pytest.mark.parametrize("where", ["resident", "relayed", "flushed from the host"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_has_torchs_bits(device, dtype, where, keys, monkeypatch):
    monkeypatch.setattr(matrices, "PIECE", 256)
    assert_equals_torch(device, SHAPES, dtype, where, keys)


@pytest.mark.gpu
def test_it_has_torchs_bits_at_a_real_size():
    shapes = {"up": (9728, 2560), "down": (2560, 9728), "key": (1024, 2560)}
    assert_equals_torch(torch.device("cuda", 0), shapes, torch.bfloat16, "relayed", {})


@pytest.mark.parametrize("shards", [1, 2, 3, 8])
def test_no_matrix_is_cut_between_ranks_and_the_planner_knows_the_padding(shards):
    packed = layout_of(SHAPES)
    layout = packed.uncut(shards)
    parts = [layout.shard(index, shards) for index in range(shards)]
    held = [(entry.name, entry.stop - entry.start) for part in parts for entry in part.entries]
    assert sorted(held) == sorted((name, rows * columns) for name, (rows, columns) in SHAPES.items())
    assert layout.names == packed.names
    profile = BundleProfile((1,), packed.count, 4, shards=shards, matrices=tuple(SHAPES.values()))
    assert {part.count for part in parts} == {profile.shard}
