"""Whatever a block saves for its backward pass, the result is plain PyTorch's."""

import dataclasses

import pytest
import torch

from framework.distributed.world import World
from framework.plan.saving import Saving
from framework.profiling import planning
from tests.support.faults import placing
from tests.support.jobs import Job, assert_matches, finish, train, train_plainly

WIDE = {"intermediate_size": 128}
JOB = Job(changes=WIDE, compiled=True, rows=12, length_multiple=24)


def one_block_at_each_level(**more):
    return placing(held=lambda request: request.bundles, kept=[1, 2, 3], kept_narrow=[1], kept_matmuls=[2], **more)


def saved_bytes(engine, job):
    """What each block's graph holds of one micro-batch, without the weights."""
    chain, sizes = engine.chain, {}
    forward = chain.forward

    def measuring(layer, *args):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = forward(layer, *args)
        weights = {weight.untyped_storage().data_ptr() for weight in chain.parameters.values()}
        sizes.setdefault(layer, sum(size for address, size in storages.items() if address not in weights))
        return output

    chain.forward = measuring
    return finish(engine, job), sizes


@pytest.mark.slow
def test_each_level_saves_less_than_the_next_and_changes_nothing(device, warnings_logged):
    torch.compiler.reset()
    with one_block_at_each_level(), JOB.engine(World(device)) as engine:
        outcome, sizes = saved_bytes(engine, JOB)
    assert_matches(JOB, outcome, train_plainly(JOB))
    gate_and_up = 2 * 128 * 4 * (2 * 24)
    assert sizes[1] <= sizes[2] - gate_and_up and sizes[2] < 0.85 * sizes[3]
    assert warnings_logged() == []


KINDS = {
    "router_loss": dataclasses.replace(JOB, architecture="qwen3_moe", changes={}, router_loss=0.1),
    "delta_net": dataclasses.replace(JOB, architecture="qwen3_5_text"),
    "packed": dataclasses.replace(JOB, packed=48, rows=30, batch_size=4),
    "frozen": dataclasses.replace(JOB, frozen="mlp"),
    "tiled": dataclasses.replace(JOB, tiles=2),
    "ragged": dataclasses.replace(JOB, length_multiple=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_block(device, kind, warnings_logged):
    job = KINDS[kind]
    torch.compiler.reset()
    with one_block_at_each_level():
        assert_matches(job, train(World(device), job), train_plainly(job), figures=1e-4, update=5e-3)
    lacks_fp32_kernel = device.type == "cuda" and kind in ("delta_net", "packed")
    assert ["bf16 and an Ampere GPU" in warning for warning in warnings_logged()] == [True] * lacks_fp32_kernel


@pytest.mark.slow
def test_dropout_masks_are_saved_and_not_drawn_again(device):
    job = dataclasses.replace(JOB, architecture="gpt2", changes={"resid_pdrop": 0.3})
    torch.compiler.reset()
    with placing(held=lambda request: request.bundles, kept=[1, 2, 3]):
        saving_all = train(World(device), job)
    with one_block_at_each_level():
        assert_matches(job, train(World(device), job), saving_all)


def test_eager_blocks_save_all_at_any_level():
    job = Job()
    with one_block_at_each_level():
        assert_matches(job, train(World(torch.device("cpu")), job), train_plainly(job))


@pytest.mark.parametrize(("room", "recomputes"), [("1GiB", False), (None, True)], ids=["ample", "unknown"])
def test_only_levels_that_a_placement_uses_are_measured(monkeypatch, room, recomputes):
    """The blocks are said to be compiled, so that all levels are on offer, but they run eagerly."""
    measured, measure = set(), planning.LayerProfiler._measure
    estimate = planning.estimated_profile

    def measuring(profiler, feed, layer, kind, saving):
        measured.update([saving] if 0 < layer < 4 else [])
        return measure(profiler, feed, layer, kind, saving)

    def as_if_compiled(chain, *args):
        with monkeypatch.context() as patch:
            patch.setattr(chain, "compiled", True)
            return estimate(chain, *args)

    monkeypatch.setattr(planning.LayerProfiler, "_measure", measuring)
    monkeypatch.setattr(planning, "estimated_profile", as_if_compiled)
    with Job(policy="auto", gpu_memory=room).engine(World(torch.device("cpu"))) as engine:
        used = {engine.plan.training.placement.saving(block) for block in (1, 2, 3)}
    # Which of two levels is then used depends on their timings.
    assert used <= measured == {Saving.ALL} | ({Saving.NOTHING} if recomputes else set())
    assert recomputes or used == {Saving.ALL}
