"""The kernels' part in fp16: an update of the master weight, and a sum that is too large to store."""

import pytest
import torch

from framework import ops
from framework.errors import HeadraceError
from framework.ops import fallback
from framework.ops.arithmetic import Coefficients
from framework.ops.fused import finish_
from framework.optim.adamw import Update
from framework.optim.config import OptimizerConfig
from framework.optim.muon import Muon
from framework.plan.passes.matrices import scratch_bytes
from framework.store.layout import Layout
from framework.store.state import Form, State

STEP = Coefficients(2**-10, 0.9, 0.1, 0.99, 0.01, 0.999, 1e-3, 3.0, 1e-8)


def buffers(count, eight_bit, device="cpu"):
    """The masters run from below fp16's smallest number to past its largest."""
    torch.manual_seed(0)
    master = torch.randn(count) * 10 ** torch.empty(count).uniform_(-9, 5)
    gradient = (torch.randn(count) * 10 ** torch.empty(count).uniform_(-8, 3)).half()
    moments = [torch.zeros(count, dtype=dtype) for dtype in ([torch.int8, torch.uint8] if eight_bit else [None] * 2)]
    scales = torch.zeros(count // 32, dtype=torch.int16, device=device) if eight_bit else None
    return [each.to(device) for each in (master, *moments, gradient)], scales


@pytest.mark.parametrize(("count", "eight_bit"), [(1, False), (17, False), (270_003, False), (270_080, True)])
def test_an_fp16_update_has_the_bits_of_an_fp32_one_and_rounds_as_torch_does(device, count, eight_bit):
    for instruction_set in ops.instruction_sets() if device.type == "cpu" else [None]:
        (master, *ours, gradient), our_scales = buffers(count, eight_bit, device)
        (plain, *theirs, _), their_scales = buffers(count, eight_bit, device)
        weight = torch.zeros_like(gradient)
        for noise in (5, 2**32 - 700):
            ops.adamw_(weight, master, *ours, gradient, STEP, 2, instruction_set, scales=our_scales, noise=noise)
            ops.adamw_(plain, None, *theirs, gradient.float(), STEP, scales=their_scales, noise=noise)
        found, wanted = [weight, master, *ours, our_scales], [plain.half(), plain, *theirs, their_scales]
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("eight_bit", [False, True])
def test_the_python_fallback_updates_alike(eight_bit):
    results = []
    for update in (ops.load().half_adamw_, fallback._half_adamw):
        (master, *rest), scales = buffers(640, eight_bit)
        weight = torch.zeros(640).half()
        update(weight, master, *rest, scales, list(STEP), 3, 1, ops.instruction_sets()[0])
        assert torch.equal(weight, master.half())
        results.append(master)
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("sign", [1, -1])
def test_parts_that_fit_fp16_have_no_finite_norm_if_their_sum_does_not(device, sign):
    part, rounded = torch.zeros(2, 128, dtype=torch.float16, device=device).unbind()
    part[77] = sign * 32_000
    assert finish_(None, [part] * 2, rounded).sum().item() == pytest.approx(64_000**2)
    assert not finish_(None, [part] * 3, rounded).sum().isfinite()


@pytest.mark.parametrize("relayed", [False, True])
def test_muon_moves_the_masters_as_it_moves_fp32_weights(device, relayed):
    torch.manual_seed(0)
    first, gradient, states = torch.randn(16, 8), (1024 * torch.randn(128)).half(), []
    staging = torch.empty(scratch_bytes((16, 8)), dtype=torch.uint8, device=device)
    for dtype in (torch.float16, torch.float32):
        layout, form = Layout.of({"w": torch.nn.Parameter(first.to(dtype))}), Form(second_moment=False)
        state = State.on_host(layout, False, form=form) if relayed else State.on_device(layout, device, form)
        state.write("w", first)
        state.gradient.copy_(gradient)
        muon, update = Muon(OptimizerConfig("muon"), {0: state}, 1, staging), Update(0.1, 2**-10, {"w": 1})
        muon.relay(0, update, 0, 1, staging) if relayed else muon.apply(0, update)
        staging.cpu()  # which waits for the copies
        states.append(state)
    half, exact = states
    assert not torch.equal(exact.weights.cpu(), first.flatten())
    assert torch.equal(half.masters(), exact.weights) and torch.equal(half.weights, exact.weights.half())


def test_the_store_keeps_exact_masters_and_refuses_what_fp16_cannot_hold():
    state = State.on_host(Layout.of({"w": torch.nn.Parameter(torch.empty(4).half())}), pin=False)
    values = torch.tensor([1e-12, 1 / 3, -65_519, -torch.inf])  # a mask may be infinite on purpose
    state.write("w", values)
    assert torch.equal(state.masters()[:4], values) and torch.equal(state.weights[:4], values.half())
    assert Form().bytes_of(64, torch.float16) == 64 * 16
    with pytest.raises(HeadraceError, match=r"w has a value of size 7e\+04, and fp16 ends at 65,504"):
        state.write("w", torch.tensor([0, -7e4, 0, torch.inf]))
