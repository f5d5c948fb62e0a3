"""Every kind of placement gives the result of plain PyTorch."""

import dataclasses
import math
from unittest import mock

import pytest
import torch

from framework import ops
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.plan.passes import slots
from framework.plan.program import Kind
from framework.profiling import layer_profiler
from tests.support.faults import mixing, placing
from tests.support.jobs import Job, assert_matches, finish, masters, merged, same_bits, train, train_plainly

CPU = torch.device("cpu")
SIX = Job(changes={"num_hidden_layers": 6})
EARLY = dataclasses.replace(SIX, early=True, clip_norm=None)


def train_mixed(world, job, waves=()):
    with mixing(*waves), job.engine(world) as engine:
        return finish(engine, job), dataclasses.asdict(engine.plan.training.placement)


@pytest.mark.parametrize(("ranks", "waves"), [(1, ()), (1, (1, 5)), (1, (2, 0)), (2, ())], ids=str)
@pytest.mark.parametrize("job", [SIX, EARLY], ids=["late", "early"])
def test_all_kinds_mixed_in_one_model(on_ranks, device, job, ranks, waves):
    outcomes, placements = zip(*on_ranks(ranks, device, train_mixed, job, waves), strict=True)
    unused = {kind for kind in placements[0] if not any(placement[kind] for placement in placements)}
    unused -= {"kept_matmuls", "kept_narrow"}  # which only compiled blocks tell apart, in test_saving.py
    ruled_out = {"relayed", "previewed", "deferred"} if job.early else {"early"}
    assert unused - {"wave", "wave_start"} == {*ruled_out, "on_disk"}
    assert_matches(job, merged(outcomes), train_plainly(job))


@pytest.mark.parametrize("job", [SIX, EARLY], ids=["late", "early"])
@pytest.mark.slow
def test_the_mix_in_bf16(device, job):
    job = dataclasses.replace(job, dtype=torch.bfloat16, changes={**job.changes, "intermediate_size": 4096})
    assert_matches(job, train_mixed(World(device), job)[0], train_plainly(job), figures=5e-3, update=0.1)


@pytest.mark.slow
def test_the_mix_compiled(device, warnings_logged):
    job = dataclasses.replace(SIX, compiled=True, rows=12, length_multiple=24)
    torch.compiler.reset()
    assert_matches(job, train_mixed(World(device), job)[0], train_plainly(job))
    assert warnings_logged() == []


def test_kept_blocks_run_forward_once_and_draw_the_same_dropout(device):
    job = Job("gpt2", {"resid_pdrop": 0.2}, policy="resident")
    recomputed, calls = train(World(device), job), []
    with placing(resident=lambda request: request.bundles, kept=[2]), job.engine(World(device)) as engine:
        for block in engine.chain.blocks:
            block.mlp.register_forward_hook(lambda mlp, *_: calls.append(mlp) if mlp.training else None)
        assert_matches(job, finish(engine, job), recomputed)
        assert [calls.count(block.mlp) for block in engine.chain.blocks] == [18, 9, 18]


def trainable(request):
    return [bundle for bundle in request.bundles if request.profile.bundles[bundle].trainable]


@pytest.mark.parametrize("kind", ["relayed", "previewed", "deferred"])
def test_updates_in_small_pieces_equal_resident_ones_bit_for_bit(device, monkeypatch, kind):
    monkeypatch.setattr(slots, "_PIECE", 320)
    job = Job(dtype=torch.bfloat16, policy="resident", frozen="up_proj")
    resident = train(World(device), job)
    with placing(**{kind: trainable}, offloaded=lambda request: request.blocks, lookahead=2):
        assert same_bits(resident, train(World(device), job))


@pytest.mark.parametrize("kind", ["relayed", "previewed", "deferred"])
def test_a_kept_block_may_be_updated_in_any_way(device, kind):
    job, keeping = Job(), {"kept": [2], "held": trainable, "lookahead": 1}
    with placing(**keeping):
        on_cpu = train(World(device), job)
    with placing(**keeping, **{kind: trainable}):
        assert same_bits(on_cpu, train(World(device), job))


LATER = {
    "small state": (1, Job(dtype=torch.bfloat16, state={"moments": "8bit", "weights": "stochastic"})),
    "fp16": (1, Job(dtype=torch.float16)),
    "replicas": (2, Job(dtype=torch.bfloat16, tied=True, replicas=2)),
    "tied across ranks": (2, Job(dtype=torch.bfloat16, tied=True, owners=[0, 1, 0, 1, 1])),
}


