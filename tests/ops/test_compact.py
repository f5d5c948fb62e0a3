"""AdamW over 8-bit moments and stochastically rounded weights."""

import pytest
import torch

from framework import ops
from framework.ops.arithmetic import join
from framework.ops.compact import compact_adamw_in_torch, decode
from framework.store.layout import Entry, Layout
from framework.store.state import Form, State
from tests.ops.test_adamw import coefficients

FORMS = pytest.mark.parametrize(
    ("dtype", "form"),
    [
        (torch.float32, Form(eight_bit=True)),
        (torch.bfloat16, Form(eight_bit=True)),
        (torch.bfloat16, Form(stochastic=True)),
        (torch.bfloat16, Form(eight_bit=True, stochastic=True)),
    ],
    ids=["fp32 8bit", "8bit", "stochastic", "both"],
)


def state_of(values, dtype, form, device="cpu"):
    count = len(values)
    state = State.on_device(Layout(dtype, True, (Entry("w", (count,), 0, count),), count), torch.device(device), form)
    state.write("w", values)
    return state


def update(state, k, noise, *how):
    ops.adamw_(*state.operands(slice(None)), k, *how, scales=state.scales, noise=noise)


def three_steps(step, dtype, form, device="cpu", count=64 * 4099):
    """Gradients span eight powers of ten, and some blocks have none."""
    torch.manual_seed(0)
    state = state_of(torch.randn(count), dtype, form, device)
    for number in (1, 2, 3):
        state.gradient.copy_(torch.randn(count) * 10 ** (-8 * torch.rand(count)) * (torch.arange(count) % 999 > 200))
        step(state, coefficients(number), 2**32 - 5000 * number)
    return {name: tensor.cpu() for name, tensor in vars(state).items() if torch.is_tensor(tensor)}


@FORMS
def test_all_instruction_sets_give_the_same_bits_and_torch_nearly(dtype, form):
    results = [three_steps(lambda *a, name=name: update(*a, 2, name), dtype, form) for name in ops.instruction_sets()]
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
    theirs = three_steps(lambda s, *a: compact_adamw_in_torch(*s.operands(slice(None)), s.scales, *a), dtype, form)
    moments = ("mean", "square", "scales") if form.eight_bit else ("mean", "square")
    assert all(torch.equal(results[0][name], theirs[name]) for name in moments)
    # torch's square root may differ in the last bit, which now and then decides a stochastic rounding.
    ours, theirs = (join(each["weights"], each.get("remainder")).float() for each in (results[0], theirs))
    assert (~torch.isclose(ours, theirs, rtol=1e-6, atol=2e-7)).sum() <= (10 if form.stochastic else 0)


@pytest.mark.gpu
@FORMS
def test_the_gpu_gives_the_bits_of_the_cpu(dtype, form):
    torch.testing.assert_close(
        three_steps(update, dtype, form, "cuda"), three_steps(update, dtype, form), rtol=0, atol=0
    )


@pytest.mark.usefixtures("either_implementation")
@FORMS
def test_a_thousand_tiny_updates_add_up(device, dtype, form):
    """Each stochastic weight moves by whole steps of bf16, so only their mean can be right."""
    state = state_of(torch.ones(64 * 256), dtype, form, device)
    state.gradient.fill_(0.3)
    for count in range(1, 1001):
        k = coefficients(count)._replace(beta2=0.999, rest2=0.001, keep=1, unbias=(1 - 0.999**count) ** -0.5)
        update(state, k._replace(step=1e-6 / (1 - 0.9**count)), count << 20)
    assert (1 - state.masters()).mean().item() == pytest.approx(1e-3, rel=0.05)


def test_8_bit_moments_follow_the_exact_ones_without_bias():
    torch.manual_seed(0)
    sizes = 10 ** (-3 * torch.rand(64 * 64))
    small, exact = (state_of(torch.zeros(len(sizes)), torch.float32, Form(eight_bit)) for eight_bit in (True, False))
    for count in range(1, 2001):
        gradient = (torch.randn(len(sizes)) + 1) * sizes * (1 if count < 1000 else 0.3)
        for state in (small, exact):
            state.gradient.copy_(gradient)
            update(state, coefficients(count)._replace(beta2=0.999, rest2=0.001), count << 20)
    mean, square = decode(small.mean, small.square, small.scales)
    for ratio in (mean / exact.mean, (square / exact.square).sqrt()):
        assert ratio.median().item() == pytest.approx(1, abs=0.03)
        assert (ratio - 1).abs().quantile(0.9) < 0.3
