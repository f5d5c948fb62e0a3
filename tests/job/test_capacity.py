"""Host memory at its floor, and the smaller forms of state in whole runs."""

import dataclasses

import pytest
import torch

from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job.compose import compose
from framework.job.prepare import Target, prepare
from framework.plan.passes.footprint import aliased_inputs, host_buffers
from tests.engine.test_placements import SIX, train_mixed
from tests.support.faults import offloading
from tests.support.jobs import Job, assert_matches, finish, merged, same_bits, train, train_plainly
from tests.support.launching import ROOT, run_here

CPU = torch.device("cpu")
EIGHT_BIT, STOCHASTIC = {"moments": "8bit"}, {"weights": "stochastic"}


@pytest.mark.parametrize(
    ("changes", "size"),
    [
        ({}, 14),
        ({"early": True, "clip_norm": None}, 12),
        ({"state": EIGHT_BIT}, 8.0625),
        ({"state": STOCHASTIC}, 12),
        ({"state": EIGHT_BIT | STOCHASTIC, "early": True, "clip_norm": None}, 4.0625),
    ],
    ids=str,
)
def test_the_bytes_of_a_parameter_are_as_planned(changes, size):
    with Job(dtype=torch.bfloat16, **changes).engine(World(CPU)) as engine:
        states = engine.states.values()
        held = sum(state.weights.untyped_storage().nbytes() for state in states)
        assert held == size * sum(state.layout.count for state in states) == engine.planned.planner.least_state(0)


def train_sharing(world, job):
    with offloading(), job.engine(world) as engine:
        program = engine.plan.training
        return finish(engine, job), len(aliased_inputs(program)), len(host_buffers(program))


def test_saved_inputs_wait_where_their_layers_gradient_will_be(device):
    """A block's gradient has room for five of its six inputs."""
    job = Job(rows=24, batch_size=12)
    outcome, sharing, own = train_sharing(World(device), job)
    assert (sharing, own) == (3 * 5, 3)
    assert_matches(job, outcome, train_plainly(job))


def test_smaller_state_trains_alike_wherever_it_is_updated(on_ranks, device):
    job = dataclasses.replace(SIX, dtype=torch.bfloat16, state=EIGHT_BIT | STOCHASTIC, lr=1e-2, clip_norm=None)
    alone, plain = train(World(device), job), train_plainly(job)
    assert alone.losses == pytest.approx(plain.losses, rel=5e-3)
    start = dict(job.model().named_parameters())
    errors, moves = (
        sum((w - other[n]).square().sum() for n, w in plain.weights.items()) for other in (alone.weights, start)
    )
    assert errors.sqrt() < 0.2 * moves.sqrt()
    assert same_bits(alone, train(World(device), dataclasses.replace(job, policy="resident")))
    mixed = train_mixed(World(device), job)[0]
    assert all(torch.equal(weight, mixed.weights[name]) for name, weight in alone.weights.items())
    sharded = merged(on_ranks(2, device, train, dataclasses.replace(job, replicas=2)))
    assert sharded.losses == pytest.approx(alone.losses, rel=1e-3)


@pytest.mark.parametrize(
    ("budget", "remedy"),
    [
        ("100GiB", "train.update=early train.clip_norm=null"),
        ("70GiB", "optimizer.moments=8bit"),
        ("36GiB", "train.update=early train.clip_norm=null optimizer.moments=8bit optimizer.weights=stochastic"),
    ],
)
def test_a_refusal_names_the_options_that_would_fit(tmp_path, monkeypatch, budget, remedy):
    monkeypatch.setattr("framework.distributed.machine.free_host_memory", lambda: 1 << 40)
    (tmp_path / "rows.jsonl").write_text('{"input_ids": [1, 2]}')
    words = f"model=qwen3_8b model.init=random train.precision=bf16 swap=prefetch swap.host_memory={budget}"
    with pytest.raises(HeadraceError, match=rf"It should fit with {remedy}\.$"):
        run_here(
            [*words.split(), "checkpoint.keep=0", f"data.train={tmp_path}/rows.jsonl", f"output_dir={tmp_path}/run"]
        )


def test_stochastic_weights_need_bf16():
    with pytest.raises(HeadraceError, match=r"needs train\.precision=bf16"):
        prepare(compose(["model=tiny", "optimizer.weights=stochastic"]), Target(False, 1, None))


@pytest.mark.parametrize("recipe", sorted((ROOT / "examples/capacity").glob("*.yaml")), ids=lambda path: path.stem)
def test_each_recipe_trains_at_toy_size(recipe, tmp_path):
    words = "model=tiny data.train=builtin:pydoc data.seq_len=16 train.batch_size=2 train.steps=1 train.precision=bf16"
    assert (run_here([*words.split(), "swap=prefetch", f"output_dir={tmp_path}"], recipe) / "model").exists()
