"""Packed documents train as they would alone."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.gemma2 import modeling_gemma2

from framework.data.batching.packing import Packed
from framework.data.batching.steps import Batching
from framework.data.rows import Row
from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.model.batch import MicroBatch
from framework.model.hf.source import skeleton
from framework.model.tokens import TokenChain
from framework.model.transforms.attention import is_variable_length
from framework.model.transforms.isolation import avoid_masks, isolate_documents, require_causal
from framework.ops.torch_private import graphs_compiled
from tests.support.jobs import Job, assert_matches, merged, tiny_config, tiny_model, train, train_plainly
from tests.support.launching import base_job, metrics, run_here

CPU = torch.device("cpu")
PACKED = Job(packed=48, rows=24, batch_size=3)


@given(st.lists(st.integers(1, 20), max_size=400))
def test_every_document_is_packed_once_and_few_rows_are_wasted(lengths):
    packed = Packed(range(len(lengths)), np.array(lengths, int), np.arange(len(lengths)), 20)
    rows = [packed[at] for at in range(len(packed))]
    assert sorted(document for row in rows for document in row) == list(range(len(lengths)))
    sizes = [sum(lengths[document] for document in row) for row in rows]
    assert max(sizes, default=0) <= 20 and sum(size <= 10 for size in sizes) <= 1
    assert packed.most_documents == max(map(len, rows), default=0)


def test_no_document_predicts_the_next_and_positions_start_again():
    first, second = (Row(np.array(ids), np.array(ids)) for ids in ([5, 6, 7], [8, 9]))
    (step,) = Batching(2, 2, 9, multiple=4, documents=2, longest=3).steps([[first, second]], 1)
    (batch,) = step.batches
    assert batch.labels.tolist() == [[5, 6, 7, -100, 9, -100, -100, -100, -100], [-100] * 9]
    assert batch.position_ids.tolist() == [[0, 1, 2, 0, 1, 0, 1, 2, 0], [0, 1, 2] * 3]
    assert (step.tokens, step.pairs, batch.targets, int(batch.real.sum())) == (5, 13, 3, 5)


@pytest.mark.parametrize(("architecture", "ranks"), [("llama", 2), ("mistral", 1), ("gemma2", 1), ("gpt2", 1)])
def test_packed_rows_match_plain_pytorch(on_ranks, device, architecture, ranks):
    """With a window, with a soft cap, and with learned positions."""
    job = dataclasses.replace(PACKED, architecture=architecture)
    assert job.batching.documents >= 4
    assert_matches(job, merged(on_ranks(ranks, device, train, job)), train_plainly(job))


@pytest.mark.parametrize(("architecture", "variable_length"), [("mistral", True), ("gemma2", True), ("phimoe", False)])
def test_changing_a_document_leaves_its_neighbour_as_it_was(device, architecture, variable_length):
    chain = TokenChain(tiny_model(architecture).to(device, torch.bfloat16), device, compiled=False)
    assert isolate_documents(chain) and is_variable_length(chain.model) == variable_length

    def logits(first):
        documents = [Row(np.array(ids), np.array(ids)) for ids in (first, [9, 8, 7, 6])]
        ((batch,),) = (step.batches for step in Batching(1, 1, 8, documents=2, longest=4).steps([documents], 1))
        feed = chain.feed(batch)
        return chain.model(input_ids=feed.input_ids, use_cache=False, **feed.inputs).logits[0]

    one, other = logits([3, 4, 5]), logits([10, 11, 12])
    assert torch.equal(one[3:], other[3:]) and not torch.equal(one[:3], other[:3])


@pytest.mark.gpu
@pytest.mark.parametrize(("architecture", "compiled"), [("mistral", False), ("mistral", True), ("qwen3", True)])
def test_the_kernel_matches_autocast_and_is_compiled_only_at_the_start(architecture, compiled, warnings_logged):
    job = dataclasses.replace(
        PACKED, architecture=architecture, dtype=torch.bfloat16, compiled=compiled, length_multiple=8, batch_size=4
    )
    world = World(torch.device("cuda", 0))
    assert_matches(job, train(world, job), train_plainly(job), figures=5e-3, update=0.1)
    with (longer := dataclasses.replace(job, rows=90)).engine(world) as engine:
        graphs = graphs_compiled()
        for batches in longer.steps():
            engine.step(batches, job.lr)
        assert graphs_compiled() == graphs
    assert warnings_logged() == []


@pytest.mark.parametrize(("architecture", "layer"), [("mamba", "block 0"), ("roberta", "the stem")])
def test_packing_is_turned_off_where_state_or_positions_would_carry_over(architecture, layer, warnings_logged):
    model = skeleton(tiny_config(architecture), torch.float32)
    assert not isolate_documents(TokenChain(model, CPU, compiled=False))
    (warning,) = warnings_logged()
    assert warning.startswith("Packing is off") and f"in {layer}," in warning
    assert not is_variable_length(model)


def test_a_window_that_is_only_in_the_mask_is_kept():
    job = dataclasses.replace(PACKED, architecture="phimoe")
    assert_matches(job, train(World(CPU), job), train_plainly(job))


@pytest.mark.parametrize("architecture", ["mistral", "gpt_oss"])
def test_long_rows_with_a_window_need_no_mask(device, architecture):
    chain, ids = TokenChain(tiny_model(architecture).to(device), device, compiled=False), torch.arange(3, 23)[None]
    wanted = chain.model(ids.to(device)).logits
    avoid_masks(chain, 20)
    feed = chain.feed(MicroBatch(ids, ids))
    assert all(side.kwargs["attention_mask"] is None for side in chain.sides(feed))
    torch.testing.assert_close(chain.model(feed.input_ids, use_cache=False, **feed.inputs).logits, wanted)


def test_attention_that_stays_eager_says_so(warnings_logged):
    model = skeleton(tiny_config("gpt_oss", attention_dropout=0.1), torch.float32)
    avoid_masks(TokenChain(model, CPU, compiled=False), 4)
    (warning,) = warnings_logged()
    assert "Attention is not fused" in warning and "dropout beside sinks" in warning


def test_a_soft_cap_that_the_model_keeps_to_itself_is_not_lost(monkeypatch, warnings_logged):
    own = modeling_gemma2.eager_attention_forward
    monkeypatch.setattr(
        modeling_gemma2, "eager_attention_forward", lambda *args, **options: own(*args, **options | {"softcap": 0.5})
    )
    model = skeleton(tiny_config("gemma2"), torch.float32)
    avoid_masks(TokenChain(model, CPU, compiled=False), 20)
    (warning,) = warnings_logged()
    assert "another result than the model's own" in warning and not is_variable_length(model)


def test_a_model_that_looks_ahead_without_saying_so_is_refused():
    model = skeleton(tiny_config(), torch.float32)
    require_causal(TokenChain(model, CPU, compiled=False))
    model.model.layers[0].mlp.register_forward_hook(lambda mlp, args, output: output - output.mean(1, keepdim=True))
    with pytest.raises(HeadraceError, match=r"In block 0 .* changed by later ones"):
        require_causal(TokenChain(model, CPU, compiled=False))


def test_the_config_packs_training_and_evaluation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words, check = base_job(tmp_path, PACKED)
    check(run := run_here([*words, "data.pack=true", "data.seq_len=48"]))
    assert sum(line.get("tokens", 0) for line in metrics(run)) == sum(len(row.input_ids) for row in PACKED.data())
