import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from framework import ops
from framework.ops import handoff
from framework.ops.streams import Stream
from tests.support.faults import delay

pytestmark = pytest.mark.usefixtures("either_implementation")


def stored(values=(1.0, 2.0, 3.0)):
    parameter = nn.Parameter(ops.pinned_copy(torch.tensor(values)))
    ops.clear_(parameter)
    return parameter


def test_record_repoints_a_parameter_and_clear_points_it_back(device):
    parameter = stored()
    home, copy = parameter.data_ptr(), torch.tensor([4.0, 5.0, 6.0], device=device)
    ops.record_tensor(parameter, copy, device)
    assert ops.sync_device_(parameter, device) is parameter
    assert ops.sync_tensor_(parameter, copy) is parameter
    assert (parameter.data_ptr(), parameter.device) == (copy.data_ptr(), copy.device)
    assert torch.autograd.grad(parameter.square().sum(), parameter)[0].tolist() == [8, 10, 12]

    ops.record_tensor(parameter, copy.clone(), device)
    ops.clear_(parameter)
    assert (parameter.data_ptr(), parameter.tolist()) == (home, [1, 2, 3])


def test_a_tensor_that_is_there_already_needs_no_wait(device):
    tensor = torch.ones(2, device=device)
    assert ops.sync_device_(tensor, device, timeout=0) is tensor


def test_recording_a_tensors_own_address_does_nothing():
    parameter = stored()
    ops.record_tensor(parameter, parameter.detach(), "cpu")
    with pytest.raises(RuntimeError, match="timed out"):
        ops.sync_device_(parameter, "cpu", timeout=0)


def test_sync_sleeps_until_a_python_thread_records(device):
    parameter = stored()
    threading.Timer(0.1, ops.record_tensor, (parameter, torch.zeros(3, device=device), device)).start()
    assert ops.sync_device_(parameter, device, timeout=30).tolist() == [0, 0, 0]


def test_a_time_out_names_the_tensor(device):
    with pytest.raises(RuntimeError, match=r"timed out .* waiting for blocks\.3\.bias"):
        ops.sync_device_(stored(), device, timeout=0.01, name="blocks.3.bias")


def test_a_loaders_error_reaches_the_waiter(device):
    parameter = stored()
    threading.Timer(0.05, ops.fail_, (parameter, OSError("the disk is gone"))).start()
    with pytest.raises(RuntimeError, match="loading w failed: OSError: the disk is gone"):
        ops.sync_device_(parameter, device, timeout=30, name="w")


def test_residency_follows_identity_and_not_the_address(device):
    first, second, slot = stored(), stored(), torch.zeros(3, device=device)
    ops.record_tensor(first, slot, device)
    ops.clear_(first)
    ops.record_tensor(second, slot, device)
    with pytest.raises(RuntimeError, match="timed out"):
        ops.sync_device_(first, device, timeout=0.01)


def test_a_wrong_copy_is_refused_before_anything_changes(device):
    first, second = stored(), stored()
    with pytest.raises(RuntimeError, match=r"shape \[2\]"):
        ops.record_tensors([first, second], [torch.zeros(3, device=device), torch.zeros(2, device=device)], device)
    with pytest.raises(RuntimeError, match="the copy is on meta"):
        ops.record_tensor(first, torch.zeros(3, device="meta"), device)
    assert first.tolist() == [1, 2, 3]


def test_nothing_keeps_a_recorded_tensor_or_a_cleared_copy_alive(device):
    parameter, copy = stored(), torch.zeros(3, device=device)
    watched = [weakref.ref(copy.untyped_storage()), weakref.ref(parameter)]
    ops.record_tensor(parameter, copy, device)
    del copy
    ops.clear_(parameter)
    assert watched[0]() is None
    ops.record_tensor(parameter, torch.zeros(3, device=device), device)
    del parameter
    gc.collect()
    assert watched[1]() is None


@pytest.mark.gpu
def test_every_consumer_stream_waits_for_the_copy_and_the_cpu_does_not():
    device, parameter = torch.device("cuda", 0), stored()
    slot, results = torch.zeros(3, device=device), torch.zeros(3, 3, device=device)
    loader, *consumers = (Stream.on(device) for _ in range(4))
    delay(device, 0)
    results[0].copy_(slot)
    torch.cuda.synchronize()
    with loader.current():
        delay(device, 1)
        slot.copy_(parameter.detach(), non_blocking=True)
        ops.record_tensor(parameter, slot, device)
    for index, consumer in enumerate(consumers):
        with consumer.current():
            results[index].copy_((ops.sync_device_(parameter, device) if index else parameter).detach())
    assert not loader.queue.query()
    torch.cuda.synchronize()
    assert results.tolist() == [[0, 0, 0], [1, 2, 3], [1, 2, 3]]


