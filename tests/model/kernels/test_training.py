"""Models with kernels train as their own code does, and a kernel that would not is left out."""

import dataclasses
import json
import re

import pytest
import torch

from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.job import base_model, identity, prepare
from framework.model.batch import MicroBatch
from framework.model.hf.source import skeleton
from framework.model.kernels import experts, linear_attention
from framework.model.transforms import isolation
from framework.model.transforms.kernels import chain_with_kernels
from tests.support.jobs import Job, assert_matches, tiny_config, tiny_model, train, train_plainly
from tests.support.launching import base_job, metrics, run_here

CPU = torch.device("cpu")
PACKED = Job(packed=96, rows=32, batch_size=4)
# With the usual small weights, A_log moves by so few units of its last place that one rounding is 7% of its update.
RAGGED = Job("qwen3_5_text", {"initializer_range": 0.2}, lengths=(4, 200), rows=12, length_multiple=64)
ARCHITECTURES = ["qwen3_5_moe_text", "bamba", "gpt_oss"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_rows_match_plain_pytorch(device, architecture):
    job = dataclasses.replace(PACKED, architecture=architecture)
    assert_matches(job, train(World(device), job), train_plainly(job))


def test_mamba_matches_plain_pytorch(device):
    job = Job("mamba", rows=12)
    assert_matches(job, train(World(device), job), train_plainly(job))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes",
    [{"architecture": name} for name in (*ARCHITECTURES, "gemma2")]
    + [{"architecture": "qwen3_moe", "router_loss": 0.1}, {"architecture": "mamba", "packed": None}],
    ids=lambda changes: changes["architecture"],
)
def test_compiled_in_bf16(changes, warnings_logged):
    job = dataclasses.replace(PACKED, dtype=torch.bfloat16, compiled=True, length_multiple=64, **changes)
    ours, theirs = train(World(torch.device("cuda", 0)), job), train_plainly(job)
    assert ours.losses == pytest.approx(theirs.losses, rel=5e-3)
    assert ours.norms == pytest.approx(theirs.norms, rel=2e-2)
    assert warnings_logged() == []


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_block_waits_for_the_host_on_a_gpu_without_a_grouped_matmul(architecture, monkeypatch):
    monkeypatch.setenv("HEADRACE_GROUPED_MM", "triton")
    device, ids = torch.device("cuda", 0), torch.arange(3, 131).view(2, 64)
    chain = chain_with_kernels(tiny_model(architecture).to(device, torch.bfloat16), device, compiled=False)
    feed = chain.feed(MicroBatch(ids, ids))
    hidden = chain.forward(0, feed, None)
    chain.sides(feed)
    torch.cuda.set_sync_debug_mode("error")
    try:
        output = chain.forward(1, feed, hidden)
        gradient, _ = chain.backward(1, feed, hidden, output)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert gradient.isfinite().all() and gradient.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [
        Job("qwen3_5_moe_text", router_loss=0.1, rows=6, length_multiple=24),
        dataclasses.replace(PACKED, architecture="bamba", length_multiple=96),
        dataclasses.replace(PACKED, architecture="gpt_oss", length_multiple=96),
        RAGGED,
    ],
    ids=["router loss", "state space", "sinks", "ragged delta net"],
)
def test_each_pass_compiles_as_one_graph(job, monkeypatch, warnings_logged):
    backend = torch._dynamo.lookup_backend("aot_eager_decomp_partition")
    monkeypatch.setattr("framework.model.compiler._backend", lambda tuned, saving: backend)
    monkeypatch.setattr("framework.model.blocks.differentiate", None)
    job = dataclasses.replace(job, compiled=True)
    assert_matches(job, train(World(CPU), job), train_plainly(job))
    assert warnings_logged() == []


def test_other_models_keep_their_own_code(monkeypatch):
    other, ids = tiny_model("qwen3_5_moe_text"), torch.arange(3, 20)[None]
    chain = chain_with_kernels(tiny_model("qwen3_5_moe_text"), CPU, compiled=False)
    monkeypatch.setattr(linear_attention, "_with_torch", None)
    monkeypatch.setattr(experts, "grouped_linear", None)
    assert other(ids, use_cache=False).logits.isfinite().all()
    with pytest.raises(TypeError, match="NoneType"):
        chain.model(ids, use_cache=False)


def forgetful(inputs, documents, own=linear_attention._with_torch):
    return own(inputs, documents + torch.arange(documents.shape[1]) // 64)


def with_a_wrong_gradient(inputs, documents, own=linear_attention._with_torch):
    return own([*inputs[:3], inputs[3].detach()], documents)


@pytest.mark.parametrize(
    ("architecture", "fault", "named"),
    [
        ("qwen3_5_text", (linear_attention, "_with_torch", forgetful), "gated delta rule is dropped.* the result is"),
        ("bamba", (linear_attention, "_with_torch", with_a_wrong_gradient), "scan is dropped.* the gradient of"),
        ("gpt_oss", (experts, "_spread_bias", lambda *_: 0), "experts is dropped.* off the model's own"),
    ],
)
def test_a_kernel_that_disagrees_is_dropped_with_one_warning(architecture, fault, named, monkeypatch, warnings_logged):
    monkeypatch.setattr(*fault)
    job = Job(architecture, rows=6)
    assert_matches(job, train(World(CPU), job), train_plainly(job))
    (warning,) = warnings_logged()
    assert re.search(named, warning)


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "qwen3_moe", "mamba"])
def test_the_trials_pass_in_bf16_with_no_word_from_transformers(device, architecture, warnings_logged, monkeypatch):
    said = []
    monkeypatch.setattr("transformers.integrations.hub_kernels.logger.warning_once", said.append)
    chain_with_kernels(skeleton(tiny_config(architecture), torch.bfloat16), device, compiled=False)
    assert warnings_logged() == [] and said == []


def test_kernels_can_be_turned_off(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(base_model, "chain_with_kernels", None)
    monkeypatch.setattr(isolation, "_use_variable_length", None)
    words, check = base_job(tmp_path, dataclasses.replace(PACKED, architecture="qwen3_moe"))
    check(run_here([*words, "model.kernels=false", "data.pack=true", "data.seq_len=96"]))


def test_an_export_names_no_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words, check = base_job(tmp_path, dataclasses.replace(PACKED, architecture="qwen3_5_moe_text"))
    check(run := run_here([*words, "data.pack=true", "data.seq_len=96"]))
    assert "headrace" not in json.dumps(json.loads((run / "model/config.json").read_text()))


def test_a_run_that_an_earlier_release_could_not_pack_goes_on_unpacked(tmp_path, monkeypatch, warnings_logged):
    monkeypatch.chdir(tmp_path)
    words, _ = base_job(tmp_path, Job("qwen3_5_text"))
    words += ["data.seq_len=48", "checkpoint.every=1"]
    unbroken = metrics(run_here([*words, "output_dir=unbroken"]))
    with monkeypatch.context() as earlier:
        earlier.setattr(identity, "_ASKED_TO_PACK", "unknown")
        earlier.setattr(prepare, "isolate_documents", lambda chain, kernels: False)
        run_here([*words, "data.pack=true", "train.steps=1"])
    run_here([*words, "data.pack=true", "train.steps=2"])
    resumed = metrics(run_here([*words, "data.pack=true"]))
    assert resumed[-1]["eval_loss"] == unbroken[-1]["eval_loss"]
    assert any("without packing" in warning for warning in warnings_logged())
    with pytest.raises(HeadraceError, match=r"data\.pack was false"):
        run_here([*words, "output_dir=unbroken", "data.pack=true"])
