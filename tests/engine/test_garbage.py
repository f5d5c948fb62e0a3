"""A tensor in a reference cycle stays in the workspace until the collector runs, which no plan can foresee."""

import contextlib
import gc

import pytest
import torch

import framework
from framework.distributed.world import World
from tests.support.jobs import Job, tiny_model
from tests.trainer.models import CASES, open_trainer


@contextlib.contextmanager
def shapes_in_cycles():
    shapes = []
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        yield shapes
        gc.collect()
        shapes += [found.shape for found in gc.garbage if issubclass(type(found), torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_a_cycle_is_noticed():
    with shapes_in_cycles() as shapes:
        cycle = [torch.ones(3)]
        cycle.append(cycle)
        del cycle
    assert shapes == [(3,)]


def left_by_a_job(world, job):
    with job.engine(world) as engine, shapes_in_cycles() as shapes:
        for batches in job.steps():
            engine.step(batches, job.lr)
        engine.evaluate(job.steps())
    return shapes


@pytest.mark.parametrize(("ranks", "replicas"), [(1, 1), (2, 1), (2, 2)])
def test_steps_leave_no_tensor_to_the_collector(on_ranks, device, ranks, replicas):
    assert on_ranks(ranks, device, left_by_a_job, Job("qwen3", tied=True, replicas=replicas)) == [[]] * ranks


@pytest.mark.parametrize("name", ["convolutional", "bert", "muon"])
def test_nor_do_those_of_any_module_and_optimizer(device, name):
    case, model = CASES[name], CASES[name].model()
    with open_trainer(World(device), case, model, case.optimizers(model)) as trainer, shapes_in_cycles() as shapes:
        for batch in case.batches():
            trainer.step(batch)
    assert shapes == []


def test_nor_does_a_streamed_call(device):
    model, ids = tiny_model().eval(), torch.arange(8)[None]
    with framework.stream(model, device=device) as streamed, torch.no_grad(), shapes_in_cycles() as shapes:
        streamed(ids.to(device))
        streamed.clear()
    assert shapes == []
