"""Stock models count as known code, so the `Trainer` spends nothing on watching them."""

import functools

import pytest

from framework.model.tracing.custom import custom_code, is_custom
from tests.support.jobs import tiny_model


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2"])
def test_a_stock_model_has_no_custom_code(architecture):
    assert not [code for module in tiny_model(architecture).modules() for code in custom_code(module)]


@pytest.mark.parametrize("name", ["kernels", "kernels.mine", "torchy", "__main__"])
def test_a_users_module_is_custom_whatever_its_name_resembles(name):
    scope = {"__name__": name}
    exec("def forward(): pass", scope)
    assert is_custom(scope["forward"]) and is_custom(functools.partial(scope["forward"]))
