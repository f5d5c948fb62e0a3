import contextlib
import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import compile_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from framework.distributed.world import World
from framework.engine.builder import build_engine
from framework.model.batch import MicroBatch, TokenFeed
from framework.model.compiler import Compiled
from framework.model.hf.source import skeleton
from framework.model.tokens import TokenChain
from framework.objectives.supervised import Supervised
from tests.support.faults import placing
from tests.support.jobs import VOCABULARY, Job, assert_matches, finish, tiny_config, tiny_model, train, train_plainly

CPU = torch.device("cpu")


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_recomputation_replays_dropout(device, compiled, warnings_logged):
    """With other masks, the gradient would not be that of the loss that the forward pass found."""
    job = Job(
        "gpt2", {"resid_pdrop": 0.3, "attn_pdrop": 0.3, "embd_pdrop": 0.3, "n_layer": 2}, rows=2, compiled=compiled
    )
    (batches,) = job.steps()
    with job.engine(World(device)) as engine:

        def loss_after_moving(distance):
            engine._optimizer.take()
            engine.steps = 0
            for bundle, state in engine.states.items():
                state.weights.add_(direction[bundle], alpha=distance)
            return engine.step(batches, 0).loss

        first = engine.step(batches, 0)
        direction = {bundle: state.gradient / first.grad_norm for bundle, state in engine.states.items()}
        assert engine.step(batches, 0).loss != first.loss  # the next step has other masks
        slope = (loss_after_moving(1e-3) - loss_after_moving(-2e-3)) / 2e-3
    assert slope == pytest.approx(first.grad_norm, rel=2e-3)
    assert warnings_logged() == []


