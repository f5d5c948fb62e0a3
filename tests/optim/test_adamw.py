import pytest
import torch
from torch import nn

from framework.optim.adamw import AdamW, AdamWConfig
from framework.store.layout import Layout
from framework.store.state import State


def state_of(parameters, dtype, device=None):
    layout = Layout.of({name: nn.Parameter(value.to(dtype)) for name, value in parameters.items()})
    state = State.on_device(layout, device) if device else State.on_host(layout, pin=False)
    for name, value in parameters.items():
        state.write(name, value)
    return state


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("resident", [False, True])
def test_a_thousand_tiny_updates_add_up(device, dtype, resident):
    state = state_of({"w": torch.ones(3, 5)}, dtype, device if resident else None)
    optimizer = AdamW(AdamWConfig(weight_decay=0), {0: state})
    state.gradient.fill_(0.5)
    for _ in range(1000):
        optimizer.queue(1e-6, 1.0, ["w"])
        optimizer.flush()
    # Just below 1, fp32 moves in steps of 6e-8, so each update of 1e-6 is rounded by 1.3%.
    assert (1 - state.layout.views(state.masters())["w"]).flatten().tolist() == pytest.approx([1e-3] * 15, rel=0.02)


def test_decay_and_missing_gradients_are_treated_as_in_torch():
    torch.manual_seed(0)
    plain = {"bias": torch.randn(5), "often": torch.randn(3, 5), "seldom": torch.randn(7, 2)}
    state = state_of(plain, torch.float32)
    ours = AdamW(AdamWConfig(weight_decay=0.5), {0: state})
    groups = [{"params": [plain["often"], plain["seldom"]], "weight_decay": 0.5}, {"params": [plain["bias"]]}]
    theirs = torch.optim.AdamW(groups, lr=0.1, weight_decay=0)
    for names in (["bias", "often"], list(plain), ["often"], list(plain)):
        state.gradient.normal_()
        for name, gradient in state.layout.views(state.gradient).items():
            plain[name].grad = gradient.clone() if name in names else None
        theirs.step()
        ours.queue(0.1, 1.0, names)
        ours.flush()
        ours.flush()
    torch.testing.assert_close(state.layout.views(state.masters()), plain)
