"""Each kernel's result and gradients, against transformers' own function in fp32. On the GPU, kernels run in bf16."""

import itertools
import types

import pytest
import torch
import transformers
from transformers.models.bamba import modeling_bamba
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.mamba import modeling_mamba
from transformers.models.qwen3_5 import modeling_qwen3_5

from framework.model.kernels import convolution, grouped, recurrences, selective_scan
from framework.model.kernels.rebinding import plain_function
from framework.model.transforms import attention

LENGTH = 200
WHOLE_ROWS, PACKED = [0, 200, 400], [0, 1, 64, 70, 73, 200, 330, 400]
both_layouts = pytest.mark.parametrize("bounds", [WHOLE_ROWS, PACKED], ids=["whole rows", "packed"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_gradients(device, own, kernel, inputs):
    dtype, tolerance = (torch.bfloat16, 1.5e-2) if device.type == "cuda" else (torch.float32, 2e-5)

    def results(function, dtype):
        leaves = [tensor.bfloat16().to(device, dtype).requires_grad_() for tensor in inputs]
        output = function(*leaves)
        incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output)
        return [output.detach(), *torch.autograd.grad(output, leaves, incoming)]

    pairs = zip(results(kernel, dtype), results(own, torch.float32), strict=True)
    errors = [float((found - wanted).norm() / wanted.norm()) for found, wanted in pairs]
    assert all(error < tolerance for error in errors), errors


def by_document(function, bounds, *by_token):
    """Calls the function on each document alone. The tensors are rows x tokens x more."""
    flat = [tensor.flatten(0, 1)[None] for tensor in by_token]
    parts = [function(*(tensor[:, start:end] for tensor in flat)) for start, end in itertools.pairwise(bounds)]
    return torch.cat(parts, 1)[0].unflatten(0, (-1, LENGTH))


def as_tensor(bounds, device):
    return None if bounds is WHOLE_ROWS else torch.tensor(bounds, dtype=torch.int32, device=device)


def delta_rule_inputs(keys=32, values=48):
    sizes = [(4, keys), (4, keys), (4, values)]
    gates = [-torch.rand(2, LENGTH, 4) * torch.tensor([0.01, 0.05, 0.3, 8]), torch.rand(2, LENGTH, 4)]
    return [torch.randn(2, LENGTH, *size) for size in sizes] + gates


def assert_is_the_delta_rule(kernel, device, bounds, inputs):
    own = plain_function(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    assert_same_gradients(
        device,
        lambda *tensors: by_document(lambda *part: own(*part, use_qk_l2norm_in_kernel=True)[0], bounds, *tensors),
        lambda *tensors: kernel(*tensors, use_qk_l2norm_in_kernel=True, cu_seqlens=as_tensor(bounds, device))[0],
        inputs,
    )


@both_layouts
@pytest.mark.parametrize(("keys", "values"), [(128, 128), (64, 32), (24, 40), (256, 16)])
def test_the_gated_delta_rule(device, bounds, keys, values):
    assert_is_the_delta_rule(recurrences.gated_delta_rule, device, bounds, delta_rule_inputs(keys, values))


def test_the_delta_rule_stays_finite_for_a_run_of_like_keys(device):
    query, key, value, g, beta = delta_rule_inputs()
    inputs = [query, key[:, :1].expand_as(key), value, g * 0, beta * 0 + 1]
    inputs = [tensor.to(device, torch.bfloat16) for tensor in inputs]
    own = plain_function(modeling_qwen3_5.torch_chunk_gated_delta_rule)
    wanted = own(*(tensor.float() for tensor in inputs), use_qk_l2norm_in_kernel=True)[0]
    found = recurrences.gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]
    assert (found - wanted).norm() < 3e-2 * wanted.norm()


@both_layouts
@pytest.mark.parametrize(("width", "state"), [(8, 16), (64, 256)])
def test_the_state_space_scan(device, bounds, width, state):
    own = plain_function(modeling_bamba.mamba2_chunk_scan)
    by_token = [torch.randn(2, LENGTH, *size) for size in ((4, width), (4,), (2, state), (2, state))]

    def call(function, x, dt, B, C, A, D, bias, **options):
        return function(x, dt, A, B, C, chunk_size=16, D=D, dt_bias=bias, dt_softplus=True, **options)

    assert_same_gradients(
        device,
        lambda *tensors: by_document(lambda *part: call(own, *part, *tensors[4:]), bounds, *tensors[:4]),
        lambda *tensors: call(recurrences.state_space_scan, *tensors, cu_seq_lens_q=as_tensor(bounds, device)),
        [*by_token, -torch.tensor([0.01, 0.05, 0.3, 4]), torch.randn(4), torch.randn(4)],
    )


def test_the_selective_scan(device):
    by_channel, by_feature = ([torch.randn(2, size, LENGTH) for _ in range(2)] for size in (40, 12))
    inputs = [*by_channel, -(torch.rand(40, 12) ** 4), *by_feature, torch.randn(40), torch.randn(2, 40, LENGTH)]
    own, kernel = plain_function(modeling_mamba.mamba_selective_scan), selective_scan.selective_scan
    assert_same_gradients(
        device,
        lambda *tensors: own(*tensors, delta_softplus=True),
        lambda *tensors: kernel(*tensors, delta_softplus=True),
        [*inputs, torch.randn(40)],
    )


@both_layouts
def test_the_short_convolution(device, bounds):
    own, kernel = plain_function(modeling_qwen3_5.causal_conv1d_fn), convolution.causal_convolution
    assert_same_gradients(
        device,
        lambda x, *weights: by_document(lambda part: own(part.mT, *weights, "silu").mT, bounds, x),
        lambda x, *weights: kernel(x.mT, *weights, "silu", cu_seq_lens_q=as_tensor(bounds, device)).mT,
        [torch.randn(2, LENGTH, 24), torch.randn(24, 4), torch.randn(24)],
    )


@both_layouts
@pytest.mark.parametrize(
    ("width", "window", "cap"),
    [(64, None, None), (64, 50, None), (256, None, 2.0), (72, 50, 2.0), (512, None, 0)],
    ids=["sinks", "sinks in a window", "soft cap", "soft cap in a window", "wide heads"],
)
def test_attention(device, bounds, width, window, cap):
    has_sinks = cap is None
    eager = (modeling_gpt_oss if has_sinks else modeling_gemma2).eager_attention_forward

    def own(sinks, *document):
        tokens = torch.arange(document[0].shape[1], device=device)
        behind = tokens[:, None] - tokens
        mask = torch.where((behind >= 0) & (behind < (window or LENGTH)), 0, -torch.inf)
        module = types.SimpleNamespace(num_key_value_groups=2, sinks=sinks, training=False)
        heads_first = (tensor.transpose(1, 2) for tensor in document)
        return eager(module, *heads_first, mask, scaling=width**-0.5, softcap=cap or None)[0]

    def kernel(query, key, value, sinks=None):
        attend = transformers.AttentionInterface()[attention.NAME]
        documents = {"cu_seq_lens_q": torch.tensor(bounds, dtype=torch.int32, device=device), "max_length_q": LENGTH}
        heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return attend(None, *heads_first, None, sliding_window=window, s_aux=sinks, softcap=cap, **documents)[0]

    assert_same_gradients(
        device,
        lambda query, key, value, sinks=None: by_document(lambda *part: own(sinks, *part), bounds, query, key, value),
        kernel,
        [torch.randn(2, LENGTH, heads, width) for heads in (4, 2, 2)] + [torch.randn(4) + 2] * has_sinks,
    )


@pytest.mark.parametrize("backend", ["native", "triton"])
@pytest.mark.parametrize("outputs_first", [True, False])
@pytest.mark.parametrize(("inputs", "outputs"), [(200, 136), (136, 16), (3, 50)])
def test_grouped_products(device, monkeypatch, backend, outputs_first, inputs, outputs):
    monkeypatch.setenv("HEADRACE_GROUPED_MM", backend)
    sizes = [0, 130, 1, 0, 269, 0]
    ends = torch.tensor(sizes, device=device).cumsum(0).int()

    def own(rows, weights):
        matrices = weights.mT if outputs_first else weights
        return torch.cat([part @ matrix for part, matrix in zip(rows.split(sizes), matrices, strict=True)])

    shape = (outputs, inputs) if outputs_first else (inputs, outputs)
    assert_same_gradients(
        device,
        own,
        lambda rows, weights: grouped.grouped_linear(rows, weights, ends, outputs_first),
        [torch.randn(400, inputs), torch.randn(len(sizes), *shape)],
    )