def train_both_ways(world, job, kind):
    with mock.patch.object(slots, "_PIECE", 320), placing(**{kind: trainable}, lookahead=1):
        later = train(world, job)
    with placing(lookahead=1):
        return later, train(world, job)


@pytest.mark.parametrize(
    ("kind", "name"),
    [*(("previewed", name) for name in LATER), ("deferred", "replicas"), ("deferred", "tied across ranks")],
)
def test_finishing_an_update_after_the_forward_pass_changes_no_bit(on_ranks, device, kind, name):
    ranks, job = LATER[name]
    later, plain = zip(*on_ranks(ranks, device, train_both_ways, job, kind), strict=True)
    assert same_bits(merged(later), merged(plain))


def test_summing_several_parts_at_once_changes_no_bit(device):
    job = Job(dtype=torch.bfloat16, micro_batch_size=1)
    with placing(parts=4):
        at_once = train(World(device), job)
    with placing(parts=1):
        assert same_bits(at_once, train(World(device), job))


def test_direct_reads_both_of_gpt2s_tables_in_place(device):
    job = Job("gpt2", policy="direct")
    with job.engine(World(device)) as engine:
        (bundle,) = engine.plan.training.placement.direct
        assert engine.states[bundle].layout.names == ["transformer.wte.weight", "transformer.wpe.weight"]
        assert ops.is_cuda_host(engine.chain.model.transformer.wte.weight) == (device.type == "cuda")
        assert not any(a.kind is Kind.FETCH and a.index == bundle for a in engine.plan.training.actions)
        assert_matches(job, finish(engine, job), train_plainly(job))


def test_early_updates_work_with_weights_tied_across_ranks(on_ranks, device):
    job = Job(tied=True, owners=[0, 1, 0, 1, 1], early=True, clip_norm=None)
    assert_matches(job, merged(on_ranks(2, device, train, job)), train_plainly(job))


def test_with_early_updates_the_host_keeps_no_gradients():
    def host_bytes(blocks):
        job = dataclasses.replace(EARLY, dtype=torch.bfloat16, changes={"num_hidden_layers": blocks})
        with job.engine(World(CPU)) as engine:
            assert all(state.gradient is None for state in engine.states.values())
            return engine.plan.footprint.host, sum(state.layout.count for state in engine.states.values())

    (small, few), (large, many) = host_bytes(5), host_bytes(9)
    assert large - small == 12 * (many - few)


class InfiniteGradient(torch.autograd.Function):
    forward = staticmethod(lambda context, tensor: tensor.clone())
    backward = staticmethod(lambda context, gradient: gradient * math.inf)


def test_early_updates_skip_a_non_finite_loss_and_end_at_a_non_finite_gradient(device):
    first, second, _ = EARLY.steps()
    with EARLY.engine(World(device)) as engine:
        engine.step(first, EARLY.lr)
        before, mlp = masters(engine), engine.chain.blocks[2].mlp
        with mlp.register_forward_hook(lambda module, args, output: output * math.inf):
            assert engine.step(second, EARLY.lr).skipped
        assert all(torch.equal(weight, before[name]) for name, weight in masters(engine).items())

        mlp.register_forward_hook(lambda module, args, output: InfiniteGradient.apply(output))
        with pytest.raises(HeadraceError, match="cannot undo"):
            engine.step(second, EARLY.lr)
        assert all(weight.isfinite().all() for weight in masters(engine).values())


def test_timings_are_taken_once_and_a_damaged_cache_is_replaced(tmp_path, monkeypatch):
    ops.load()
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path))
    timings, seconds_of = [], layer_profiler.seconds_of
    monkeypatch.setattr(layer_profiler, "seconds_of", lambda *args: timings.append(None) or seconds_of(*args))

    def plan(job):
        timings.clear()
        with job.engine(World(CPU)) as engine:
            return engine.planned.planner.profile, engine.planned.rooms[0].rates

    job = Job(policy="auto")
    assert plan(job) == plan(job)
    assert not timings
    plan(dataclasses.replace(job, micro_batch_size=3))
    assert timings
    for file in tmp_path.glob("timings/*.json"):
        file.write_text("[1, ")
    plan(job)
    assert timings
