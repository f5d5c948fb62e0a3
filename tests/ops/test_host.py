import gc
import mmap
import os

import psutil
import pytest
import torch

from framework import Trainer, ops
from framework.distributed.machine import used_host_memory
from framework.distributed.world import World
from framework.ops import host
from framework.ops.streams import Stream
from tests.support.faults import delay
from tests.support.jobs import Job, assert_matches, train, train_plainly

MIB = 1 << 20


def test_memory_is_exact_in_size_and_goes_back_with_its_last_view(device):
    ops.pinned_empty((1,), torch.uint8)
    gc.collect()
    before = used_host_memory()
    tensor = ops.pinned_empty((140 * MIB,), torch.bfloat16, pin=device.type == "cuda").fill_(1)
    assert tensor.is_pinned() == (device.type == "cuda")
    view = tensor[5:]
    del tensor
    assert used_host_memory() - before == pytest.approx(280 * MIB, abs=10 * MIB)
    del view
    assert used_host_memory() - before < 10 * MIB


def test_closing_a_trainer_returns_its_store(device):
    job = Job(changes={"intermediate_size": 1 << 16}, rows=2, batch_size=1, lengths=(4, 4))
    with job.engine(World(device)) as engine:
        for batches in job.steps():
            engine.step(batches, job.lr)
        gc.collect()
        before, store = used_host_memory(), engine.plan.footprint.host
    assert store > 250 * MIB
    assert before - used_host_memory() > 0.95 * store


@pytest.mark.parametrize("source", [torch.arange(6.0).view(2, 3).t(), torch.arange(8.0)[::2], torch.tensor(3.0)])
def test_a_pinned_copy_converts_strides_and_dtype(source):
    assert torch.equal(ops.pinned_copy(source, torch.bfloat16), source.bfloat16())


def test_refused_pinning_warns_once(monkeypatch, warnings_logged):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(host, "_register", lambda address, size: "CUDA_ERROR_OUT_OF_MEMORY")
    assert [ops.pinned_empty((3,), torch.int32).tolist() for _ in range(2)] == [[0, 0, 0]] * 2
    (warning,) = warnings_logged()
    assert "CUDA_ERROR_OUT_OF_MEMORY" in warning and "unpinned" in warning


@pytest.mark.gpu
def test_training_goes_on_when_the_driver_refuses_to_pin(monkeypatch, warnings_logged):
    monkeypatch.setattr(host, "_PORTABLE_AND_MAPPED", 0xFFFF)
    assert_matches(Job(), train(World(torch.device("cuda", 0)), Job()), train_plainly(Job()))
    assert len(warnings_logged()) == 1


@pytest.mark.gpu
def test_memory_outlives_a_copy_that_is_still_queued():
    device = torch.device("cuda", 0)
    source, target = ops.pinned_empty((8 * MIB,), torch.int32).fill_(7), torch.empty(8 * MIB, device=device).int()
    torch.cuda.synchronize()
    with Stream.on(device).current():
        delay(device, 0.2)
        target.copy_(source, non_blocking=True)
    del source
    ops.pinned_empty((8 * MIB,), torch.int32).fill_(9)
    torch.cuda.synchronize()
    assert target.unique().tolist() == [7]


class OwnMemory(torch.utils.data.Dataset):
    """Gives the bytes that a worker has mapped in, and a value that it reads."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return used_host_memory(), self.tensor[index].item()


def from_workers(tensor):
    workers = {"num_workers": 2, "multiprocessing_context": "fork"}
    return list(torch.utils.data.DataLoader(OwnMemory(tensor), batch_size=None, **workers))


def test_a_data_loaders_workers_get_a_pinned_copy_but_not_the_store(device):
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6)))
    batch, values = (torch.randn(2, 2048), torch.randn(2, 2048)), ops.pinned_copy(torch.tensor([3, 5]))
    options = {"loss": torch.nn.functional.mse_loss, "swap": "prefetch", "device": device.type, "compile": False}
    with Trainer(model, torch.optim.AdamW(model.parameters()), batch, **options) as trainer:
        trainer.step(batch), trainer.step(batch)
        store, parent = 16 * 6 * 2048**2, psutil.Process().memory_info()
        sizes, read = zip(*from_workers(values), strict=True)
        trainer.step(batch)
    assert read == (3, 5)
    anonymous = parent.rss - parent.shared  # what a fork maps at once
    assert max(sizes) < anonymous - 0.7 * store


def test_a_child_that_frees_a_tensor_it_did_not_inherit_keeps_its_own_memory():
    tensor = ops.pinned_empty((64 * MIB,), torch.uint8, pin=False, inherit=False)
    if not (child := os.fork()):
        try:
            own = [mmap.mmap(-1, MIB) for _ in range(256)]  # some of which fill the gap
            del tensor
            os._exit(sum(any(pages[:: mmap.PAGESIZE]) for pages in own))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
