"""The engine gives the result of plain PyTorch."""

import dataclasses
import math

import pytest
import torch
import transformers

from framework.distributed.world import World
from framework.errors import HeadraceError
from framework.model.batch import MicroBatch
from framework.plan.program import Kind
from tests.support.faults import offloading
from tests.support.jobs import Job, assert_matches, finish, masters, merged, same_bits, train, train_plainly
from tests.support.sweeps import sweep

CPU = torch.device("cpu")
POLICIES = ["resident", "on_demand", "prefetch", "direct", "auto"]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("ranks", "policy"), sweep([1, 2, 3], POLICIES))
def test_matches_plain_pytorch(on_ranks, device, ranks, policy, tied):
    """Micro-batches differ in length, the last step is short and ends in a smaller one, and every step is clipped."""
    job = Job(policy=policy, tied=tied)
    plain = train_plainly(job)
    assert min(plain.norms) > job.clip_norm
    assert len({batch.input_ids.shape for batch in job.steps()[-1]}) == 3
    assert_matches(job, merged(on_ranks(ranks, device, train, job)), plain)


@pytest.mark.parametrize("micro_batch_size", [1, 4, 6, 100])
def test_any_number_of_micro_batches_works_with_three_ranks(on_ranks, device, micro_batch_size):
    job = Job(micro_batch_size=micro_batch_size, rows=13)
    assert_matches(job, merged(on_ranks(3, device, train, job)), train_plainly(job))


@pytest.mark.parametrize(
    "job",
    [
        Job("qwen3", clip_norm=None),
        Job("gpt2", tied=True),
        Job("gemma2", tied=True),
        Job("mixtral"),
        Job(frozen="mlp"),
        Job(frozen="embed_tokens"),
        Job(length_multiple=8),
    ],
    ids=["unclipped", "learned positions", "soft cap", "experts", "frozen part", "frozen stem", "padded"],
)
def test_other_models_and_settings_match(on_ranks, device, job):
    assert_matches(job, merged(on_ranks(2, device, train, job)), train_plainly(job))


@pytest.mark.parametrize(("ranks", "policy"), [(1, "resident"), (1, "prefetch"), (2, "on_demand"), (3, "prefetch")])
def test_bf16_matches_autocast(on_ranks, device, ranks, policy):
    """bf16 has 8 bits, so single values are good to 0.4%."""
    job = Job(dtype=torch.bfloat16, policy=policy, tied=True)
    assert_matches(job, merged(on_ranks(ranks, device, train, job)), train_plainly(job), figures=5e-3, update=0.1)


def test_in_bf16_the_policy_and_the_ranks_change_no_bit(on_ranks):
    job = Job(dtype=torch.bfloat16, clip_norm=None)
    alone = train(World(CPU), dataclasses.replace(job, policy="resident"))
    piped = merged(on_ranks(3, CPU, train, dataclasses.replace(job, owners=[0, 1, 2, 0, 1])))
    assert all(torch.equal(weight, piped.weights[name]) for name, weight in alone.weights.items())


def train_and_export(world, job, folder):
    with job.engine(world) as engine:
        outcome = finish(engine, job)
        engine.export(folder)
        entries = [entry for state in engine.states.values() for entry in state.layout.entries]
        return outcome, sum(entry.stop - entry.start for entry in entries if "embed_tokens" in entry.name)


@pytest.mark.parametrize("policy", ["resident", "prefetch"])
def test_weights_tied_across_ranks_are_stored_once_and_export_tied(on_ranks, device, policy, tmp_path):
    job = Job(tied=True, owners=[0, 1, 2, 0, 1], policy=policy)
    outcomes, stored = zip(*on_ranks(3, device, train_and_export, job, tmp_path / "model"), strict=True)
    assert stored == (2112, 131 * 32 - 2112, 0)
    outcome = merged(outcomes)
    assert_matches(job, outcome, train_plainly(job))

    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(report.values())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert all(torch.equal(weight, outcome.weights[name]) for name, weight in model.named_parameters())


def test_the_export_holds_the_last_update_in_the_training_precision(device, tmp_path):
    job = Job(dtype=torch.bfloat16, lr=0.05)
    with job.engine(World(device)) as engine:
        engine.step(job.steps()[0], job.lr)
        engine.export(tmp_path / "model")
        trained = masters(engine)
        with pytest.raises(HeadraceError, match="exists already"):
            engine.export(tmp_path / "model")
    for name, weight in transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").named_parameters():
        assert weight.dtype == torch.bfloat16
        torch.testing.assert_close(weight.float(), trained[name], rtol=2**-8, atol=0)


