import threading
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from framework import ops
from framework.ops.arithmetic import Coefficients, adamw_in_torch, join, split_

LR, BETAS, EPS, DECAY, CLIP = 1e-2, (0.9, 0.95), 1e-8, 0.1, 0.5


def coefficients(count):
    beta1, beta2 = BETAS
    step, unbias = LR / (1 - beta1**count), (1 - beta2**count) ** -0.5
    return Coefficients(CLIP, beta1, 1 - beta1, beta2, 1 - beta2, 1 - LR * DECAY, step, unbias, EPS)


def buffers(master, dtype):
    weight = torch.empty_like(master, dtype=dtype)
    remainder = torch.empty_like(master, dtype=torch.int16) if dtype == torch.bfloat16 else None
    split_(master, weight, remainder)
    return weight, remainder, torch.zeros_like(master), torch.zeros_like(master)


def three_steps(update, size, dtype, device="cpu"):
    """The master weight and moments from `update`, and from torch."""
    torch.manual_seed(size)
    plain = torch.randn(size, device=device, requires_grad=True)
    optimizer = torch.optim.AdamW([plain], LR, BETAS, EPS, DECAY)
    state = buffers(plain.detach(), dtype)
    for count in (1, 2, 3):
        gradient = torch.randn(size, device=device).to(dtype)
        update(*state, gradient, coefficients(count))
        plain.grad = gradient.float() * CLIP
        optimizer.step()
    moments = optimizer.state[plain]
    return [join(*state[:2]), *state[2:]], [plain.detach(), moments["exp_avg"], moments["exp_avg_sq"]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 17, 1_000_003])
@pytest.mark.parametrize("instruction_set", ["avx512", "avx2", "portable"])
def test_each_instruction_set_matches_torch_and_the_others(instruction_set, size, dtype):
    if instruction_set not in ops.instruction_sets() and instruction_set != "portable":
        pytest.skip(f"this CPU has no {instruction_set}")
    ours, theirs = three_steps(lambda *args: ops.adamw_(*args, 3, instruction_set), size, dtype)
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=2e-7)
    portable, _ = three_steps(lambda *args: ops.adamw_(*args, 1, "portable"), size, dtype)
    torch.testing.assert_close(ours, portable, rtol=0, atol=0)


@pytest.mark.usefixtures("either_implementation")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [17, 300_003])
def test_writing_the_weights_and_then_the_moments_changes_no_bit(size, dtype):
    for instruction_set in ops.instruction_sets():

        def in_halves(weight, remainder, mean, square, *rest, name=instruction_set):
            for writes, left_alone in (("weights", [mean, square]), ("moments", [weight])):
                before = [tensor.clone() for tensor in left_alone]
                ops.adamw_(weight, remainder, mean, square, *rest, 3, name, writes=writes)
                assert all(map(torch.equal, before, left_alone))

        torch.testing.assert_close(
            three_steps(in_halves, size, dtype)[0], three_steps(ops.adamw_, size, dtype)[0], rtol=0, atol=0
        )


@pytest.mark.usefixtures("either_implementation")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_update_of_the_store_leaves_a_graph_on_its_parameters_usable(dtype):
    stored, mean, square = torch.ones(64, dtype=dtype), torch.zeros(64), torch.zeros(64)
    parameter = torch.nn.Parameter(stored)
    parameter.data = stored.clone()  # as in a slot
    loss = (parameter * parameter).sum()
    master = stored.float() if dtype == torch.float16 else None
    ops.adamw_(stored, master, mean, square, torch.ones_like(stored), coefficients(1))
    loss.backward()
    assert (stored < 1).all() and (parameter.grad == 2).all()


def test_a_smaller_form_of_state_is_not_written_in_halves():
    weight, _, mean, square = buffers(torch.ones(64), torch.bfloat16)
    with pytest.raises(ValueError, match="cannot have only its weights written"):
        ops.adamw_(weight, None, mean, square, weight.clone(), coefficients(1), writes="weights")


@pytest.mark.usefixtures("either_implementation")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1, 17, 1_000_003])
def test_the_default_kernel_of_each_device_matches_torch(device, size, dtype):
    torch.testing.assert_close(*three_steps(ops.adamw_, size, dtype, device), rtol=1e-6, atol=2e-7)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gpu_gives_the_bits_of_the_cpu(dtype):
    torch.manual_seed(0)
    master, *gradients = torch.randn(4, 100_003)
    states = {device: buffers(master.to(device), dtype) for device in ("cpu", "cuda")}
    for device, state in states.items():
        for count, gradient in enumerate(gradients, start=1):
            ops.adamw_(*state, gradient.to(device, dtype), coefficients(count))
    torch.testing.assert_close(states["cuda"], states["cpu"], rtol=0, atol=0, check_device=False)


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1))
def test_a_bf16_and_its_remainder_hold_any_fp32_exactly(values):
    master = torch.tensor(values)
    weight, remainder, *_ = buffers(master, torch.bfloat16)
    assert torch.equal(join(weight, remainder).view(torch.int32), master.view(torch.int32))
    ties = master.view(torch.int32) & 0xFFFF == 0x8000
    assert torch.equal(weight[~ties], master.bfloat16()[~ties])


def test_python_threads_run_during_an_update():
    """The update starts at the front of the buffer and ends at its back, so another thread can catch it between."""
    size = 1 << 24
    state = buffers(torch.ones(size), torch.float32)
    mean, caught = state[2].numpy(), False
    worker = threading.Thread(target=ops.adamw_, args=(*state, torch.ones(size), coefficients(1), 1, "portable"))
    worker.start()
    while worker.is_alive():
        caught |= bool(mean[0] != 0 and mean[-1] == 0)
        time.sleep(0)
    assert caught


def test_buffers_that_do_not_match_are_refused():
    state = buffers(torch.ones(4), torch.float32)
    with pytest.raises(RuntimeError, match="gradient must be"):
        ops.adamw_(*state, torch.ones(3), coefficients(1))
    adamw_in_torch(*state, torch.ones(4), coefficients(1))
    assert state[0].tolist() == pytest.approx([1 - LR * DECAY - LR] * 4)
