import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn

import framework
from framework import HeadraceError, ops
from framework.inference import measure, planner
from framework.ops import handoff
from framework.ops.streams import Stream
from tests.inference.modules import LAYER, WIDTH, Awkward, Counting, Stacking, chain
from tests.ops.conftest import either_implementation  # noqa: F401
from tests.support.faults import delay


def resident(module, device):
    return torch.no_grad()(copy.deepcopy(module).to(device).__call__)


def held(streamed):
    return sum(slot._storage.nbytes() for slot in streamed._loader._slots)


@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.parametrize("budget", [None, 72 << 10])
@pytest.mark.parametrize("planned", [False, True])
def test_any_module_gives_the_resident_ones_bits_in_any_order(device, planned, budget):
    module, ids = Awkward(), torch.randint(20, (2, 5))
    reference = resident(module, device)
    with framework.stream(module, ids if planned else None, device=device, gpu_memory=budget) as streamed:
        assert bool(streamed.plan.slots) == bool(budget)
        for order in [(0, 1, 2, 3, 4, 5), (9, 3, 3, 10, 0), ()]:
            streamed.clear()
            with pytest.raises(IndexError):
                streamed(ids, (1, 99))
            for mode in (torch.inference_mode, torch.enable_grad):
                with mode():
                    assert torch.equal(streamed(ids, order=order), reference(ids.to(device), order))
                assert 0 < held(streamed) <= (budget or 1 << 20)
            streamed.clear()
            assert held(streamed) == 0
            assert torch.equal(module(ids, order), reference(ids.to(device), order))


@pytest.mark.filterwarnings("ignore:RNN module weights")
@pytest.mark.usefixtures("either_implementation")
def test_tables_and_norms_are_read_in_place_but_not_a_table_that_is_multiplied(device, monkeypatch):
    def most_in_place(layers, timings, readable):
        return [planner._cut(layers, timings, readable, 0.01)]

    monkeypatch.setattr(measure.planner, "candidates", most_in_place)
    module, ids = Awkward(), torch.randint(20, (2, 5))
    expected = resident(module, device)(ids.to(device))
    with framework.stream(module, {"ids": ids}, device=device) as streamed:
        assert torch.equal(streamed(ids), expected)
        plan = streamed.plan
        names = {name for index in plan.in_place for name in plan.layers[index].names}
        assert {"table.weight", "norm.running_var"} <= names and "head.weight" not in names
        assert ops.is_cuda_host(module.table.weight) == (device.type == "cuda")
        assert "table.weight" in str(plan) and "on demand" in str(plan)


def delay_copies(monkeypatch):
    upload, delays = handoff.upload_, iter([0.3])

    def late(handles, targets, stream=None, fence=False):
        for handle, target in zip(handles, targets, strict=True):
            with Stream(stream).current():
                delay(target.device, next(delays, 0.01))
            upload([handle], [target], stream, fence)

    monkeypatch.setattr(handoff, "upload_", late)


def poison(streamed, device):
    """Leaves NaN wherever a weight could be read too early: in the slots, and in the host copies, as a CPU can."""
    for slot in streamed._loader._slots:
        slot._storage.resize_(slot.size)
        torch.empty(0, dtype=torch.uint8, device=device).set_(slot._storage).fill_(255)
        slot.allocated = True
    for load in streamed._loader.loads:
        load.handle = ops.pinned_copy(load.handle)
        ops.clear_(load.handle)
    streamed._loader._arena.memory.fill_(255)
    streamed._lane.drain()


@pytest.mark.parametrize("budget", [None, 4 * LAYER])
@pytest.mark.parametrize("waits", [True, False])
def test_late_copies_change_the_result_only_without_the_wait(device, monkeypatch, budget, waits):
    module, x = chain(), torch.randn(3, WIDTH, device=device)
    expected = resident(module, device)(x)
    with framework.stream(module, device=device, gpu_memory=budget) as streamed:
        delay(device, 0)  # a kernel's first launch waits for the device
        poison(streamed, device)
        delay_copies(monkeypatch)
        if not waits:
            monkeypatch.setattr(ops, "sync_device_", lambda *args, **kwargs: None)
        assert torch.equal(streamed(x), expected) == waits


@pytest.mark.gpu
def test_neither_the_ring_nor_clear_takes_memory_from_a_late_kernel():
    device = torch.device("cuda", 0)
    module, x = chain(), torch.randn(3, WIDTH, device=device)
    expected = resident(module, device)(x)
    for layer in module:
        # After the weight has arrived, and before the kernel that reads it.
        layer.register_forward_pre_hook(lambda layer, args: (layer.weight.sum(), delay(device, 0.01))[1])
    gc.collect()
    before = torch.cuda.memory_allocated()
    with framework.stream(module, device=device, gpu_memory=3 * LAYER) as streamed:
        output = streamed(x)
        streamed.clear()
        assert torch.cuda.current_stream().query() and torch.equal(output, expected)
        del output
        assert torch.cuda.memory_allocated() == before


