"""A measurement of memory counts all that the work adds, whatever else is let go of meanwhile."""

import gc
import os
import threading

import pytest
import torch

from framework.ops.device import peak_of, retained_by

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
SIZE = 64 << 20
MEASURES = {"peak": lambda work: peak_of(work, GPU)[0], "retained": lambda work: retained_by(work, GPU, [])}


def block():
    return torch.zeros(SIZE // 4, device=GPU)


@pytest.fixture
def autograd_shares_the_core():
    """As on a busy host, autograd's thread must wait for a core once it has woken its caller."""
    threads, weight = [threading.get_native_id()], torch.zeros((), device=GPU, requires_grad=True)
    weight.register_hook(lambda _: threads.append(threading.get_native_id()))
    weight.neg().backward()
    cores = {thread: os.sched_getaffinity(thread) for thread in threads}
    for thread in threads:
        os.sched_setaffinity(thread, {min(cores[threads[0]])})
    yield
    for thread, allowed in cores.items():
        os.sched_setaffinity(thread, allowed)


@pytest.mark.parametrize("measure", MEASURES)
def test_the_gradient_of_the_pass_before_hides_nothing(measure, autograd_shares_the_core):
    weight, incoming, kept, sizes = block().requires_grad_(), block(), [], []
    output = weight.neg()

    def gradient():
        return torch.autograd.grad(output, weight, incoming, retain_graph=True)

    for _ in range(200):
        kept.clear()
        gradient()
        sizes.append(MEASURES[measure](lambda: kept.append(gradient())))
    assert SIZE <= min(sizes) <= max(sizes) < 2 * SIZE


@pytest.mark.parametrize("measure", MEASURES)
def test_garbage_hides_nothing(measure):
    gc.collect()
    cycle, kept = [block()], []
    cycle.append(cycle)
    del cycle

    def work():
        kept.extend([] for _ in range(100_000))  # enough to set off the collector
        kept.append(block())

    assert SIZE <= MEASURES[measure](work) < 2 * SIZE
    assert gc.isenabled()