class Normalized(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp, self.norm = mlp, nn.BatchNorm1d(32)

    def forward(self, hidden):
        return self.mlp(self.norm(hidden.transpose(1, 2)).transpose(1, 2))


def test_running_statistics_are_updated_once_for_each_micro_batch(device):
    job = Job()
    plain, model = job.model(), skeleton(tiny_config(), torch.float32)
    for each in (plain, model):
        each.model.layers[1].mlp = Normalized(each.model.layers[1].mlp)
    values, batches = copy.deepcopy(plain.state_dict()), job.steps()[0]
    chain = TokenChain(model, device, compiled=False)
    engine = build_engine(
        chain,
        Supervised(chain.compiled),
        lambda names: [(name, values[name]) for name in names],
        World(device),
        job.settings(),
    )
    with contextlib.closing(engine):
        engine.step(batches, job.lr)
    for batch in batches:
        plain(input_ids=batch.input_ids)
    ours, theirs = (dict(each.model.layers[1].named_buffers()) for each in (model, plain))
    assert ours["mlp.norm.num_batches_tracked"] == 3
    torch.testing.assert_close(ours, theirs, check_device=False)


def test_a_parameters_gradient_is_never_a_view_of_the_outputs():
    """That one's slot is reused while the parameter's waits to be summed."""
    model = tiny_model()
    block = model.model.layers[0]
    block.shift = nn.Parameter(torch.zeros(32))
    block.mlp.register_forward_hook(lambda mlp, args, output: output + block.shift.view(1, 1, -1))
    ids, hidden = torch.ones(1, 1, dtype=torch.int64), torch.randn(1, 1, 32)
    chain = TokenChain(model, CPU, compiled=False)
    feed, gradient = TokenFeed.of(MicroBatch(ids, ids), CPU), torch.ones_like(hidden)
    chain.forward(1, feed, hidden)
    part = chain.backward(1, feed, hidden, gradient)[1]["model.layers.0.shift"]
    gradient.zero_()
    assert part.tolist() == [1] * 32


class LogitRows(TorchDispatchMode):
    """Notes the most rows of any tensor that is as wide as the vocabulary."""

    most = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            if torch.is_tensor(leaf) and VOCABULARY in leaf.shape:
                self.most = max(self.most, leaf.numel() // VOCABULARY)
        return result


def test_logits_exist_only_a_chunk_at_a_time(device):
    job = Job(changes={"num_hidden_layers": 1}, rows=200, batch_size=200, micro_batch_size=200, lengths=(100, 100))
    assert job.steps()[0][0].targets > 2 * 4096
    with job.engine(World(device)) as engine, LogitRows() as rows:
        outcome = finish(engine, job)
    assert rows.most == 4096
    assert_matches(job, outcome, train_plainly(job))


def test_compiled_blocks_match_and_share_a_few_graphs(device, warnings_logged):
    job = Job("qwen3", tied=True, rows=24, compiled=True, length_multiple=8)
    torch.compiler.reset()
    counters.clear()
    assert_matches(job, train(World(device), job), train_plainly(job))
    graphs = counters["stats"]["unique_graphs"]
    # Forward, backward and the loss, in training and in evaluation, first for one shape and then for any.
    assert 3 <= graphs <= 8
    train(World(device), dataclasses.replace(job, rows=60))
    assert counters["stats"]["unique_graphs"] == graphs
    assert warnings_logged() == []


def test_a_block_that_cannot_be_compiled_says_so_and_still_matches(warnings_logged, monkeypatch):
    job = Job(compiled=True)
    kind = type(job.model().model.layers[0].mlp)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: torch._dynamo.graph_break() or forward(self, x))
    monkeypatch.setattr("framework.objectives.cross_entropy.Compiled", lambda *args: Compiled(*args[:3], enabled=False))
    torch.compiler.reset()
    assert_matches(job, train(World(CPU), job), train_plainly(job))
    assert [warning.partition(",")[0] for warning in warnings_logged()] == [
        "torch.compile gave up on the blocks",
        "torch.compile gave up on the blocks' backward pass",
    ]


def test_a_kept_block_whose_backward_graph_cannot_be_compiled_runs_eagerly(device, warnings_logged, monkeypatch):
    compile_graph = compile_fx._compile_fx_inner

    def failing_backward(*args, **options):
        if options.get("is_backward"):
            raise RuntimeError("no kernel for this")
        return compile_graph(*args, **options)

    job = Job(compiled=True, rows=6, policy="resident")
    monkeypatch.setattr(compile_fx, "_compile_fx_inner", failing_backward)
    monkeypatch.setattr("framework.objectives.cross_entropy.Compiled", lambda *args: Compiled(*args[:3], enabled=False))
    torch.compiler.reset()
    keeping = placing(resident=lambda request: request.bundles, kept=lambda request: request.blocks)
    with keeping, torch._functorch.config.patch(enable_autograd_cache=False):
        assert_matches(job, train(World(device), job), train_plainly(job))
    (warning,) = warnings_logged()
    assert warning.startswith("torch.compile gave up on the blocks") and "no kernel for this" in warning


def test_side_arguments_need_no_weights():
    job = Job("gemma2")
    plain, batch, seen = job.model(), job.steps()[0][0], []
    for block in plain.model.layers:
        block.register_forward_pre_hook(lambda block, args, kwargs: seen.append(kwargs), with_kwargs=True)
    model = skeleton(plain.config, torch.float32)
    plain.set_attn_implementation(model.config._attn_implementation)  # which settles the form of the mask
    plain(input_ids=batch.input_ids, use_cache=False)
    sides = TokenChain(model, CPU, compiled=False).sides(TokenFeed.of(batch, CPU))
    assert seen[0]["attention_mask"] is not None
    for side, kwargs in zip(sides, seen, strict=True):
        assert side.kwargs.keys() == kwargs.keys()
        for ours, theirs in zip(tree_leaves(side.kwargs), tree_leaves(kwargs), strict=True):
            assert torch.equal(ours, theirs) if torch.is_tensor(ours) else ours == theirs


def test_only_the_side_arguments_read_a_value_from_the_device():
    """Such a read waits behind every queued transfer."""
    reads = []

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            reads.extend([function] * (function is torch.ops.aten._local_scalar_dense.default))
            return function(*args, **(kwargs or {}))

    job = Job(policy="resident")
    with job.engine(World(CPU)) as engine, Reads():
        feed = TokenFeed.of(job.steps()[0][0], CPU)
        engine.chain.sides(feed)
        assert reads
        reads.clear()
        engine.objective.score(engine.chain, feed, engine.chain.forward(1, feed, engine.chain.forward(0, feed, None)))
    assert not reads


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2"])
def test_running_the_stem_leaves_other_models_masks_alone(architecture):
    model, other, ids = tiny_model(architecture), tiny_model(architecture), torch.arange(3, 9)[None]
    packed = {"input_ids": ids, "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]), "use_cache": False}
    wanted, meanwhile = other(**packed).logits, []
    chain, implementation = TokenChain(model, CPU, compiled=False), model.config._attn_implementation
    feed = chain.feed(MicroBatch(ids, ids))
    model.get_input_embeddings().register_forward_hook(lambda *_: meanwhile.append(other(**packed).logits))
    chain.forward(0, feed, None)
    assert torch.equal(meanwhile[0], wanted) and model.config._attn_implementation == implementation