@pytest.mark.usefixtures("either_implementation")
@pytest.mark.parametrize("budget", [None, 3 * LAYER])
def test_changes_to_weights_are_kept(device, budget):
    module, x, other = chain(), torch.randn(3, WIDTH, device=device), chain()
    with framework.stream(module, device=device, gpu_memory=budget) as streamed:
        streamed(x)
        module.load_state_dict(other.state_dict())
        streamed.clear()
        streamed(x)
        for target in (module, other):
            target[7].weight.data.mul_(2)
            target[2].bias.detach().add_(1)
        streamed.clear()
        assert torch.equal(streamed(x), resident(other, device)(x))
        torch.save(state := module.state_dict(), io.BytesIO())
        torch.testing.assert_close(state, other.state_dict(), rtol=0, atol=0)


def test_planning_leaves_no_mark_and_calls_do(device):
    module, x = Counting().eval(), torch.randn(3, WIDTH)
    row = module.weight[0].tolist()
    with framework.stream(module, x, device=device) as streamed:
        for _ in range(2):
            view = streamed(x)[1]
            streamed.clear()
            assert view.tolist() == row and held(streamed) == 0
    assert [(buffer.item(), buffer.is_cpu) for buffer in module.buffers()] == [(2, True)] * 2


def test_close_leaves_an_ordinary_module_and_no_pinned_memory(device):
    module, ids = Awkward(), torch.randint(20, (2, 5))
    expected, attributes = module(ids), [set(vars(part)) for part in module.modules()]
    with framework.stream(module, ids, device=device) as streamed:
        arena = weakref.ref(streamed._loader._arena.memory.untyped_storage())
        streamed(ids)
    assert arena() is None
    assert [set(vars(part)) for part in module.modules()] == attributes
    assert {type(tensor) for tensor in module.parameters()} == {nn.Parameter}
    assert module.tied.weight is module.head.weight
    output = copy.deepcopy(module)(ids)
    assert torch.equal(output, expected) and output.requires_grad
    with pytest.raises(HeadraceError, match="closed"):
        streamed(ids)


def test_a_copy_of_a_weight_outlives_the_stream(device):
    module, x = chain(), torch.randn(3, WIDTH, device=device)
    expected = module[0].bias.tolist()
    with framework.stream(module, device=device) as streamed:
        streamed(x)
        kept = copy.deepcopy(module[0].bias)
    assert kept.tolist() == kept.data.tolist() == expected


def test_an_op_on_more_layers_than_slots_needs_an_example(device, warnings_logged):
    module, x = Stacking(), torch.randn(3, WIDTH, device=device)
    expected = resident(module, device)(x)
    with framework.stream(module, device=device, gpu_memory=4096) as streamed, pytest.raises(HeadraceError) as error:
        streamed(x)
    assert "rows." in str(error.value) and "example" in str(error.value)
    with framework.stream(module, x, device=device, gpu_memory=4096) as streamed:
        assert torch.equal(streamed(x), expected)
    assert any("does not overlap" in text for text in warnings_logged())


def test_a_failed_copy_is_reported_and_the_next_call_works(device, monkeypatch):
    module, x = chain(), torch.randn(3, WIDTH, device=device)
    expected = resident(module, device)(x)
    with framework.stream(module, device=device) as streamed:
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="the link is down"):
            patch.setattr(handoff, "upload_", _fail)
            streamed(x)
        assert torch.equal(streamed(x), expected)


def _fail(*args):
    raise RuntimeError("the link is down")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"gpu_memory": 1000}, HeadraceError, r"0\.weight needs 4\.5 KiB"),
        ({"gpu_memory": 1000, "example": torch.ones(WIDTH)}, HeadraceError, r"0\.weight needs 4\.5 KiB"),
        ({"gpu_memory": "8"}, HeadraceError, "unit"),
        ({"gpu_memory": 0.5}, HeadraceError, "whole number"),
        ({"device": "gpu"}, HeadraceError, "must be cuda"),
        ({"device": "cuda:99"}, HeadraceError, "GPUs"),
        ({"example": "text"}, HeadraceError, "example is a str"),
        ({"example": torch.ones(5)}, RuntimeError, "shapes cannot be multiplied"),
    ],
)
def test_bad_arguments_leave_the_module_as_it_was(device, arguments, error, message):
    module, x = chain(), torch.randn(3, WIDTH)
    expected = module(x)
    with pytest.raises(error, match=message):
        framework.stream(module, **{"device": device} | arguments)
    assert torch.equal(copy.deepcopy(module)(x), expected)


def test_what_would_lose_something_is_refused(device):
    module, x = nn.Sequential(nn.Linear(WIDTH, 4), nn.BatchNorm1d(4)), torch.randn(3, WIDTH)
    with pytest.raises(HeadraceError, match="1 has buffers and is in training mode"):
        framework.stream(module, device=device)
    with pytest.raises(HeadraceError, match="weight is on meta"):
        framework.stream(nn.Linear(2, 2, device="meta"), device=device)
    with framework.stream(module.eval(), device=device) as streamed:
        for message, misuse in [
            ("requires a gradient", lambda: streamed(x.clone().requires_grad_())),
            ("converted", module.half),
            ("copied", lambda: copy.deepcopy(module)),
            ("cannot be replaced", module[0].half),
            ("streamed already", lambda: framework.stream(module, device=device)),
            ("training mode", lambda: module.train()(x)),
        ]:
            with pytest.raises(HeadraceError, match=message):
                misuse()
