import pytest
import torch
from torch import nn

from framework.store.layout import Layout
from framework.store.state import State


@pytest.mark.parametrize(
    ("dtype", "trainable", "size"), [(torch.bfloat16, True, 14), (torch.float32, True, 16), (torch.bfloat16, False, 2)]
)
def test_host_bytes_for_each_parameter(dtype, trainable, size):
    layout = Layout.of({"w": nn.Parameter(torch.empty(64, 10, dtype=dtype), trainable)})
    assert State.on_host(layout, pin=False).weights.untyped_storage().nbytes() == 640 * size


@pytest.mark.parametrize("stored_as", [torch.float32, torch.float16, torch.bfloat16])
def test_a_master_weight_keeps_all_the_bits_of_any_source(device, stored_as):
    torch.manual_seed(0)
    values = {"norm": torch.randn(7).to(device, stored_as), "matrix": torch.randn(900, 700).to(device, stored_as).t()}
    state = State.on_host(
        Layout.of({name: nn.Parameter(value.bfloat16()) for name, value in values.items()}), pin=False
    )
    for name, value in values.items():
        state.write(name, value)
    assert all(
        torch.equal(state.layout.views(state.masters())[name], value.float().cpu()) for name, value in values.items()
    )
