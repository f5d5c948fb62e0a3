"""The wrapping of flash-linear-attention, with transformers' plain function standing in for the library's."""

import sys
import types

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from framework.model.hf.source import skeleton
from framework.model.kernels import fla
from framework.model.kernels.rebinding import plain_function
from framework.model.transforms import isolation, recurrent
from framework.model.transforms.kernels import chain_with_kernels
from tests.model.kernels.test_functions import assert_is_the_delta_rule, both_layouts, delta_rule_inputs
from tests.support.jobs import tiny_config

CPU = torch.device("cpu")


@pytest.fixture
def library(monkeypatch):
    def delta_rule(query, key, value, g, beta, scale):
        query, key = (tensor.repeat_interleave(value.shape[2] // key.shape[2], 2) for tensor in (query, key))
        own = plain_function(modeling_qwen3_5.torch_chunk_gated_delta_rule)
        return own(query * scale * key.shape[-1] ** 0.5, key, value, g, beta)

    module = types.SimpleNamespace(chunk_gated_delta_rule=delta_rule)
    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule"):
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(fla, "is_installed", lambda: True)
    for user in (recurrent, fla):
        monkeypatch.setattr(user, "has_bf16_kernels", lambda dtype, device: True)
    return module


@both_layouts
@pytest.mark.parametrize("compiled", [False, True])
def test_it_gives_the_librarys_gradients_and_keeps_documents_apart(library, bounds, compiled):
    torch.manual_seed(0)
    kernel = torch.compile(fla.gated_delta_rule, fullgraph=True, backend="aot_eager", disable=not compiled)
    assert_is_the_delta_rule(kernel, CPU, bounds, delta_rule_inputs())


def test_it_is_preferred(library, warnings_logged, caplog):
    chain_with_kernels(skeleton(tiny_config("qwen3_5_text"), torch.float32), CPU, compiled=False)
    assert "runs on flash-linear-attention" in caplog.text and warnings_logged() == []


def test_a_refusal_of_this_gpu_gives_one_warning_and_our_own_kernels(library, warnings_logged, caplog):
    def refuse(*args, **options):
        raise RuntimeError("This Triton is wrong on Hopper")

    library.chunk_gated_delta_rule = refuse
    chain_with_kernels(skeleton(tiny_config("qwen3_5_text"), torch.float32), CPU, compiled=False)
    (warning,) = warnings_logged()
    assert "Headrace's kernels" in warning and "wrong on Hopper" in warning
    assert "the gated delta rule" in caplog.messages[-1]


def test_a_library_that_mixes_documents_is_dropped(library, warnings_logged, monkeypatch):
    monkeypatch.setattr(fla, "_FORGET", 0.0)
    chain_with_kernels(skeleton(tiny_config("qwen3_5_text"), torch.float32), CPU, compiled=False)
    (warning,) = warnings_logged()
    assert "Headrace's kernels" in warning and "% off" in warning


def test_the_trials_of_a_model_do_without_it(library, warnings_logged, monkeypatch, caplog):
    """They run in fp32 on the CPU. Here bf16 stands for the GPU."""
    stand_in = library.chunk_gated_delta_rule

    def only_on_the_gpu(query, *args, **options):
        if query.dtype != torch.bfloat16:
            raise ValueError("Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)")
        return stand_in(query, *args, **options)

    library.chunk_gated_delta_rule = only_on_the_gpu
    monkeypatch.setattr(fla, "has_bf16_kernels", lambda dtype, device: dtype == torch.bfloat16)
    chain = chain_with_kernels(skeleton(tiny_config("qwen3_5_text"), torch.bfloat16), CPU, compiled=False)
    isolation.require_causal(chain)
    assert isolation.isolate_documents(chain)
    assert "runs on flash-linear-attention" in caplog.text and warnings_logged() == []