def test_upload_copies_and_records_each_tensor(device):
    tensors, slots = [stored().detach(), stored((4.0, 5.0)).detach()], torch.zeros(5, device=device).split(3)
    with pytest.raises(RuntimeError, match="2 tensors but 1 copies"):
        handoff.upload_(tensors, [slots[0]])
    handoff.upload_(tensors, list(slots), Stream.on(device).queue, fence=True)
    assert [ops.sync_device_(tensor, device, timeout=0).tolist() for tensor in tensors] == [[1, 2, 3], [4, 5]]
    assert [tensor.data_ptr() for tensor in tensors] == [slot.data_ptr() for slot in slots]


@pytest.mark.gpu
@pytest.mark.parametrize("fence", [True, False])
def test_an_upload_overtakes_a_late_kernel_unless_it_is_fenced(fence):
    device, tensor = torch.device("cuda", 0), stored().detach()
    slot, side = torch.zeros(3, device=device), Stream.on(device).queue
    delay(device, 0)  # a kernel's first launch waits for the device
    slot.add(1)
    torch.cuda.synchronize()
    delay(device, 1)
    seen = slot.add(1)
    handoff.upload_([tensor], [slot], side, fence)
    assert torch.cuda.current_stream() != side
    assert seen.tolist() == ([1, 1, 1] if fence else [2, 3, 4])


@pytest.mark.gpu
def test_a_late_upload_is_waited_for_by_the_stream_and_not_by_the_cpu():
    device, tensor = torch.device("cuda", 0), stored().detach()
    slot, side = torch.zeros(3, device=device), Stream.on(device)
    with side.current():
        delay(device, 1)
    handoff.upload_([tensor], [slot], side.queue)
    ops.sync_device_(tensor, device)
    assert not side.queue.query()
    assert tensor.tolist() == [1, 2, 3]


def test_cuda_host_reads_the_store_in_place():
    host = ops.pinned_empty((4, 6), torch.bfloat16)[1:, ::2].t()
    view = ops.cuda_host(host)
    assert (view.shape, view.stride(), view.dtype) == (host.shape, host.stride(), host.dtype)
    assert view.is_cuda == torch.cuda.is_available()
    assert ops.is_cuda_host(view) and not ops.is_cuda_host(host)
    host.fill_(2)
    del host
    gc.collect()
    assert view.sum().item() == 18

    ops.record_tensor(view, torch.zeros_like(view), view.device)
    ops.clear_(view)
    assert ops.sync_device_(view, view.device, timeout=0).sum().item() == 18


@pytest.mark.parametrize("source", [torch.arange(12.0).view(3, 4).t(), torch.arange(3).expand(2, 3), torch.empty(0, 2)])
def test_cuda_host_takes_ordinary_memory_too(source):
    view = ops.cuda_host(source)
    assert view.stride() == source.stride()
    assert torch.equal(view.cpu(), source)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()


def test_a_module_streams_in_and_is_cleared_with_all_its_tensors(device):
    module, ids = ops.pin_memory(network()), torch.tensor([1, 5])
    homes = [tensor.data_ptr() for tensor in module.state_dict().values()]
    for _ in range(2):
        with ThreadPoolExecutor() as pool:
            waiter = pool.submit(ops.synchronize, module, device)
            time.sleep(0.05)
            assert not waiter.done()
            ops.to_and_record(module, device).result()
        ops.synchronize(module, device)
        assert not {tensor.data_ptr() for tensor in module.state_dict().values()} & set(homes)
        torch.testing.assert_close(module(ids.to(device)).cpu(), network()(ids))
        ops.clear(module)
        assert [tensor.data_ptr() for tensor in module.state_dict().values()] == homes


def test_a_cuda_host_submodule_stays_while_the_rest_streams(device):
    if device.type == "cpu" and torch.cuda.is_available():
        pytest.skip("with a GPU, cuda_host gives CUDA tensors")
    module, ids = ops.pin_memory(network()), torch.tensor([1, 5])
    address = ops.cuda_host(module[0]).weight.data_ptr()
    ops.to_and_record(module, device)
    ops.synchronize(module, device)
    assert module[0].weight.data_ptr() == address
    torch.testing.assert_close(module(ids.to(device)).cpu(), network()(ids))