def train_offloading(world, job):
    with offloading(), job.engine(world) as engine:
        assert any(action.kind is Kind.RESTORE for action in engine.plan.training.actions)
        return finish(engine, job)


@pytest.mark.parametrize("ranks", [1, 2])
def test_offloaded_inputs_match(on_ranks, device, ranks):
    assert_matches(Job(), merged(on_ranks(ranks, device, train_offloading, Job())), train_plainly(Job()))


def test_a_tight_budget_offloads_inputs_and_an_impossible_one_is_refused():
    job = Job(changes={"num_hidden_layers": 8})
    with job.engine(World(CPU)) as engine:
        roomy = engine.plan.footprint.device
        assert not engine.plan.training.placement.offloaded
    with dataclasses.replace(job, gpu_memory=f"{roomy - 1}B").engine(World(CPU)) as engine:
        assert engine.plan.training.placement.offloaded
        assert engine.plan.footprint.device < roomy
    with pytest.raises(HeadraceError, match=r"needs at least .* but has 1\.0 KiB"):
        dataclasses.replace(job, gpu_memory="1KiB").engine(World(CPU))


def test_evaluating_between_steps_changes_nothing(device):
    job = Job(changes={"attention_dropout": 0.1})
    with job.engine(World(device)) as engine:
        for batches in job.steps():
            engine.evaluate(job.steps())
            engine.step(batches, job.lr)
        interrupted = masters(engine)
    assert all(torch.equal(weight, interrupted[name]) for name, weight in train(World(device), job).weights.items())


def test_dropout_follows_the_seed_and_not_the_layout(on_ranks, device):
    job = Job("gpt2", {"resid_pdrop": 0.2, "embd_pdrop": 0.2})
    alone = train(World(device), dataclasses.replace(job, policy="resident"))
    assert_matches(job, merged(on_ranks(3, device, train, job)), alone)
    assert not same_bits(alone, train(World(device), dataclasses.replace(job, policy="resident", seed=1)))


@pytest.mark.slow
def test_a_rotary_table_that_grows_follows_the_micro_batch_and_not_the_rank(on_ranks):
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    changes = {"rope_parameters": rope, "max_position_embeddings": 4, "initializer_range": 0.3}
    job = Job(changes=changes, lengths=(6, 24))
    assert_matches(job, merged(on_ranks(2, CPU, train, job)), train(World(CPU), job))


def test_a_step_that_is_not_finite_or_has_no_targets_changes_nothing(device):
    job = Job()
    first, second, third = job.steps()
    with job.engine(World(device)) as engine:
        engine.step(first, job.lr)
        hook = engine.chain.blocks[1].mlp.register_forward_hook(lambda module, args, output: output * math.inf)
        assert engine.step(second, job.lr).skipped
        hook.remove()
        ids = second[0].input_ids
        assert engine.step([MicroBatch(ids, torch.full_like(ids, -100))], job.lr).skipped
        engine.step(second, job.lr)
        engine.step(third, job.lr)
        weights = masters(engine)
    assert all(torch.equal(weight, weights[name]) for name, weight in train(World(device), job).weights.items())


def test_an_error_in_a_layer_reaches_the_caller_and_ends_the_trainer(device):
    job = Job()
    with job.engine(World(device, timeout=20)) as engine:
        engine.chain.blocks[1].mlp.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.step(job.steps()[0], job.lr)
        with pytest.raises(HeadraceError, match="a step has failed"):
            engine.step(job.steps()[0], job.lr)


def test_an_error_in_the_optimizer_reaches_the_caller(device, monkeypatch):
    job = Job()
    with job.engine(World(device, timeout=20)) as engine:
        engine.step(job.steps()[0], job.lr)
        monkeypatch.setattr(engine._optimizer, "apply", lambda *args, **named: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.step(job.steps()[0], job.lr)


def test_a_step_past_the_limits_is_refused():
    job = Job()
    with job.engine(World(CPU)) as engine, pytest.raises(HeadraceError, match="exceed"):
        engine.step(job.steps()[0] * 2, job.lr)
